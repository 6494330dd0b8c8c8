"""What Skylift's cache holds, and removing it. Only what has a name of Skylift's making is ever listed or removed."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from skylift.data.entry_names import MANIFEST

# The folders of the cache, without their format versions, and what an entry of each is.
_KINDS = {"data": "tokens", "latents": "latents", "rows": "rows", "checksums": "checksum", "models": "model"}
_KINDS |= {"teachers": "top-k"}
_ENTRY = re.compile(r"\.?([0-9a-f]{32})(\.jsonl|\.partial|\.old)*")


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    size: int  # bytes
    used: float  # when it was last read or written, as far as the file system records that
    holds: str

    def remove(self) -> bool:
        """False if a process is writing it."""
        try:
            with FileLock(self.path.with_name(f"{self.path.name.lstrip('.')[:32]}.lock"), timeout=0):
                if self.path.is_dir() and not self.path.is_symlink():
                    # Under its own name a folder counts as whole, so it loses the name first.
                    doomed = self.path.with_name(f".{self.path.name.lstrip('.')[:32]}.old")
                    if doomed != self.path:
                        shutil.rmtree(doomed, ignore_errors=True)
                        self.path.rename(doomed)
                    shutil.rmtree(doomed)
                else:
                    self.path.unlink(missing_ok=True)
        except Timeout:
            return False
        return True


def entries(cache: Path) -> list[Entry]:
    """The most recently used first."""
    return sorted(_entries(cache), key=lambda entry: -entry.used)


def _entries(cache: Path) -> Iterator[Entry]:
    for folder in cache.glob("*/"):
        kind = _KINDS.get(re.sub(r"-v\d+$", "", folder.name))
        for path in filter(lambda x: _ENTRY.fullmatch(x.name), folder.glob("*") if kind else ()):
            with suppress(FileNotFoundError):  # A run may be replacing it.
                files = {x: x.stat() for x in (path.rglob("*") if path.is_dir() else [path]) if x.is_file()}
                # Listing reads the manifest, which must not count as a use.
                times = [
                    x.st_mtime if file.name == MANIFEST else max(x.st_atime, x.st_mtime) for file, x in files.items()
                ]
                size, used = sum(x.st_size for x in files.values()), max(times, default=path.stat().st_mtime)
                yield Entry(path, str(kind), size, used, _describe(path, len(files)))


def _describe(path: Path, files: int) -> str:
    if path.name.startswith("."):
        return "unfinished"
    with suppress(KeyError, OSError, TypeError, ValueError):
        manifest = json.loads((path / MANIFEST).read_bytes())
        return f"{manifest['rows']:,} rows ({manifest['schema']}), {manifest['bytes']['tokens'] // 4:,} tokens"
    return f"{files:,} files" if path.is_dir() else ""


def to_prune(found: list[Entry], used_before: float | None, max_bytes: float | None) -> list[Entry]:
    """Those of `found`, newest first, that are too old, or do not fit in `max_bytes` after the newer ones."""
    doomed, total = [], 0
    for entry in found:
        total += entry.size
        if (used_before is not None and entry.used <= used_before) or (max_bytes is not None and total > max_bytes):
            doomed.append(entry)
    return doomed
