"""Which source each position of the stream draws from, under weights that may change on the way."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

_HALF = Fraction(1, 2)


@dataclass(frozen=True)
class Phase:
    """From position `start` on, draw k of a source is due at time (k + 1/2) / share. Draws go in that order."""

    start: int
    shares: list[Fraction]
    drawn_before: list[int]  # from each source

    @classmethod
    def of(cls, start: int, weights: Sequence[float], drawn_before: list[int]) -> "Phase":
        exact = [Fraction(str(weight)) for weight in weights]
        return cls(start, [weight / sum(exact) for weight in exact], drawn_before)

    def _next(self, drawn: list[int]) -> int:
        return min(
            (x for x, share in enumerate(self.shares) if share), key=lambda x: (drawn[x] + _HALF) / self.shares[x]
        )

    def _drawn_within(self, position: int) -> list[int]:
        time = max(0, position - self.start - len(self.shares))
        drawn = [math.ceil(time * share - _HALF) for share in self.shares]
        for _ in range(sum(drawn), position - self.start):
            drawn[self._next(drawn)] += 1
        return drawn

    def drawn(self, position: int) -> list[int]:
        """How often each source has been drawn before `position`."""
        return [x + y for x, y in zip(self.drawn_before, self._drawn_within(position), strict=True)]

    def draws(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """(source, how often it was drawn before) at each position."""
        drawn = self._drawn_within(start) if start < end else []
        for _ in range(start, end):
            source = self._next(drawn)
            yield source, self.drawn_before[source] + drawn[source]
            drawn[source] += 1


class Mixture:
    def __init__(self, first: Phase, changes: Sequence[tuple[int, Sequence[float]]] = ()) -> None:
        """`changes` has the later phases, as (position, weights)."""
        self._phases = [first]
        for start, weights in changes:
            self._phases.append(Phase.of(start, weights, self._phases[-1].drawn(start)))

    def drawn(self, position: int) -> list[int]:
        return next((x for x in reversed(self._phases) if x.start <= position), self._phases[0]).drawn(position)

    def draws(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        if start < (first := self._phases[0]).start:  # before a fork, whose mix of then is not known
            yield from Phase(0, first.shares, [0] * len(first.shares)).draws(start, min(end, first.start))
        for phase, stop in zip(self._phases, [*(x.start for x in self._phases[1:]), end], strict=True):
            yield from phase.draws(max(start, phase.start), min(end, stop))
