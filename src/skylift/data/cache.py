"""The cache's folders, and checksums of large files that are computed once and then kept there."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from skylift.config import DataConfig
from skylift.console import say
from skylift.errors import SkyliftError
from skylift.files import cache_root, fingerprint

T = TypeVar("T")
VERSION = 1  # of the checksums' folder
_LARGE_BYTES = 1 << 28  # less than this is hashed in a fraction of a second, and so every time
_SETTLED_SECONDS = 2  # a file system's clock is coarse, so a file this new could change again and keep its times
_BLOCK_BYTES = 1 << 24  # recorded checksums depend on it
_THREADS = min(8, os.cpu_count() or 1)


def cache_folder(options: DataConfig, name: str) -> Path:
    """`skylift cache` knows each `name`, in tools/cache_entries.py."""
    cache = cache_root(options.cache)
    try:
        (cache / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SkyliftError(f"cannot make the cache {cache}: {error.strerror}. Set --data.cache.") from None
    return cache / name


def cached_checksum(options: DataConfig, kind: str, files: list[Path], compute: Callable[[], str]) -> str:
    """`compute()`, which reads `files` whole and gives a `fingerprint`. For large files it runs once until one changes.

    Any write moves a file's status change time, which no program can put back. One process computes, and the other
    ranks that share its cache wait for the result.
    """
    statuses = {str(file.absolute()): file.stat() for file in files}
    size = sum(status.st_size for status in statuses.values())
    if size < _LARGE_BYTES or max(status.st_ctime for status in statuses.values()) > time.time() - _SETTLED_SECONDS:
        return compute()
    stamps = {path: (x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in statuses.items()}
    with ExitStack() as stack:
        note = None
        with suppress(OSError, SkyliftError):  # A run on prepared data needs no cache that it can write to.
            note = cache_folder(options, f"checksums-v{VERSION}") / fingerprint([kind, stamps])
            stack.enter_context(FileLock(note.with_suffix(".lock")))
            value, _, check = note.read_text(errors="replace").partition(" ")
            if check == fingerprint(value):
                return value
        say(f"Computing the checksum of {size / 1e9:.1f} GB in {files[0].parent}. Later runs will use it again.")
        value = compute()
        if note:
            with suppress(OSError):
                note.write_text(f"{value} {fingerprint(value)}")
        return value


def hash_in_parallel(read: Callable[[T], bytes | memoryview], pieces: Iterable[T]) -> str:
    """A `fingerprint` of what `read` gives for each piece. Reading and SHA-256 both release the GIL."""
    with ThreadPoolExecutor(_THREADS) as threads:
        return fingerprint(list(threads.map(lambda piece: hashlib.sha256(read(piece)).hexdigest(), pieces)))


def hash_files(files: list[Path]) -> str:
    """A `fingerprint` of every byte of `files`."""

    def read(block: tuple[Path, int]) -> bytes:
        with block[0].open("rb") as file:
            file.seek(block[1])
            return file.read(_BLOCK_BYTES)

    return hash_in_parallel(read, [(x, start) for x in files for start in range(0, x.stat().st_size + 1, _BLOCK_BYTES)])


def files_checksum(options: DataConfig, files: list[Path]) -> str:
    return cached_checksum(options, "bytes", files, lambda: hash_files(files))
