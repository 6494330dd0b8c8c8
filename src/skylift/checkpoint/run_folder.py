"""The run folder's files, lock and identity. It takes one run, and refuses any other by naming the difference."""

import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from skylift.checkpoint.storage_groups import StorageGroups
from skylift.config import Config, yaml_file
from skylift.config.changed import DEFAULTS
from skylift.config.values import FIELDS, flag, flatten
from skylift.distributed.world import World
from skylift.errors import SkyliftError, first_line
from skylift.files import fingerprint, read_versioned, write_text

VERSION = 1
_OWN_FILES = ("metrics.jsonl", "checkpoints", "model", "exports", "rollouts", "config.yaml")
_LENGTH = ("steps", "epochs")  # compared as the number of steps that they come to


class RunFolder:
    def __init__(self, path: Path, world: World) -> None:
        self.path, self._world = path, world
        self.exports = path / "exports"
        self.rollouts = path / "rollouts"
        self.model = path / "model"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.reference = path / "reference.dat"
        self._record_file = path / "run.json"
        self._record: dict[str, Any] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Also finds which ranks share storage: each writer leaves a note, and its readers share its folder."""
        world, note = self._world, self.path / ".keeper"
        job = world.all_gather_object(secrets.token_hex(8))[0]

        def writer() -> int | None:
            words = note.read_text().split() if note.exists() else []
            return int(words[1]) if words[:1] == [job] else None

        with ExitStack() as stack:
            for turn in (world.rank == 0, world.local_rank == 0)[: world.size]:
                with world.propagate_errors():
                    if turn and writer() is None:
                        stack.callback(self._lock().release)
                        stack.callback(note.unlink, missing_ok=True)
                        write_text(note, f"{job} {world.rank}")
            writers = world.all_gather_object(writer())
            if None in writers:
                raise SkyliftError(
                    f"rank {writers.index(None)} does not see {self.path} as its machine's first rank does."
                )
            self.storage = StorageGroups(world, writers)
            yield
            world.all_gather_object()

    def _lock(self) -> FileLock:
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise SkyliftError(f"another run is writing to {self.path}. Stop it, or choose another --output.") from None
        except OSError as error:
            raise SkyliftError(f"--output {self.path} cannot be written: {error.strerror}.") from None
        return lock

    def check(self, config: Config, steps: int | None, contents: dict[str, str]) -> None:
        """Fail unless the folder is free or holds this run. `contents` fingerprints the inputs, by name."""
        paths = dict.fromkeys(("model", "data.files", "rl.reward", "rl.tools", "loss"))  # which may differ by machine
        views = self._world.all_gather_object(fingerprint([_identity(config) | paths, steps, contents]))
        if odd := [rank for rank, view in enumerate(views) if view != views[0]]:
            raise SkyliftError(
                f"rank {odd[0]} has other options, data or weights than rank 0. Give every machine the same."
            )
        with self._world.propagate_errors():
            if self.storage.is_writer:
                self._check(config, steps, contents)

    def _check(self, config: Config, steps: int | None, contents: dict[str, str]) -> None:
        if not self._record_file.exists():
            for name in _OWN_FILES:
                if (self.path / name).exists():
                    raise SkyliftError(f"{self.path} already has a {name} of its own. Choose another --output.")
            return
        try:
            self._record = record = read_versioned(self._record_file, VERSION)
            differences = _differences(record, config, steps, contents)
        except (KeyError, ValueError) as error:
            raise SkyliftError(
                f"{self._record_file} is damaged ({first_line(error)}). Choose another --output."
            ) from None
        began = (
            self.checkpoints.exists() or self.model.exists() or (self.metrics.exists() and self.metrics.stat().st_size)
        )
        if differences and began:
            raise SkyliftError(
                f"{self.path} holds a different run: {'; '.join(differences)}. "
                "Choose another --output, or repeat that run's options to resume it."
            )
        if self.model.exists() and not self._has_export(steps) and not any(self.checkpoints.glob("step-*")):
            raise SkyliftError(
                f"{self.path} holds a trained model but no checkpoint, so that run cannot go on. "
                f"Train from --model {self.model} into another --output."
            )

    def is_finished(self, steps: int | None, integers: str) -> bool:
        has_all = self._has_export(steps) and (integers == "none" or self.quantised(integers).is_dir())
        return self._world.all_gather_object(has_all)[0]

    def quantised(self, integers: str) -> Path:
        return self.path / f"model-{integers}"

    def note_budget(self, setting: str, tokens: int) -> None:
        """Several ranks may do this at once, so the file is empty and its name holds the values."""
        (self.path / f".budget-v1-{setting}-{tokens}").touch()

    def budget_that_fits(self, setting: str) -> int:
        notes = [file.name.rpartition("-")[2] for file in self.path.glob(f".budget-v1-{setting}-*")]
        return min(self._world.all_gather_object(min(map(int, filter(str.isdecimal, notes)), default=2**62)))

    def _has_export(self, steps: int | None) -> bool:
        return steps is not None and self._record.get("exported") == steps and self.model.is_dir()

    def begin(self, config: Config, steps: int | None, contents: dict[str, str]) -> None:
        with self._world.propagate_errors():
            if self.storage.is_writer:
                self._update(
                    version=VERSION,
                    options=_identity(config),
                    steps=steps or self._record.get("steps", 0),
                    contents=contents,
                )
                write_text(self.path / "config.yaml", yaml_file.dump(config))

    def mark_exported(self, step: int | None) -> None:
        if self._world.rank == 0:
            self._update(exported=step)

    def _update(self, **changes: Any) -> None:
        self._record |= changes
        write_text(self._record_file, json.dumps(self._record, indent=2))


def _identity(config: Config) -> dict[str, Any]:
    """The options that make a run what it is, as JSON holds them."""
    values = {key: value for key, value in flatten(config).items() if not FIELDS[key].metadata["free"]}
    return json.loads(json.dumps({key: value for key, value in values.items() if key not in _LENGTH}))


def _differences(record: dict[str, Any], config: Config, steps: int | None, contents: dict[str, str]) -> list[str]:
    stored = json.loads(json.dumps(DEFAULTS)) | record["options"]  # an option added since then had its default
    found = [
        f"{flag(key)} is {json.dumps(stored[key])} there and {json.dumps(value)} here"
        for key, value in _identity(config).items()
        if stored[key] != value
    ]
    found = found or [
        f"the {name} has changed since" for name in contents if record["contents"].get(name) != contents[name]
    ]
    if steps is not None and steps < record["steps"]:
        found.append(f"--steps is {record['steps']} there and {steps} here")
    return found
