"""The starting model's log-probabilities, cached by the content of each sequence.

The file is a header and then fixed-size records that are only ever appended, each with its own check, so an
interrupted pass keeps what it had done. It may be deleted: what is missing is computed again.
"""

import hashlib
import struct
import zlib
from pathlib import Path

from skylift.sample import Sequence

VERSION = 1
_RECORD = struct.Struct("<16sd")


def _key(sequence: Sequence) -> bytes:
    return hashlib.blake2b(sequence.tokens.astype("<i4").tobytes() + sequence.mask.tobytes(), digest_size=16).digest()


def _checked(record: bytes) -> bytes:
    return record + zlib.crc32(record).to_bytes(4, "little")


class ReferenceCache:
    def __init__(self, path: Path, owner: str) -> None:
        """`owner` names the weights and precision; a file made under any others is started afresh."""
        self._path = path
        self._values: dict[bytes, float] = {}
        self._header = f"skylift reference {VERSION} {owner}\n".encode()
        data = path.read_bytes() if path.exists() else b""
        self._good_bytes = len(self._header) if data.startswith(self._header) else 0
        while self._good_bytes:
            entry = data[self._good_bytes : self._good_bytes + _RECORD.size + 4]
            if len(entry) < _RECORD.size or entry != _checked(entry[: _RECORD.size]):
                break
            key, self._values[key] = _RECORD.unpack(entry[: _RECORD.size])
            self._good_bytes += len(entry)

    def __getitem__(self, sequence: Sequence) -> float:
        return self._values[_key(sequence)]

    def missing(self, sequences: list[Sequence]) -> list[Sequence]:
        return [x for key, x in {_key(x): x for x in sequences}.items() if key not in self._values]

    def add(self, sequences: list[Sequence], values: list[float]) -> None:
        new = dict(zip(map(_key, sequences), values, strict=True))
        with self._path.open("ab") as file:
            file.truncate(self._good_bytes)
            records = b"".join(_checked(_RECORD.pack(*entry)) for entry in new.items())
            self._good_bytes += file.write(records if self._good_bytes else self._header + records)
        self._values |= new
