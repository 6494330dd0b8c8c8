"""Reading the logs in a run's folder. The run may still be going, so an incomplete last line is ignored."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skylift.config import yaml_file
from skylift.config.changed import DEFAULTS
from skylift.errors import SkyliftError, first_line
from skylift.files import read_versioned
from skylift.monitoring.usage import MODULES_VERSION, USAGE_VERSION


def json_lines(file: Path) -> list[dict[str, Any]]:
    lines, rows = file.read_bytes().splitlines(keepends=True) if file.exists() else [], []
    for number, line in enumerate(lines, 1):
        try:
            rows += [dict(json.loads(line))] if line.strip() else []
        except (TypeError, ValueError):
            if line.endswith(b"\n"):
                raise SkyliftError(f"{file}, line {number} is not a JSON object. Remove that line.") from None
    return rows


@dataclass(frozen=True)
class RunLogs:
    path: Path
    options: dict[str, Any]
    steps: dict[int, dict[str, float | None]]  # For each step, its lines of metrics.jsonl and usage.jsonl, merged.

    @classmethod
    def read(cls, path: Path) -> "RunLogs":
        if not (path / "config.yaml").is_file():
            raise SkyliftError(f"{path} has no config.yaml, so it is not a run's folder. Give a run's --output.")
        steps: dict[int, dict[str, float | None]] = {}
        for name in ("metrics.jsonl", "usage.jsonl"):
            for row in json_lines(path / name):
                if name == "usage.jsonl" and row.pop("version", None) != USAGE_VERSION:
                    raise SkyliftError(f"{path / name} has a later format. Upgrade Skylift.")
                if isinstance(step := row.get("step"), int) and (name == "metrics.jsonl" or step in steps):
                    numbers = {key: value for key, value in row.items() if isinstance(value, int | float | None)}
                    steps.setdefault(step, {}).update(numbers)
        return cls(path, yaml_file.load(path / "config.yaml"), dict(sorted(steps.items())))

    def curve(self, name: str) -> list[tuple[int, float]]:
        return [(step, value) for step, row in self.steps.items() if (value := row.get(name)) is not None]

    def files_by_step(self, folder: str, suffix: str) -> dict[int, Path]:
        files = {file.name[5:].removesuffix(suffix): file for file in (self.path / folder).glob(f"step-*{suffix}")}
        return dict(sorted((int(number), file) for number, file in files.items() if number.isdecimal()))

    def modules(self, step: int) -> dict[str, dict[str, list[float | None]]]:
        file = self.files_by_step("modules", ".json")[step]
        try:
            record = read_versioned(file, MODULES_VERSION)
            return {direction: dict(record[direction]) for direction in ("forward", "backward")}
        except (KeyError, TypeError, ValueError) as error:
            raise SkyliftError(f"{file} is damaged ({first_line(error)}). Copy it from its run again.") from None


def _as_flag_value(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_as_flag_value, value))
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def differing_options(runs: list[RunLogs]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.options if key != "output")
    values = {key: [_as_flag_value(run.options.get(key, DEFAULTS[key])) for run in runs] for key in keys}
    return {key: each for key, each in values.items() if any(value != each[0] for value in each)}
