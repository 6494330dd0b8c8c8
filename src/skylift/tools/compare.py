"""Where two runs first part, from the statistics that `--record` has kept."""

import math
from dataclasses import dataclass

from skylift.errors import SkyliftError
from skylift.tools.records import Run

_TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 1e-1, "fp8": 3e-1}
_FLOOR = 1e-6  # of the largest gradient: one that is zero but for rounding, such as a key bias's, may differ

Figures = list[float | None]  # the sum of squares, or 0 where that depends on the layout, and some plain sums


@dataclass(frozen=True)
class Verdict:
    parted: bool
    text: str


def gap(first: Figures, second: Figures, floor: float = 0.0) -> float:
    """The relative difference, which is infinite if a value is not finite."""
    if None in first or None in second or len(first) != len(second):
        return math.inf
    a, b = ([math.sqrt(x[0]), *x[1:]] for x in (first, second))  # type: ignore[arg-type]
    return math.dist(a, b) / (max(math.hypot(*a), math.hypot(*b), floor) or 1.0)  # type: ignore[arg-type]


def compare(first: Run, second: Run, tolerance: float | None) -> Verdict:
    steps = sorted(first.numbered("modules", ".json").keys() & second.numbered("modules", ".json").keys())
    if not steps:
        raise SkyliftError(
            f"{first.path} and {second.path} have recorded no step in common. Train both with --record 1-3."
        )
    tolerance = tolerance or max(_TOLERANCES.get(run.options.get("precision", ""), 1e-3) for run in (first, second))
    worst = 0.0
    for step in steps:
        if first.steps.get(step, {}).get("tokens") != second.steps.get(step, {}).get("tokens"):
            return Verdict(True, f"Step {step} has other samples in the two runs. Give both the same data and seed.")
        records = first.modules(step), second.modules(step)
        for way in ("forward", "backward"):
            ours, theirs = (record[way] for record in records)
            if not ours.keys() & theirs.keys():
                raise SkyliftError(
                    f"{first.path} and {second.path} have no module in common. Compare runs of one model."
                )
            floor = (
                _FLOOR / tolerance * max(math.sqrt(x[0] or 0.0) for x in ours.values()) if way == "backward" else 0.0
            )
            for name in (name for name in ours if name in theirs):
                where = f"step {step}, {way}, in {name}"
                if broken := [str(run.path) for run, x in ((first, ours), (second, theirs)) if None in x[name]]:
                    return Verdict(
                        True, f"The first value that is not finite is at {where}, of {' and '.join(broken)}."
                    )
                worst = max(worst, gap(ours[name], theirs[name], floor))
                if worst > tolerance:
                    return Verdict(True, f"They part at {where}: by {worst:.1e}, where {tolerance:.0e} is allowed.")
    return Verdict(
        False, f"They agree on {len(steps)} recorded steps: within {worst:.1e}, where {tolerance:.0e} is allowed."
    )
