"""A sweep: one config, and a `grid` of values to try. Each combination is an ordinary run in a folder of its own."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from skylift.config import yaml_file
from skylift.config.values import GROUPS, OptionError, convert, flag
from skylift.errors import SkyliftError
from skylift.files import fingerprint
from skylift.tools.records import as_flag_value

MAX_RUNS = 1000
_LONGEST_VALUE, _LONGEST_NAME = 40, 160  # characters in the name of a run's folder
_EXAMPLE = "as in `grid: {lr: [1e-5, 1e-4], lora.rank: [8, 64]}`"


@dataclass(frozen=True)
class Point:
    name: str  # of its folder. It follows from the values alone, so a grid may grow without repeating a run
    values: dict[str, Any]  # by dotted name


def read(path: Path) -> tuple[dict[str, Any], list[Point]]:
    """The options that all runs share, and each combination. `grid` may be a list of grids, whose runs add up."""
    values, lines = yaml_file.read(path)
    if not (grids := values.pop("grid", None)):
        raise SkyliftError(f"{path} has no grid. Add one that lists the values to try, {_EXAMPLE}.")
    shared, points = yaml_file.typed(path, values, lines), list[dict[str, Any]]()
    try:
        for grid in grids if isinstance(grids, list) else [grids]:
            axes = _axes(grid)
            if len(points) + math.prod(map(len, axes.values())) > MAX_RUNS:
                raise OptionError("", f"the grid has over {MAX_RUNS:,} combinations, which is the limit. Split it.")
            points += [dict(zip(axes, each, strict=True)) for each in product(*axes.values())]
        names = list(map(_name, points))
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise OptionError("", f"the grid has {twice[0]} twice. Remove one.")
    except OptionError as error:
        raise SkyliftError(f"{path}, line {lines.get(f'grid.{error.key}') or lines.get('grid', 1)}: {error}") from None
    return shared, list(map(Point, names, points))


def _axes(grid: Any, prefix: str = "") -> dict[str, list[Any]]:
    if not (grid and isinstance(grid, dict)):
        raise OptionError("", f"a grid gives each option a list of values, {_EXAMPLE}.")
    axes: dict[str, list[Any]] = {}
    for name, choices in grid.items():
        key = prefix + str(name).replace("-", "_")
        if key in GROUPS and isinstance(choices, dict):
            axes |= _axes(choices, f"{key}.")
            continue
        if key == "output":
            raise OptionError(key, "output cannot be in the grid: each run gets a folder within the sweep's.")
        if not (choices and isinstance(choices, list)):
            raise OptionError(key, f"{flag(key)} needs a list of values in the grid, {_EXAMPLE}.")
        key = "data.files" if key == "data" else key
        axes[key] = [convert(key, choice) for choice in choices]
    return axes


def _name(values: dict[str, Any]) -> str:
    name = ",".join(f"{flag(key)[2:]}={_spelt(value)}" for key, value in sorted(values.items()))
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 9]}-{fingerprint(name)[:8]}"


def _spelt(value: Any) -> str:
    """A value that is not safe in a file name as it is, such as a path, gets a hash to keep it apart from others."""
    text = as_flag_value(value) or "none"
    if re.fullmatch(rf"[a-z0-9_.+-]{{1,{_LONGEST_VALUE}}}", text):
        return text
    readable = re.sub(r"[^A-Za-z0-9_.+-]+", "_", text.rstrip("/").rpartition("/")[2]).strip("_")
    return f"{readable[:_LONGEST_VALUE]}-{fingerprint(text)[:6]}"
