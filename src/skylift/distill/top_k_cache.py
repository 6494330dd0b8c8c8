"""A teacher's top-k on disk: a folder of safetensors files, each with some sequences. Runs may share it."""

import hashlib
import secrets
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from skylift.console import warn
from skylift.types import Sequence

VERSION = 1  # It is in the folder's name.


def key_of(sequence: Sequence) -> bytes:
    return hashlib.blake2b(sequence.keys.astype("<i8").tobytes() + sequence.mask.tobytes(), digest_size=16).digest()


def _name(tensors: dict[str, np.ndarray]) -> str:
    """A file is named by the checksum of its content."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].tobytes())
    return f"{digest.hexdigest()[:32]}.safetensors"


class TopKCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index: dict[bytes, tuple[Path, int, int]] = {}  # the file, and the rows in it
        self._seen: set[Path] = set()

    def refresh(self) -> None:
        """Take in the files that have appeared. A damaged one is removed, so that its sequences are scored again."""
        for path in sorted(set(self.folder.glob("*.safetensors")) - self._seen):
            tensors = {}
            with suppress(SafetensorError, FileNotFoundError):  # Another rank may have removed it.
                tensors = load_file(path)
            if _name(tensors) != path.name:
                warn(f"the cached file {path} is damaged, and is made again.")
                path.unlink(missing_ok=True)
                continue
            self._seen.add(path)
            for key, (start, end) in zip(tensors["keys"], pairwise([0, *tensors["ends"].tolist()]), strict=True):
                self._index[key.tobytes()] = path, start, end

    def __contains__(self, sequence: Sequence) -> bool:
        return key_of(sequence) in self._index

    def __getitem__(self, sequence: Sequence) -> np.ndarray:
        """[supervised tokens, 2 * k] the log-probabilities, and then their tokens."""
        path, start, end = self._index[key_of(sequence)]
        with safe_open(path, "np") as file:
            return file.get_slice("values")[start:end]

    def write(self, scored: list[tuple[Sequence, np.ndarray]]) -> None:
        tensors = {
            "keys": np.stack([np.frombuffer(key_of(sequence), np.uint8) for sequence, _ in scored]),
            "ends": np.cumsum([len(values) for _, values in scored]),
            "values": np.concatenate([values for _, values in scored]),
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, partial := self.folder / f".{secrets.token_hex(8)}.partial")
        partial.replace(self.folder / _name(tensors))
