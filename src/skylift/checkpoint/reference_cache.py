"""The starting model's log-probabilities, cached by the content of each sequence.

The file is a header and then fixed-size records that are only ever appended, each with its own check, so an
interrupted pass keeps what it had done. It may be deleted: what is missing is computed again.
"""

import hashlib
import struct
import zlib
from pathlib import Path

from skylift.checkpoint.storage_groups import StorageGroups
from skylift.console import warn
from skylift.types import Sequence

VERSION = 1
_RECORD = struct.Struct("<16sd")


def _key(sequence: Sequence) -> bytes:
    tokens = sequence.keys.astype("<i8" if sequence.media else "<i4")
    return hashlib.blake2b(tokens.tobytes() + sequence.mask.tobytes(), digest_size=16).digest()


def _checked(record: bytes) -> bytes:
    return record + zlib.crc32(record).to_bytes(4, "little")


class ReferenceCache:
    def __init__(self, path: Path, owner: str, storage: StorageGroups) -> None:
        """`owner` names the weights and precision; a file made under any others is started afresh."""
        self._path, self._is_writer = path, storage.is_writer
        self._header = f"skylift reference {VERSION} {owner}\n".encode()
        data = path.read_bytes() if path.exists() else b""
        records, size = [], _RECORD.size + 4
        for start in range(len(self._header), len(data) - size + 1, size) if data.startswith(self._header) else ():
            record = data[start : start + _RECORD.size]
            if data[start : start + size] != _checked(record):
                break
            records.append(record)
        # Less than a whole record or header is what an interrupted pass leaves, and is no damage.
        is_damaged = len(data) >= len(self._header) + size * (len(records) + 1)
        counts, damage = zip(*storage.world.all_gather_object((len(records), is_damaged)), strict=True)
        if any(damage):
            warn(f"{path} is damaged or is of another model. What it lacks is computed again.")
        # Ranks must agree on what is missing. Every machine has written the same records, but perhaps not as many.
        records = records[: min(counts)]
        self._values: dict[bytes, float] = dict(map(_RECORD.unpack, records))
        self._good_bytes = len(self._header) + size * len(records) if records else 0

    def __getitem__(self, sequence: Sequence) -> float:
        return self._values[_key(sequence)]

    def missing(self, sequences: list[Sequence]) -> list[Sequence]:
        return [x for key, x in {_key(x): x for x in sequences}.items() if key not in self._values]

    def add(self, sequences: list[Sequence], values: list[float]) -> None:
        new = dict(zip(map(_key, sequences), values, strict=True))
        self._values |= new
        if not self._is_writer:
            return
        with self._path.open("ab") as file:
            file.truncate(self._good_bytes)
            records = b"".join(_checked(_RECORD.pack(*entry)) for entry in new.items())
            self._good_bytes += file.write(records if self._good_bytes else self._header + records)
