"""Reads the lines that MindSpeed-LLM prints as it trains: `iteration 3/ 2000 | NAME: NUMBER | NAME: NUMBER |`.

pretrain_gpt.py and posttrain_gpt.py write them in training/training.py, and train_fsdp2.py in
fsdp2/utils/train_monitor.py. A line's time and loss are means over the steps since the line before.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from skylift.errors import SkyliftError

_STEP = re.compile(r"\biteration +(\d{1,18})/ *\d+ \|")
# A field ends in a bar, so a line that is still being written gives no half of a number.
_FIELD = re.compile(r" ([^|:]{1,80}): +(\d{1,18}(?:\.\d+)?(?:E[+-]\d\d)?) \|")
_MILLISECONDS = "elapsed time per iteration (ms)"
_BENCHMARK = "fix-router or fix-sub-seq-length is set"


@dataclass(frozen=True)
class LoggedStep:
    step: int
    seconds: float
    batch_size: int
    loss: float | None  # MindSpeed leaves out one that is not a number
    is_benchmark: bool


def read(lines: Iterable[str], name: str) -> list[LoggedStep]:
    """If the steps go back, as they do when a job is started again, the later lines replace the earlier ones."""
    steps: list[LoggedStep] = []
    for line in lines:
        if not (start := _STEP.search(line)):
            continue
        step, fields = int(start[1]), {key: float(value) for key, value in _FIELD.findall(line, start.end())}
        if fields.get(_MILLISECONDS) and fields.get("global batch size"):
            while steps and steps[-1].step >= step:
                steps.pop()
            seconds, size = fields[_MILLISECONDS] / 1000, int(fields["global batch size"])
            steps.append(LoggedStep(step, seconds, size, fields.get("lm loss"), _BENCHMARK in line))
    if len(steps) < 2:
        raise SkyliftError(
            f"{name} has {len(steps)} of MindSpeed's `iteration` lines, and it takes 2, since the first is a warm-up. "
            "Give the output of the job's last machine, where it prints them, or lower --log-interval."
        )
    return steps
