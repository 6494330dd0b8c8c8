"""A micro-batch that several ranks work on: filler so that it divides evenly, and each rank's tokens of it."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from skylift.data.batching.batch import Batch, Picks, assemble
from skylift.data.batching.mtp import shifted
from skylift.data.batching.tree import Tree
from skylift.ops.forest import Forest, Segment
from skylift.types import Sequence


@dataclass(frozen=True)
class TokenSplit:
    """This rank's (index, count) on each axis that divides tokens."""

    ring: tuple[int, int] = (0, 1)
    ulysses: tuple[int, int] = (0, 1)
    tp: tuple[int, int] = (0, 1)
    mtp_layers: int = 0

    @property
    def ranks(self) -> int:
        return self.ring[1] * self.ulysses[1] * self.tp[1]

    def batch(self, sequences: list[Sequence], tree: Tree | None, passes: int | None) -> Batch:
        """With `passes`, the model runs each segment on its own, and must be run at least that often."""
        tree = self._filled(tree, passes)
        mtp = tuple(self._own(*shifted(sequences, tree, layer + 1), passes) for layer in range(self.mtp_layers))
        return replace(self._own(sequences, tree, passes), mtp=mtp)

    def _own(self, sequences: list[Sequence], tree: Tree, passes: int | None) -> Batch:
        batch = assemble(sequences, tree)
        if self.ranks == 1:
            return batch
        fed = _chunk(torch.arange(tree.forest.tokens)[self.ring[0] :: self.ring[1]], *self.ulysses)
        runs = [fed] if passes is None else fed.split([len(segment) for segment in tree.forest.segments])
        routed = _renumbered(batch.places, torch.cat([_chunk(run, *self.tp) for run in runs]), tree.forest.tokens)
        batch = replace(batch, places=routed.rows, owners=batch.owners[routed.slots], entries=routed.slots)
        if len(fed) == tree.forest.tokens:
            return batch
        predicted, scored = (_renumbered(x.rows, fed, tree.forest.tokens) for x in (batch.predicted, batch.scored))
        changes = {"tokens": batch.tokens[fed], "positions": batch.positions[fed], "predicted": predicted}
        batch = replace(batch, fed=fed.numpy())
        return replace(batch, **changes, scored=scored, targets=batch.targets[predicted.slots])  # type: ignore[arg-type]

    def _filled(self, tree: Tree | None, passes: int | None) -> Tree:
        """Filler comes after what it is added to, or is a root of its own, so no real token sees it."""
        if tree and self.ranks == 1 and len(tree.forest.segments) >= (passes or 0):
            return tree
        runs = [tree.tokens] if tree else []
        segments = list(tree.forest.segments) if tree else []
        if passes is None:
            extra = [-len(runs[0]) % self.ranks if runs else self.ranks]
        else:
            runs = [np.pad(runs[0][x.start : x.end], (0, -len(x) % self.ranks)) for x in segments]
            ends = np.cumsum([len(run) for run in runs]).tolist()
            segments = [Segment(end - len(run), end) for run, end in zip(runs, ends, strict=True)]
            extra = [self.ranks] * (passes - len(segments))
        for length in filter(None, extra):
            start = segments[-1].end if segments else 0
            segments.append(Segment(start, start + length))
            runs.append(np.zeros(length, dtype=np.int64))
        return Tree(np.concatenate(runs), Forest(segments), tree.leaves if tree else [])


def _chunk(places: torch.Tensor, index: int, count: int) -> torch.Tensor:
    return places.view(count, -1)[index]


def _renumbered(places: torch.Tensor, held: torch.Tensor, tokens: int) -> Picks:
    """Those of `places` that are among `held`, counted within `held`."""
    numbers = torch.full((tokens,), -1).index_copy_(0, held, torch.arange(len(held)))[places]
    slots = (numbers >= 0).nonzero()[:, 0]
    return Picks(numbers[slots], slots, len(places))
