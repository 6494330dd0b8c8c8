"""samples.json: what a validation generated. Both kinds of trainer write it, and the report reads it."""

import json
from pathlib import Path
from typing import Any

from skylift.files import read_versioned, write_text

NAME, VERSION = "samples.json", 1


def write(folder: Path, samples: list[dict[str, str]]) -> None:
    """Each has a "prompt", and either an "answer" with its "reference", or the name of a picture's "file"."""
    write_text(folder / NAME, json.dumps({"version": VERSION, "samples": samples}, indent=1))


def read(folder: Path) -> list[dict[str, Any]]:
    return list(map(dict, read_versioned(folder / NAME, VERSION)["samples"]))
