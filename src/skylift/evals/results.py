"""The results of an evaluation, as a table for the terminal and as the files `results.json` and `answers.jsonl`."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skylift.console import printable
from skylift.files import write_text

VERSION = 1
FILES = ("results.json", "answers.jsonl")

Answer = dict[str, Any]
Metrics = dict[str, Any]


@dataclass(frozen=True)
class Results:
    settings: dict[str, Any]
    overall: Metrics
    subjects: dict[str, Metrics]
    answers: list[Answer]

    @classmethod
    def of(cls, settings: dict[str, Any], answers: list[Answer], aggregate: Callable[..., Metrics]) -> "Results":
        by_subject = defaultdict(list)
        for answer in answers:
            by_subject[answer["subject"]].append(answer)
        return cls(settings, aggregate(answers), {name: aggregate(x) for name, x in by_subject.items()}, answers)

    def table(self) -> str:
        rows = {**(self.subjects if len(self.subjects) > 1 else {}), self.settings["task"]: self.overall}
        rows = {name: metrics for name, metrics in rows.items() if metrics}
        columns = list(dict.fromkeys(column for metrics in rows.values() for column in metrics))
        lines = [["", *columns], *([name, *(_cell(own.get(x)) for x in columns)] for name, own in rows.items())]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        return printable(
            "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)
        )

    def save(self, folder: Path, **settings: Any) -> None:
        """results.json is written last, so it exists only if the answers are complete."""
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / FILES[1], "".join(_json(answer) for answer in self.answers))
        record = settings | self.settings | {"overall": self.overall, "subjects": self.subjects}
        write_text(folder / FILES[0], _json(record, indent=1))


def accuracy(answers: list[Answer]) -> Metrics:
    """This is the micro average: every question counts the same, whatever its subject."""
    count, mean = len(answers), sum(answer["correct"] for answer in answers) / len(answers)
    error = math.sqrt(mean * (1 - mean) / (count - 1)) if count > 1 else None
    strict = {"strict_accuracy": sum(x["strict"] for x in answers) / count} if "strict" in answers[0] else {}
    return {"questions": count, "accuracy": mean, "stderr": error, **strict}


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def _json(record: dict[str, Any], indent: int | None = None) -> str:
    return json.dumps(_jsonable({"version": VERSION} | record), ensure_ascii=False, indent=indent, default=str) + "\n"


def _jsonable(value: Any) -> Any:
    """Replace what JSON cannot hold: NaN and infinity by None, and numpy's types by Python's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(name): _jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
