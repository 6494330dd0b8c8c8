"""One micro-batch: a flat run of tokens with no padding, and where each sequence lies in it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from skylift.data.batching.tree import Tree
from skylift.ops.forest import Forest
from skylift.types import MediaItem, Sequence

Put = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Picks:
    """A list of `count` tokens of the run, of which this rank may have only some."""

    rows: torch.Tensor  # where those lie among the rank's tokens
    slots: torch.Tensor  # where they stand in the list
    count: int

    def moved(self, put: Put) -> "Picks":
        return Picks(put(self.rows), put(self.slots), self.count)


@dataclass(frozen=True)
class Batch:
    """Under context or tensor parallelism, the tensors cover only this rank's tokens; `uses` is always whole."""

    sequences: list[Sequence]
    forest: Forest
    tokens: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], or [axes, tokens] where media have several
    # Every token of every sequence, in order. A shared token stands here once for each sequence that has it.
    places: torch.Tensor  # where it lies in the run, as the routers see that
    owners: torch.Tensor  # which sequence it belongs to
    entries: torch.Tensor  # where it stands among all the sequences' tokens
    scored: Picks  # the supervised tokens
    # What the head computes: each distinct (position, next token) once.
    predicted: Picks
    targets: torch.Tensor
    uses: torch.Tensor  # [supervised tokens] which of those pairs predicts it
    # For each sequence that has media: those, and where each of its tokens lies in the whole run.
    paths: list[tuple[tuple[MediaItem, ...], np.ndarray]]
    fed: Any = field(default_factory=lambda: slice(None))  # this rank's tokens, as an index into the whole run
    shown: Any = None  # the media's features, once they have been encoded
    mtp: tuple["Batch", ...] = ()  # for each layer of multi-token prediction, the tokens that it is given

    def moved(self, put: Put) -> "Batch":
        tensors: dict[str, Any] = {name: put(x) for name, x in vars(self).items() if isinstance(x, torch.Tensor)}
        tensors |= {"mtp": tuple(batch.moved(put) for batch in self.mtp)}
        return replace(self, **tensors, scored=self.scored.moved(put), predicted=self.predicted.moved(put))


def assemble(sequences: list[Sequence], tree: Tree) -> Batch:
    nothing = np.zeros(0, dtype=np.int64)  # a batch of filler has no sequence
    paths = [tree.forest.path(leaf)[: len(x)] for leaf, x in zip(tree.leaves, sequences, strict=True)]
    places = np.concatenate([nothing, *paths])
    tokens, with_media = tree.tokens.copy(), [(x, path) for x, path in zip(sequences, paths, strict=True) if x.media]
    for sequence, path in with_media:  # the tree has grown from their keys
        tokens[path] = sequence.tokens
    owners = np.repeat(np.arange(len(sequences)), [len(sequence) for sequence in sequences] or 0)
    marked = np.flatnonzero(np.concatenate([nothing, *(sequence.mask for sequence in sequences)]))
    # A target's place decides its predictor: for a branch's first token, that is its parent's last position.
    distinct, first, uses = np.unique(places[marked], return_index=True, return_inverse=True)

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64))

    def picks(rows: np.ndarray) -> Picks:
        return Picks(tensor(rows), torch.arange(len(rows)), len(rows))

    return Batch(
        sequences,
        tree.forest,
        tokens=tensor(tokens),
        positions=tensor(tree.forest.positions()),
        places=tensor(places),
        owners=tensor(owners),
        entries=torch.arange(len(places)),
        scored=picks(places[marked]),
        predicted=picks(places[marked[first] - 1]),
        targets=tensor(tokens[distinct]),
        uses=tensor(uses),
        paths=[(sequence.media, path) for sequence, path in with_media],
    )
