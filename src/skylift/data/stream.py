"""The state of a run's mix of sources, so that a fork goes on in each source where its parent stood."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from skylift.console import warn
from skylift.data.mixture import Mixture, Phase
from skylift.data.order import SampleOrder
from skylift.files import fingerprint


@dataclass(frozen=True)
class Origin:
    """Where the stream's own mix begins: at the very start, or at a fork that changed it."""

    step: int
    position: int
    drawn: list[int]  # from each source before that
    numbers: list[int]  # see `SampleOrder.numbers`


class Stream:
    def __init__(
        self,
        order: SampleOrder,
        sources: list[tuple[str, int]],
        changes: Sequence[tuple[int, Sequence[float]]],
        end_of: Callable[[int, int], int],
    ) -> None:
        """`sources` has each one's fingerprint and size, and `changes` the steps from which other weights hold."""
        self._order, self._sources, self._changes, self._end_of = order, sources, changes, end_of
        self._is_joined = len(order.numbers) < len(sources)  # and so shuffled as one
        self._set(Origin(0, 0, [0] * len(order.numbers), order.numbers))

    def _set(self, origin: Origin) -> None:
        weights = [self._order.weights, *(x for step, x in self._changes if step <= origin.step + 1)][-1]
        later = [(step - 1 - origin.step, x) for step, x in self._changes if step > origin.step + 1]
        changes = [(self._end_of(origin.position, steps), x) for steps, x in later]
        self._origin, self._order.numbers = origin, origin.numbers
        self._order.mixture = Mixture(Phase.of(origin.position, weights, origin.drawn), changes)

    def _signature(self, step: int) -> str:
        """Of all that decides the draws from the origin through `step`."""
        done = [change for change in self._changes if change[0] <= step]
        weights = [x / sum(self._order.weights) for x in self._order.weights]
        return fingerprint(
            [self._sources, weights, done, [self._end_of(0, 1), self._end_of(0, step)] * bool(self._changes)]
        )

    def record(self, step: int, position: int) -> dict[str, Any]:
        """What a checkpoint holds. Sources that are shuffled as one have no number, and their draws are an estimate."""
        drawn, numbers = self._order.mixture.drawn(position), list[int | None](self._order.numbers)
        if self._is_joined:
            numbers, drawn = [None] * len(self._sources), [drawn[0] * x // self._order.epoch for _, x in self._sources]
        sources = [[content, *rest] for (content, _), *rest in zip(self._sources, numbers, drawn, strict=True)]
        return {"origin": asdict(self._origin), "signature": self._signature(step), "sources": sources}

    def resume(self, record: dict[str, Any]) -> None:
        self._set(Origin(**record["origin"]))

    def fork(self, record: dict[str, Any], step: int, position: int, skip: int) -> None:
        """Go on from a parent's `record`, after `skip` further samples."""
        if record["signature"] == self._signature(step):
            self.resume(record)
        else:
            self._set(Origin(step, position, *self._continued(record["sources"])))
        if skip:
            self._set(Origin(step, position + skip, self._order.mixture.drawn(position + skip), self._order.numbers))

    def _continued(self, parents: list[list[Any]]) -> tuple[list[int], list[int]]:
        known = {content: (number, drawn) for content, number, drawn in parents}
        own = [known.get(content, (None, 0)) for content, _ in self._sources]
        if any(drawn and (number is None or self._is_joined) for number, drawn in own):
            warn(
                "the fork shuffles its sources anew, so this epoch may repeat or miss some samples. "
                "A source goes on exactly only where both runs have --data.weights, or have just that source."
            )
        if self._is_joined:
            return [0], [len(parents)]
        return [drawn for _, drawn in own], [len(parents) + n if x is None else x for n, (x, _) in enumerate(own)]
