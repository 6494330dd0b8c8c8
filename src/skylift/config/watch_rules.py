"""The steps that --profile and --record name, and the rules of watching a run."""

import re

from skylift.config import Config
from skylift.config.values import flag
from skylift.errors import SkyliftError, require_extra


def _spans(steps: tuple[str, ...]) -> list[range]:
    ends = (word.split("-") for entry in steps for word in entry.split(","))
    return [range(int(numbers[0]), int(numbers[-1]) + 1) for numbers in ends]


def includes(steps: tuple[str, ...], step: int) -> bool:
    """`steps` is as --profile and --record take it."""
    return any(step in span for span in _spans(steps))


def check_reached(config: Config, last: int) -> None:
    for key, steps in (("profile", config.profile), ("record", config.record)):
        if any(span.start > last for span in _spans(steps)):
            raise SkyliftError(f"{flag(key)} names a step beyond the run's {last}. Lower it.")


def check(config: Config) -> None:
    for key, steps in (("profile", config.profile), ("record", config.record)):
        for entry in steps:
            if not re.fullmatch(r"(?:[1-9]\d*(?:-\d+)?(?:,(?!$)|$))+", entry) or not all(_spans((entry,))):
                raise SkyliftError(f"{flag(key)} takes steps such as 3 or 10-12, counted from 1, and not {entry!r}.")
    if config.wandb:
        require_extra("wandb", "--wandb", "wandb")
