"""The pictures that a validation draws, as a run's folder keeps them for the report."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

from skylift import sample_list
from skylift.diffusion.samples import Drawing
from skylift.distributed.world import World
from skylift.files import new_folder

_FRAME_MILLISECONDS = 60


def write(target: Path, drawings: list[Drawing], world: World) -> None:
    """Every rank must call it, and rank 0 writes. An image becomes a PNG, and a video a GIF."""
    own = [(number, *_as_file(x.pixels)) for number, x in enumerate(drawings) if x.pixels is not None]
    files = sorted(file for part in world.all_gather_object(own) for file in part)
    with world.propagate_errors():
        if world.rank == 0:
            with new_folder(target) as folder:
                for number, kind, content in files:
                    (folder / f"{number}.{kind}").write_bytes(base64.b64decode(content))
                listed = [{"prompt": drawings[n].prompt.picture.prompt, "file": f"{n}.{kind}"} for n, kind, _ in files]
                sample_list.write(folder, listed)


def _as_file(pixels: np.ndarray) -> tuple[str, str]:
    """Its suffix, and its content as text that can travel between ranks."""
    file = io.BytesIO()
    if pixels.ndim == 3:
        Image.fromarray(pixels).save(file, kind := "png")
    else:
        first, *rest = map(Image.fromarray, pixels)
        first.save(file, kind := "gif", save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0)
    return kind, base64.b64encode(file.getvalue()).decode()
