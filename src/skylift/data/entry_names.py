"""What the name of a `--data` entry tells by itself. It imports no reader, so a wrong name is found at once."""

import glob
import re
from pathlib import Path

from skylift.errors import SkyliftError

HUB = "hf://"
MANIFEST = "store.json"


def check_exists(entry: str) -> None:
    """Fail unless the local entry is a file, a folder, the prefix of a Megatron set or a glob that matches."""
    path = Path(entry).expanduser()
    if path.exists() or Path(f"{path}.idx").exists() or is_mindspeed_set(path):
        return
    if not any(glob.iglob(str(path), recursive=True)):  # noqa: PTH207
        hint = f" For a data set on the Hub, write {HUB}{entry}." if re.fullmatch(r"[\w-]+/[\w-]+", entry) else ""
        raise SkyliftError(f"the data {entry} does not exist. Check the path.{hint}")


def is_mindspeed_set(prefix: Path) -> bool:
    return any(prefix.parent.glob(f"{glob.escape(prefix.name)}_packed_*input_ids_document.*"))


def mindspeed_set_of(column: Path) -> Path | None:
    """The prefix of MindSpeed's instruction or pairwise set, if this Megatron set is one of its columns."""
    match = re.fullmatch(r"(.+)_packed_\w+_document", column.name)
    return column.with_name(match[1]) if match and is_mindspeed_set(column.with_name(match[1])) else None
