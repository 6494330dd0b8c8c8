"""Tokenised data on disk: flat little-endian arrays, memory-mapped when read.

A store holds samples whole and knows no method, so one store serves every --max-length and --method.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from skylift.config import DataConfig
from skylift.data.cache import cached_checksum, files_checksum, hash_files
from skylift.data.encode import Encoded
from skylift.data.entry_names import MANIFEST
from skylift.errors import SkyliftError, first_line
from skylift.files import fingerprint, read_versioned, verify_checksum, with_checksum
from skylift.types import MediaItem

VERSION = 2  # this version added _MEDIA_ARRAYS. A store of text alone is still written as version 1
_ARRAYS = {
    "tokens": "<i4",
    "mask": "?",  # for each token; empty for documents
    "sequence_ends": "<i8",  # cumulative counts of tokens, from 0
    "first_marked": "<i8",  # for each sequence, the index of its first supervised token
    "sample_ends": "<i8",  # cumulative counts of sequences, from 0
    "extras": "u1",  # JSON, for the samples that have labels or a ground truth
    "extra_ends": "<i8",
    "digests": "<u8",  # for each sample, to count duplicates
}
_MEDIA_ARRAYS = {
    "media": "u1",  # each distinct media item: B and its bytes, or F and JSON of its file's path, size and time
    "media_ends": "<i8",
    "first_media": "<i8",  # for each sample, the number of its first media item, or -1
}


class StoreWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        names = _ARRAYS | _MEDIA_ARRAYS
        self._files = {name: self.enter_context((folder / f"{name}.dat").open("wb", 1 << 18)) for name in names}
        self._media: dict[str, int] = {}
        self._kinds: set[str] = set()
        self._totals: Counter[str] = Counter()
        self._sample, self._content = hashlib.sha256(), hashlib.sha256()
        for name in ("sequence_ends", "sample_ends", "extra_ends", "media_ends"):
            self._write_int(name, 0)

    def _write_int(self, name: str, value: int) -> None:
        self._files[name].write(value.to_bytes(8, "little", signed=True))

    def _append(self, name: str, data: bytes, count: int) -> None:
        self._files[name].write(data)
        self._sample.update(data)
        self._totals[name] += count

    def add(self, row: Encoded) -> None:
        for index, tokens in enumerate(row.tokens):
            self._append("tokens", tokens.astype("<i4", copy=False).tobytes(), len(tokens))
            if row.unfinished:
                return
            if row.masks:
                self._append("mask", row.masks[index].tobytes(), len(tokens))
            self._write_int("sequence_ends", self._totals["tokens"])
            self._write_int("first_marked", int(row.masks[index].argmax()) if row.masks else 1)
        media = [[[self._add_media(x), x.kind, x.digest, x.start, x.end] for x in own] for own in row.media]
        self._write_int("first_media", self._media[row.media[-1][0].digest] if media else -1)
        metadata = row.extra | ({"media": media} if media else {})
        extra = json.dumps(metadata, default=str).encode() if metadata else b""
        self._sample.update(extra)
        if "prompt" in metadata:  # A reward that fails names its row. Where a row stands is no part of its digest.
            extra = json.dumps(metadata | {"place": Path(row.place).name}, default=str).encode()
        self._totals["extras"] += self._files["extras"].write(extra)
        self._totals["sequences"] += len(row.tokens)
        self._write_int("sample_ends", self._totals["sequences"])
        self._write_int("extra_ends", self._totals["extras"])
        digest, self._sample = self._sample.digest(), hashlib.sha256()
        self._files["digests"].write(digest[:8])
        self._content.update(digest)

    def _add_media(self, item: MediaItem) -> int:
        self._kinds.add(item.kind)
        if item.digest not in self._media:
            self._media[item.digest], source = len(self._media), item.source
            record = b"B" + source if isinstance(source, bytes) else b"F" + json.dumps(_file_stamp(source)).encode()
            self._totals["media"] += self._files["media"].write(record)
            self._write_int("media_ends", self._totals["media"])
        return self._media[item.digest]

    def finish(self, summary: dict[str, Any]) -> None:
        self.close()
        digests = np.fromfile(self._folder / "digests.dat", dtype="<u8")
        digests.sort()
        for name in () if self._media else _MEDIA_ARRAYS:
            (self._folder / f"{name}.dat").unlink()
        arrays = _ARRAYS | (_MEDIA_ARRAYS if self._media else {})
        manifest = {
            "version": VERSION if self._media else 1,
            **({"media": len(self._media), "media_kinds": sorted(self._kinds)} if self._media else {}),
            **({"media_content": fingerprint(sorted(self._media))} if self._media else {}),
            **summary,
            "duplicates": int((digests[1:] == digests[:-1]).sum()),
            "content": self._content.hexdigest()[:32],
            "bytes": {name: (self._folder / f"{name}.dat").stat().st_size for name in arrays},
            "arrays_checksum": hash_files([self._folder / f"{name}.dat" for name in arrays]),
        }
        (self._folder / MANIFEST).write_text(with_checksum(manifest))


def _file_stamp(path: Path) -> list[Any]:
    status = path.stat() if path.is_file() else None
    return [str(path), status and status.st_size, status and status.st_mtime_ns]


class DamagedStore(SkyliftError):
    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(f"the store {folder} is damaged: {reason}. Remove it and preprocess it again.")
        self.reason = reason


def memory_map(path: Path, dtype: Any, offset: int = 0, count: int | None = None) -> np.ndarray:
    """A read-only array that holds no file descriptor. NumPy's memmap keeps one, and a run may have many stores."""
    with pa.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype, -1 if count is None else count, offset)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.manifest = read_versioned(folder / MANIFEST, VERSION)
            verify_checksum(self.manifest, required="arrays_checksum" in self.manifest)
            if lacking := {"kind", "schema", "rows", "empty", "content"} - self.manifest.keys():
                raise KeyError(min(lacking))
            kinds = _ARRAYS | (_MEDIA_ARRAYS if self.manifest.get("media") else {})
            for name in kinds:
                if (folder / f"{name}.dat").stat().st_size != self.manifest["bytes"][name]:
                    raise ValueError(f"{name}.dat has the wrong size")
        except KeyError as error:
            raise DamagedStore(folder, f"{MANIFEST} lacks {error}") from None
        except (OSError, TypeError, ValueError) as error:
            raise DamagedStore(folder, first_line(error)) from None
        arrays = {name: memory_map(folder / f"{name}.dat", dtype) for name, dtype in kinds.items()}
        self.tokens, self.mask, self.first_supervised = arrays["tokens"], arrays["mask"], arrays["first_marked"]
        self.sequence_ends, self.sample_ends = arrays["sequence_ends"], arrays["sample_ends"]
        self._extras, self._extra_ends = arrays["extras"], arrays["extra_ends"]
        self._arrays, self.first_media = arrays, arrays.get("first_media")

    def __len__(self) -> int:
        return len(self.sample_ends) - 1

    def verify(self, options: DataConfig) -> None:
        """Fail if any byte of the arrays is not as it was written. Opening a store checks only their sizes."""
        files = [self.folder / f"{name}.dat" for name in self._arrays]
        if "arrays_checksum" in self.manifest:
            intact = files_checksum(options, files) == self.manifest["arrays_checksum"]
        else:
            intact = cached_checksum(options, "samples", files, self._content) == self.manifest["content"]
        if not intact:
            raise DamagedStore(self.folder, "its arrays fail their checksum")

    def _content(self) -> str:
        """The writer's hash of the samples, or "" if an index is wrong. The first release stored no other checksum."""
        indices = {"sample_ends": self.first_supervised, "sequence_ends": self.tokens, "extra_ends": self._extras}
        for name, indexed in indices.items():
            ends = self._arrays[name]
            if ends[0] != 0 or ends[-1] != len(indexed) or (ends[1:] < ends[:-1]).any():
                return ""
        content = hashlib.sha256()
        for sample, (first, last) in enumerate(pairwise(self.sample_ends)):
            digest = hashlib.sha256()
            for sequence in range(first, last):
                span = slice(self.sequence_ends[sequence], self.sequence_ends[sequence + 1])
                mask = self.mask[span]
                if self.first_supervised[sequence] != (mask.argmax() if len(mask) else 1):
                    return ""
                digest.update(self.tokens[span].data)
                digest.update(mask.data)
            digest.update(self._extras[self._extra_ends[sample] : self._extra_ends[sample + 1]].data)
            content.update(digest.digest())
        return content.hexdigest()[:32]

    def extra(self, sample: int) -> dict[str, Any]:
        return json.loads(self._extras[self._extra_ends[sample] : self._extra_ends[sample + 1]].tobytes() or b"{}")

    def row(self, sample: int) -> Encoded:
        """The row as it was added, with its arrays as views of the files."""
        row = Encoded("", kind=self.manifest["kind"], extra=self.extra(sample))
        row.place = row.extra.pop("place", "")
        for start, end in pairwise(self.sequence_ends[self.sample_ends[sample] : self.sample_ends[sample + 1] + 1]):
            row.tokens.append(self.tokens[start:end])
            row.masks.append(self.mask[start:end])
        for entries, tokens in zip(row.extra.pop("media", ()), row.tokens, strict=False):
            row.media.append([self._media_item(entry, tokens) for entry in entries])
        return row

    def _media_record(self, number: int) -> np.ndarray:
        start, end = self._arrays["media_ends"][number : number + 2]
        return self._arrays["media"][start:end]

    def _media_item(self, entry: list[Any], tokens: np.ndarray) -> MediaItem:
        """`entry` is one of those that `extra` lists for the sequence `tokens`."""
        number, kind, digest, start, end = entry
        record = self._media_record(number).tobytes()
        source = record[1:] if record.startswith(b"B") else Path(json.loads(record[1:])[0])
        return MediaItem(kind, digest, source, start, tokens[start:end])

    def _file_stamps(self) -> Iterator[list[Any]]:
        records = map(self._media_record, range(self.manifest.get("media", 0)))
        return (json.loads(record[1:].tobytes()) for record in records if record[0] == ord("F"))

    def media_files(self) -> list[Path]:
        return [Path(stamp[0]) for stamp in self._file_stamps()]

    def files_have_changed(self) -> bool:
        """Whether a media file has another size or modification time than when its row was tokenised."""
        return any(stamp != _file_stamp(Path(stamp[0])) for stamp in self._file_stamps())
