"""Converts megatron-core checkpoints to and from Hugging Face folders. Importing this does not import torch.

On disk a checkpoint is iter_N/mp_rank_TP[_PP][_EP]/model_optim_rng.pt, with a tracker file that names the latest N.
The torch_dist format, which is only read, has other files in iter_N.
"""

from pathlib import Path

from skylift.console import say
from skylift.errors import SkyliftError
from skylift.files import checksum, fingerprint, new_folder

TRACKER, RANK_FILE = "latest_checkpointed_iteration.txt", "model_optim_rng.pt"
HF_SUBFOLDER = "huggingface"  # a config beside the tracker would be taken for a model that has no weights yet
VERSION = 1  # of what Skylift adds to a checkpoint's args
_CACHE_VERSION = 1  # raise this when the same checkpoint comes to give another folder


def is_megatron(path: str | Path) -> bool:
    """Whether it is the folder that Megatron saves to, or one iteration's folder within it."""
    folder = Path(path).expanduser()
    if (folder / "config.json").is_file() and any(folder.glob("model*.safetensors")):
        return False
    return (folder / TRACKER).is_file() or (folder / "common.pt").is_file() or any(folder.glob("mp_rank_*"))


def as_hugging_face(folder: str | Path, config_folder: str | Path | None, cache: Path, resume: bool = False) -> Path:
    """The checkpoint as a model folder in `cache`, converted now unless it is there. Many processes may ask at once.

    With `resume`, a run from that folder goes on at the checkpoint's step, if the checkpoint was saved by training.
    """
    from filelock import FileLock

    from skylift.checkpoint import imported
    from skylift.mindspeed.checkpoints import from_megatron, hf_files

    reader = from_megatron.Reader(path := Path(folder).expanduser().resolve(), config_folder, None, {})
    resume = resume and reader.position is not None
    if reader.position and not resume:
        say(f"Only the weights of {path} are used. `skylift train --resume` goes on from its step and optimizer.")
    files = sorted(
        file for pattern in ("mp_rank_*/*.pt", "*.distcp") for file in reader.checkpoint.folder.glob(pattern)
    )
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    checksums = [checksum(file) for file in hf_files.files(reader.source.folder)]
    target = Path(cache).expanduser().resolve() / fingerprint([_CACHE_VERSION, stamps, checksums, resume])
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
