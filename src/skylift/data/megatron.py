"""Megatron's indexed datasets: token ids in PREFIX.bin, and where sequences and documents start in PREFIX.idx.

The index is a header, then each sequence's length (int32) and byte offset (int64), then each document's first sequence
(int64, with a final entry for the end).
"""

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from skylift.config import DataConfig
from skylift.data.cache import files_checksum
from skylift.data.store import memory_map
from skylift.errors import SkyliftError
from skylift.files import partial_path, sync

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, document entries
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 1 << 22
_CHECKED_BYTES = 1 << 34  # a corpus may have terabytes, which would hold up every machine's first start for an hour
INT32 = 4


def paths(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def read(prefix: Path, by_sequence: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and the cumulative lengths, from 0, of the documents or of the sequences."""
    data, index = paths(prefix)
    for path in (data, index):
        if not path.is_file():
            raise SkyliftError(f"{path} does not exist. A Megatron data set needs both its .bin and its .idx.")

    def damaged(reason: str) -> SkyliftError:
        return SkyliftError(f"{index} is not a whole Megatron index: {reason}. Copy or prepare it again.")

    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise damaged("it does not start with MMIDIDX")
    _, version, code, count, entries = _HEADER.unpack(header)
    if version != 1 or code not in _TYPES:
        raise damaged(f"its version is {version} and its type code {code}, not version 1 with integer tokens")
    expected = _HEADER.size + 12 * count + 8 * entries
    if index.stat().st_size not in (expected, expected + count):  # multimodal sets add a byte for each sequence
        raise damaged(f"it has {index.stat().st_size} bytes, and its header promises {expected}")
    lengths = memory_map(index, "<i4", _HEADER.size, count)
    offsets = memory_map(index, "<i8", _HEADER.size + 4 * count, count)
    documents = memory_map(index, "<i8", _HEADER.size + 12 * count, entries)
    width = np.dtype(_TYPES[code]).itemsize
    ends = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if (lengths < 0).any() or not np.array_equal(offsets, ends[:-1] * width):
        raise damaged("its sequences do not follow each other")
    if not entries or documents[0] != 0 or (documents[1:] < documents[:-1]).any() or documents[-1] > count:
        raise damaged("its documents are out of order")
    if data.stat().st_size != ends[-1] * width:
        raise SkyliftError(
            f"{data} has {data.stat().st_size} bytes, and its index describes {ends[-1] * width}. "
            "It is truncated or belongs to another index: copy it again."
        )
    return memory_map(data, _TYPES[code]), ends if by_sequence else np.unique(np.append(ends[documents], ends[-1]))


def tokens_checksum(prefix: Path, options: DataConfig) -> str | None:
    """Of every token, or None for a set that is too large for that."""
    data = paths(prefix)[0]
    return files_checksum(options, [data]) if data.stat().st_size <= _CHECKED_BYTES else None


def write(prefix: Path, tokens: np.ndarray, ends: np.ndarray, vocabulary: int) -> None:
    blocks = (tokens[start : start + _BLOCK] for start in range(0, len(tokens), _BLOCK))
    write_blocks(prefix, blocks, ends, 8 if vocabulary < 65500 else INT32)  # Megatron's own rule


def write_blocks(prefix: Path, blocks: Iterable[np.ndarray], ends: np.ndarray, code: int) -> None:
    """Write one sequence for each document. The index is renamed into place last, so a set that has one is whole."""
    lengths = np.diff(ends)
    if lengths.max() >= 2**31:
        raise SkyliftError("a document has more tokens than a Megatron index can hold. Set --data.documents paragraph.")
    data, index = map(partial_path, paths(prefix))
    with data.open("wb") as file:
        file.writelines(block.astype(_TYPES[code]).tobytes() for block in blocks)
    with index.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(ends)))
        lengths.astype("<i4").tofile(file)
        (ends[:-1] * np.dtype(_TYPES[code]).itemsize).astype("<i8").tofile(file)
        np.arange(len(ends), dtype="<i8").tofile(file)
    for partial, final in zip((data, index), paths(prefix), strict=True):
        sync(partial)
        partial.replace(final)
