"""The pictures that a validation draws, as a run's folder keeps them for the report."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from skylift.files import new_folder

VERSION = 1
_FRAME_MILLISECONDS = 60


def write(target: Path, samples: list[tuple[str, np.ndarray]]) -> None:
    """Each is a prompt and its pixels. An image becomes a PNG, and a video a GIF."""
    entries = []
    with new_folder(target) as folder:
        for number, (prompt, pixels) in enumerate(samples):
            name = f"{number}.{'png' if pixels.ndim == 3 else 'gif'}"
            if pixels.ndim == 3:
                Image.fromarray(pixels).save(folder / name)
            else:
                first, *rest = map(Image.fromarray, pixels)
                first.save(folder / name, save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0)
            entries.append({"prompt": prompt, "file": name})
        (folder / "samples.json").write_text(json.dumps({"version": VERSION, "samples": entries}, indent=2))
