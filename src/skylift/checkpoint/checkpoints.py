"""Checkpoints: tensors through DCP, the rest in JSON.

A checkpoint appears by a rename, with a checksum of each file, so it is whole or it is passed over. Without shared
storage each storage group has its own ranks' files, and a resume fetches those that it lacks.
"""

import json
import re
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from skylift.checkpoint import dcp_io
from skylift.checkpoint.storage_groups import StorageGroups
from skylift.console import warn
from skylift.devices import Device
from skylift.errors import SkyliftError, describe_error
from skylift.files import checksum, fingerprint, partial_path, publish, read_versioned, step_name
from skylift.region import TensorShard

VERSION = 4  # 2 added "trainers" and "state" to the progress, 3 the manifest's own checksum, and 4 "best" and "stream"
MANIFEST = "checkpoint.json"
_NAME = re.compile(r"step-(\d+)")
_COUNTS = {"step", "position", "skipped", "bad_in_a_row"}
_OTHER_PROGRESS = {"first_loss", "loss_scale", "calm_steps", "trainers", "state", "best", "stream"}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: dict[str, Any]
    storage: StorageGroups
    holders: dict[str, list[int]]  # for each file, the storage groups in which it is intact
    has_checksum: bool  # whether `progress` is known to be as it was written

    def keys(self) -> list[str]:
        return list(dcp_io.read_index(self.folder).state_dict_metadata)

    def load(self, shards: list[TensorShard]) -> None:
        wanted = dcp_io.files_with(self.folder, shards)
        with self.storage.world.propagate_errors():
            if unlisted := wanted - self.holders.keys():
                raise SkyliftError(f"{self.folder / MANIFEST} does not list {min(unlisted)}. Restore or remove it.")
        self.storage.fetch(self.folder, wanted, self.holders)
        with self.storage.world.propagate_errors():
            dcp_io.read(self.folder, shards)

    def reader(self) -> dcp_io.TensorReader:
        """For one process that sees all of its files."""
        return dcp_io.TensorReader(self.folder)


