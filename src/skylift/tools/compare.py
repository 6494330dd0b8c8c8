"""Finding the first step and module at which two runs diverge, from the statistics that `--record` has saved."""

import math
from typing import Any

from skylift.errors import SkyliftError
from skylift.tools.records import RunLogs

_TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 1e-1, "fp8": 3e-1}
_NOISE_FLOOR = 1e-6  # Of the largest gradient. A smaller one, such as a key bias's, is only rounding and may differ.


def _relative_difference(first: list[Any], second: list[Any], floor: float) -> float:
    """Each list is a sum of squares followed by some plain sums, as engine/recorder.py computes them."""
    if len(first) != len(second):
        return math.inf
    a, b = ([math.sqrt(stats[0]), *stats[1:]] for stats in (first, second))
    return math.dist(a, b) / (max(math.hypot(*a), math.hypot(*b), floor) or 1.0)


def compare(first: RunLogs, second: RunLogs, tolerance: float | None) -> tuple[bool, str]:
    """Return whether the runs agree, and a sentence that says how closely, or where they diverge."""
    both, worst = f"{first.path} and {second.path}", 0.0
    steps = sorted(first.files_by_step("modules", ".json").keys() & second.files_by_step("modules", ".json").keys())
    if not steps:
        raise SkyliftError(f"{both} have recorded no step in common. Train both with --record 1-3.")
    tolerance = tolerance or max(_TOLERANCES.get(run.options.get("precision", ""), 1e-3) for run in (first, second))
    for step in steps:
        if first.steps.get(step, {}).get("tokens") != second.steps.get(step, {}).get("tokens"):
            return False, f"Step {step} has other samples in the two runs. Give both the same data and seed."
        records = first.modules(step), second.modules(step)
        for direction in ("forward", "backward"):
            ours, theirs = (record[direction] for record in records)
            if not (common := [name for name in ours if name in theirs]):
                raise SkyliftError(f"{both} have no module in common. Compare runs of one model.")
            largest = max(math.sqrt(stats[0] or 0.0) for stats in ours.values()) if direction == "backward" else 0.0
            for name in common:
                where = f"step {step}, {direction}, in {name}"
                if broken := [str(run.path) for run, x in ((first, ours), (second, theirs)) if None in x[name]]:
                    return False, f"The first value that is not finite is at {where}, of {' and '.join(broken)}."
                worst = max(worst, _relative_difference(ours[name], theirs[name], _NOISE_FLOOR / tolerance * largest))
                if worst > tolerance:
                    return False, f"They part at {where}: by {worst:.1e}, where {tolerance:.0e} is allowed."
    return True, f"They agree on {len(steps)} recorded steps: within {worst:.1e}, where {tolerance:.0e} is allowed."
