"""Whose run a folder holds. A folder takes one run and one writer; any other is refused with the difference."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from skylift.config import Config
from skylift.errors import SkyliftError, first_line
from skylift.files import read_versioned, write_text
from skylift.options import yaml_file
from skylift.options.rules import DEFAULTS
from skylift.options.values import FIELDS, flag, flatten

VERSION = 1
_OURS = ("metrics.jsonl", "checkpoints", "model", "config.yaml")
_LENGTH = ("steps", "epochs")  # compared as the number of steps that they come to


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.reference = path / "reference.dat"
        self._record_file = path / "run.json"
        self._record: dict[str, Any] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise SkyliftError(f"another run is writing to {self.path}. Stop it, or choose another --output.") from None
        except OSError as error:
            raise SkyliftError(f"--output {self.path} cannot be written: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()

    def check(self, config: Config, steps: int, contents: dict[str, str]) -> None:
        """Fail unless the folder is free or holds this run. `contents` fingerprints the inputs, by name."""
        if not self._record_file.exists():
            for name in _OURS:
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
        if self.model.exists() and not self.is_finished(steps) and not any(self.checkpoints.glob("step-*")):
            raise SkyliftError(
                f"{self.path} holds a trained model but no checkpoint, so that run cannot go on. "
                f"Train from --model {self.model} into another --output."
            )

    def is_finished(self, steps: int) -> bool:
        return self._record.get("exported") == steps and self.model.is_dir()

    def begin(self, config: Config, steps: int, contents: dict[str, str]) -> None:
        self._update(version=VERSION, options=_maths(config), steps=steps, contents=contents)
        write_text(self.path / "config.yaml", yaml_file.dump(config))

    def mark_exported(self, step: int) -> None:
        self._update(exported=step)

    def _update(self, **changes: Any) -> None:
        self._record |= changes
        write_text(self._record_file, json.dumps(self._record, indent=2))


def _maths(config: Config) -> dict[str, Any]:
    """The options that make a run what it is, as JSON holds them."""
    values = {key: value for key, value in flatten(config).items() if not FIELDS[key].metadata["free"]}
    return json.loads(json.dumps({key: value for key, value in values.items() if key not in _LENGTH}))


def _differences(record: dict[str, Any], config: Config, steps: int, contents: dict[str, str]) -> list[str]:
    stored = json.loads(json.dumps(DEFAULTS)) | record["options"]  # an option added since then had its default
    found = [
        f"{flag(key)} is {json.dumps(stored[key])} there and {json.dumps(value)} here"
        for key, value in _maths(config).items()
        if stored[key] != value
    ]
    found = found or [
        f"the {name} has changed since" for name in contents if record["contents"][name] != contents[name]
    ]
    if steps < record["steps"]:
        found.append(f"--steps is {record['steps']} there and {steps} here")
    return found