def _newest_first(root: Path) -> list[Path]:
    numbered = [(int(match[1]), path) for path in root.glob("step-*") if (match := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(numbered, reverse=True)]


def latest_intact(root: Path, storage: StorageGroups, only: str | None = None) -> Checkpoint | None:
    """The newest intact checkpoint, or that named `only`. None if there is none at all."""
    world = storage.world
    listed = world.all_gather_object(
        [path.name for path in _newest_first(root) if only in (None, path.name)] if storage.is_writer else []
    )
    names = sorted({name for names in listed for name in names}, key=lambda name: -int(name[5:]))
    for folder in (root / name for name in names):
        manifest, fault = None, f"its {MANIFEST} is missing, damaged or edited"
        with world.propagate_errors():
            manifest = _manifest(folder) if storage.is_writer else None
        for manifest in _distinct(world.all_gather_object(manifest)):  # noqa: B020
            with world.long_task():
                intact = [
                    name for name in storage.rank_slice(sorted(manifest["files"])) if _is_intact(folder, name, manifest)
                ]
            holders: dict[str, list[int]] = {name: [] for name in manifest["files"]}
            for writer, found in zip(storage.writers, world.all_gather_object(intact), strict=True):
                for name in found:
                    holders[name].append(writer)
            if all(holders.values()):
                storage.fetch(folder, {dcp_io.INDEX}, holders)
                return Checkpoint(folder, manifest["progress"], storage, holders, "checksum" in manifest)
            fault = f"{next(name for name in holders if not holders[name])} is missing or fails its checksum"
        if only:
            raise SkyliftError(f"the checkpoint {folder} is damaged: {fault}. Restore it, or name another.")
        warn(f"passing over the damaged checkpoint {folder}: {fault}.")
    if names:
        raise SkyliftError(
            f"every checkpoint in {root} is damaged. Restore one, or remove that folder to start again. If the run had "
            "further machines with disks of their own, copy their checkpoints into it."
        )
    return None


def _manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = read_versioned(folder / MANIFEST, VERSION)
        plain = all(Path(name).name == name for name in manifest["files"].keys())  # noqa: SIM118
        if manifest["version"] >= 3 or "checksum" in manifest:
            intact = manifest["checksum"] == _manifest_checksum(manifest)
        else:
            intact = _is_well_formed(manifest["progress"])
        in_place = manifest["progress"]["step"] == int(folder.name.removeprefix("step-"))
        return manifest if plain and intact and in_place and dcp_io.INDEX in manifest["files"] else None
    except (AttributeError, OSError, KeyError, TypeError, ValueError):
        return None


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    """It leaves out the files' own checksums, so that a wrong one is reported with its file's name."""
    return fingerprint([manifest["version"], manifest["progress"], sorted(manifest["files"])])


def _is_well_formed(progress: dict[str, Any]) -> bool:
    """All that can be known of a manifest that has no checksum."""
    return (
        progress.keys() <= _COUNTS | _OTHER_PROGRESS
        and all(type(progress[name]) is int and progress[name] >= 0 for name in _COUNTS)
        and isinstance(progress["first_loss"], float | None)
        and all(isinstance(progress.get(name, 0), int | float) for name in ("loss_scale", "calm_steps"))
    )


def _distinct(manifests: list[Any]) -> list[dict[str, Any]]:
    """Storage groups differ if a job was killed between their renames, and then wrote that step again."""
    return list({json.dumps(manifest): manifest for manifest in manifests if manifest}.values())


def _is_intact(folder: Path, name: str, manifest: dict[str, Any]) -> bool:
    try:
        return checksum(folder / name) == manifest["files"][name]
    except OSError:
        return False


class CheckpointWriter:
    """Writes one checkpoint at a time, on a thread of its own."""

    def __init__(self, root: Path, storage: StorageGroups, keep: int, device: Device) -> None:
        self._root, self._keep = root, keep
        self._storage = replace(storage, world=storage.world.with_own_group())
        self._thread = ThreadPoolExecutor(1, initializer=device.enter_thread)  # A new thread starts on card 0.
        self._pending: Future[None] | None = None
        self._copies: dict[str, torch.Tensor] = {}

    def __enter__(self) -> "CheckpointWriter":
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        # After an unexpected error another rank may be gone, and the wait would be endless.
        if kind is None or issubclass(kind, SkyliftError) or self._storage.world.size == 1:
            self.wait()
        self._thread.shutdown(wait=False)

    @property
    def has_failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def save(self, shards: list[TensorShard], progress: dict[str, Any], background: bool) -> None:
        self.wait()
        shards = [shard for shard in shards if shard.primary]
        copies = self._copied(shards) if background else None
        self._pending = self._thread.submit(self._write, shards if copies is None else copies, progress)
        if copies is None:
            self.wait()

    def _copied(self, shards: list[TensorShard]) -> list[TensorShard] | None:
        """In host buffers that are used again, or None if there is no room for those."""
        known = {key: (x.shape, x.dtype) for key, x in self._copies.items()}
        new = [shard for shard in shards if known.get(shard.key) != (shard.tensor.shape, shard.tensor.dtype)]
        if 2 * sum(x.tensor.nbytes for x in new) * self._storage.world.local_size > psutil.virtual_memory().available:
            warn("there is too little host memory to write checkpoints in the background, so training waits for them.")
            return None
        for shard in new:
            tensor = shard.tensor
            self._copies[shard.key] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=not tensor.is_cpu)
        return [replace(x, tensor=self._copies[x.key].copy_(x.tensor.detach())) for x in shards]

    def _write(self, shards: list[TensorShard], progress: dict[str, Any]) -> None:
        world, is_writer = self._storage.world, self._storage.is_writer
        target = self._root / step_name(progress["step"])
        failure = f"{target} cannot be written, and the checkpoints before it are as they were"
        folder = partial_path(target)
        try:
            with world.propagate_errors():
                for stale in self._root.glob(".step-*") if is_writer else ():  # left by a run that was killed
                    shutil.rmtree(stale)
                if is_writer:
                    folder.mkdir(parents=True)
            dcp_io.write(folder, shards, world)
            with world.propagate_errors():
                own = [*folder.glob(f"__{world.rank}_*"), *([] if world.rank else [folder / dcp_io.INDEX])]
                sums = {path.name: checksum(path) for path in own}
            files = {name: value for part in world.all_gather_object(sums) for name, value in part.items()}
            with world.propagate_errors():
                if is_writer:
                    manifest = {"version": VERSION, "progress": progress, "files": files}
                    manifest["checksum"] = _manifest_checksum(manifest)
                    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))
            with world.propagate_errors():
                if is_writer:
                    publish(folder, target)
        except (SkyliftError, OSError) as error:
            if is_writer:
                shutil.rmtree(folder, ignore_errors=True)
            raise SkyliftError(f"{failure}: {describe_error(error).rstrip('.')}.") from None
        if is_writer:
            self._remove_old(target)

    def _remove_old(self, newest: Path) -> None:
        """Each checkpoint that stays keeps the one of its best validation, since a resume may start from any."""
        # Any that is newer than this one was found damaged when the run resumed, and must not count as kept.
        folders = [path for path in _newest_first(self._root) if path <= newest]
        bests = [
            manifest["progress"].get("best", {}) for manifest in filter(None, map(_manifest, folders[: self._keep]))
        ]
        needed = {step_name(best["step"]) for best in bests if best.get("is_kept")}
        for old in (path for path in folders[self._keep :] if path.name not in needed):
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.old")))
