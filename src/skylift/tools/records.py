"""Reading the logs in a run's folder. The run may still be going, so an incomplete last line is ignored."""

import json
import math
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from skylift.config import yaml_file
from skylift.config.changed import DEFAULTS
from skylift.errors import SkyliftError, first_line
from skylift.files import read_versioned
from skylift.monitoring.best import DEFAULT_METRICS, higher_is_better, metric_name
from skylift.monitoring.versions import MODULES_VERSION, USAGE_VERSION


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
class Validation:
    metric: str
    value: float
    step: int
    cost: float  # The value, negated if higher is better.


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

    def best(self) -> Validation | None:
        """By the metric of --checkpoint.best, or else the validation's reward or loss, or else the first task."""
        logged = (name for row in self.steps.values() for name in row if name.startswith("eval_"))
        for metric in chain(filter(None, [self.options.get("checkpoint.best")]), DEFAULT_METRICS, logged):
            name, sign = metric_name(metric), -1 if higher_is_better(metric) else 1
            if found := [Validation(name, x, step, sign * x) for step, x in self.curve(name) if math.isfinite(x)]:
                return min(found, key=lambda validation: validation.cost)
        return None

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


def as_flag_value(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(as_flag_value, value))
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def differing_options(runs: list[RunLogs]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.options if key != "output")
    values = {key: [as_flag_value(run.options.get(key, DEFAULTS[key])) for run in runs] for key in keys}
    return {key: each for key, each in values.items() if any(value != each[0] for value in each)}


def ranked(runs: list[RunLogs]) -> list[RunLogs]:
    """The best first, among runs that are judged by the same metric. Those with no validation come last."""

    def order(run: RunLogs) -> tuple[bool, str, float]:
        best = run.best()
        return (False, best.metric, best.cost) if best else (True, "", 0.0)

    return sorted(runs, key=order)
