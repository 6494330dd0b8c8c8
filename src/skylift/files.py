"""Atomic writes, after which a crash leaves the old file or folder or the new one. Also hashes and format versions."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from skylift.errors import SkyliftError


def step_name(step: int) -> str:
    """The name of a file or folder that a run keeps for one step, such as a checkpoint."""
    return f"step-{step:08}"


def sync(path: Path) -> None:
    """Force a file, or a folder's entries, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    partial = partial_path(path)
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def publish(partial: Path, target: Path) -> None:
    """Flush the finished folder `partial` to the disk, and rename it to `target`, replacing any folder there."""
    for path in [*partial.rglob("*"), partial]:
        sync(path)
    old = target.with_name(f".{target.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if target.exists():
        target.rename(old)
    partial.rename(target)
    sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a folder that becomes `target` only if the block succeeds. Only one process may write `target`."""
    partial = partial_path(target)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish(partial, target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def lock_output(file: Path, output: Path, refusal: str) -> FileLock:
    """Take the lock in `file`, which guards `output`. If another process has it, fail at once with `refusal`."""
    lock = FileLock(file, timeout=0)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise SkyliftError(refusal) from None
    except OSError as error:
        raise SkyliftError(f"--output {output} cannot be written: {error.strerror}.") from None
    return lock


@contextmanager
def only_writer(target: Path) -> Iterator[None]:
    """Refuse to go on if another process is in such a block for `target`. A killed process leaves no lock behind."""
    path = target.resolve()
    refusal = f"another process is writing {target}. Wait for it, or choose another --output."
    lock = lock_output(path.parent / f".{path.name}.lock", target, refusal)
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def fingerprint(value: Any) -> str:
    """A short, stable hash of any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def with_checksum(record: dict[str, Any]) -> str:
    """A record as JSON, with a checksum of the rest by which `verify_checksum` notices any edit."""
    record = json.loads(json.dumps({key: value for key, value in record.items() if key != "checksum"}))
    return json.dumps(record | {"checksum": fingerprint(record)}, indent=2)


def verify_checksum(record: dict[str, Any], required: bool) -> None:
    """Raises ValueError if the record is not as `with_checksum` wrote it. Those of older formats have no checksum."""
    rest = {key: value for key, value in record.items() if key != "checksum"}
    if (required or "checksum" in record) and record.get("checksum") != fingerprint(rest):
        raise ValueError("its record fails its checksum")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Read one of our JSON records. Raises ValueError if it is damaged, SkyliftError if a later Skylift wrote it."""
    record = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(record, dict) or not isinstance(record.get("version"), int):
        raise ValueError(f"{path.name} has no format version")
    if record["version"] > version:
        raise SkyliftError(
            f"{path} has format version {record['version']}, and this Skylift reads up to {version}. Upgrade Skylift."
        )
    return record


def cache_root(given: str | None) -> Path:
    """`given` is --data.cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(given or os.environ.get("SKYLIFT_CACHE") or home / "skylift").expanduser()
