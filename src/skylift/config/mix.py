"""`--data.weights-from`: the steps at which the mix of sources changes."""

import re

from skylift.config import DataConfig
from skylift.errors import SkyliftError

_NUMBER = r"\d{1,18}(?:\.\d{0,18})?|\.\d{1,18}"


def changes(options: DataConfig) -> list[tuple[int, tuple[float, ...]]]:
    """(the first step, the weights) of each change, in order."""
    found: dict[int, tuple[float, ...]] = {}
    for entry in options.weights_from:
        match = re.fullmatch(rf"([1-9]\d{{0,17}})=((?:{_NUMBER})(?:,(?:{_NUMBER}))*)", entry.replace(" ", ""))
        if not match:
            raise SkyliftError(f"--data.weights-from takes STEP=WEIGHT,WEIGHT such as 1000=1,3, and not {entry!r}.")
        if int(match[1]) in found:
            raise SkyliftError(f"--data.weights-from names step {match[1]} twice. Keep one.")
        found[int(match[1])] = tuple(map(float, match[2].split(",")))
    return sorted(found.items())


def check(options: DataConfig, sources: int | None) -> None:
    """`sources` is how many there are, if that is known."""
    mixes = [("--data.weights", options.weights), *(("--data.weights-from", x) for _, x in changes(options))]
    for flag, weights in mixes:
        if weights and sources and len(weights) != sources:
            raise SkyliftError(f"{flag} has {len(weights)} numbers for {sources} sources. Give one per --data entry.")
        if weights and not any(weights):
            raise SkyliftError(f"{flag} draws from no source. Make one weight more than 0.")
