"""Checkpoints: tensors through torch's distributed checkpoint format, the rest in JSON.

A checkpoint appears by a rename, with a checksum of each file, so it is whole or it is passed over.
"""

import json
import pickle
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as dcp_metadata

from skylift.console import warn
from skylift.errors import SkyliftError, first_line
from skylift.files import checksum, new_folder, read_versioned

VERSION = 1
_MANIFEST = "checkpoint.json"
_NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: dict[str, Any]

    def keys(self) -> list[str]:
        return list(_Reader(self.folder).read_metadata().state_dict_metadata)

    def load(self, tensors: dict[str, torch.Tensor]) -> None:
        """Fill `tensors` in place."""
        with _single_process(f"{self.folder} cannot be loaded"):
            dcp.load(tensors, storage_reader=_Reader(self.folder), no_dist=True)


def _all(root: Path) -> list[Path]:
    """Newest first."""
    numbered = [(int(match[1]), path) for path in root.glob("step-*") if (match := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(numbered, reverse=True)]


def newest(root: Path) -> Checkpoint | None:
    """The newest whole checkpoint, or None if there is none at all."""
    folders = _all(root)
    for folder in folders:
        try:
            manifest = read_versioned(folder / _MANIFEST, VERSION)
            for name, expected in manifest["files"].items():
                if checksum(folder / name) != expected:
                    raise ValueError(f"{name} fails its checksum")
            return Checkpoint(folder, manifest["progress"])
        except (OSError, KeyError, ValueError) as error:
            warn(f"passing over the damaged checkpoint {folder}: {first_line(error)}.")
    if folders:
        raise SkyliftError(f"every checkpoint in {root} is damaged. Restore one, or remove that folder to start again.")
    return None


def save(root: Path, step: int, tensors: dict[str, torch.Tensor], progress: dict[str, Any], keep: int) -> None:
    target = root / f"step-{step:08}"
    with _single_process(f"{target} cannot be written, and the checkpoints before it are as they were"):
        for stale in root.glob(".step-*"):  # left by a run that was killed while it saved
            shutil.rmtree(stale)
        with new_folder(target) as folder:
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder), no_dist=True)
            files = {path.name: checksum(path) for path in sorted(folder.iterdir())}
            manifest = {"version": VERSION, "progress": progress, "files": files}
            (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2))
    # Any that is newer than this one was found damaged when the run resumed, and must not count as kept.
    for old in [path for path in _all(root) if path <= target][keep:]:
        shutil.rmtree(old.rename(old.with_name(f".{old.name}.old")))


@contextmanager
def _single_process(failure: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        raise SkyliftError(f"{failure}: {first_line(next(iter(error.failures.values()))[0])}") from None
    except OSError as error:
        raise SkyliftError(f"{failure}: {error.strerror}.") from None


class _IndexUnpickler(pickle.Unpickler):
    """DCP's index is a pickle. This builds its plain records, and nothing that could run."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module == dcp_metadata.__name__ and getattr(vars(dcp_metadata).get(name), "__module__", "") == module:
            return vars(dcp_metadata)[name]
        if module.startswith("pathlib") and name.endswith("PosixPath"):
            return Path
        if (module, name) in {
            ("torch", "Size"),
            ("torch.serialization", "_get_layout"),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        }:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        path = Path(self.path, ".metadata")
        try:
            with path.open("rb") as file:
                index = _IndexUnpickler(file).load()
            # DCP would unpickle any other value without restriction.
            if not all(isinstance(entry, dcp.TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
                raise pickle.UnpicklingError("it holds something other than tensors")
        except pickle.UnpicklingError as error:
            raise SkyliftError(f"{path} was not written by Skylift, and is not loaded: {error}.") from None
        return index
