"""Megatron-core checkpoints, to and from Hugging Face folders. Importing this does not import torch."""

from pathlib import Path

from skylift.errors import SkyliftError
from skylift.files import checksum, fingerprint, new_folder
from skylift.mindspeed.checkpoints.folder import is_megatron

__all__ = ["as_hugging_face", "is_megatron"]
_RULES = 1  # raise this when the same checkpoint comes to give another folder


def as_hugging_face(folder: str | Path, config_folder: str | Path | None, cache: Path, resume: bool = False) -> Path:
    """The checkpoint as a model folder in `cache`, made now unless it is there. Any number of processes may ask.

    With `resume` it is one from which a run goes on at the checkpoint's step, if the checkpoint was saved by training.
    """
    from filelock import FileLock

    from skylift.checkpoint import imported
    from skylift.console import say
    from skylift.mindspeed.checkpoints import description
    from skylift.mindspeed.checkpoints.from_megatron import Reader

    reader = Reader(path := Path(folder).expanduser().resolve(), config_folder, None, {})
    resume = resume and reader.position is not None
    if reader.position and not resume:
        say(f"Only the weights of {path} are used. `skylift train --resume` goes on from its step and optimizer.")
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in reader.files()]
    described = [checksum(file) for file in description.files(reader.source.folder)]
    target = Path(cache).expanduser().resolve() / fingerprint([_RULES, stamps, described, resume])
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SkyliftError(f"cannot make the cache {cache}: {error.strerror}. Set --data.cache.") from None
    with FileLock(f"{target}.lock"):
        if not target.is_dir():
            say(f"Converting {path} into {target}")
            with new_folder(target) as partial:
                reader.write(partial, resume)
    return target / imported.FOLDER if resume else target
