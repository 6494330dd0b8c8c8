"""One micro-batch: a flat run of tokens with no padding, and where each sequence lies in it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from skylift.batching.tree import Tree
from skylift.ops.forest import Forest
from skylift.sample import Sequence


@dataclass(frozen=True)
class Batch:
    sequences: list[Sequence]
    forest: Forest
    tokens: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    # Every token of every sequence, in order. A shared token stands here once for each sequence that has it.
    places: torch.Tensor  # where it lies in the run
    owners: torch.Tensor  # which sequence it belongs to
    marked: torch.Tensor  # [supervised tokens] the entries of `places` that are supervised
    # What the head computes: each distinct (position, next token) once.
    rows: torch.Tensor
    targets: torch.Tensor
    uses: torch.Tensor  # [supervised tokens] which of those pairs predicts it

    def moved(self, put: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        tensors = {name: put(value) for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]


def assemble(sequences: list[Sequence], tree: Tree) -> Batch:
    places = np.concatenate([tree.forest.path(leaf) for leaf in tree.leaves])
    owners = np.repeat(np.arange(len(sequences)), [len(sequence) for sequence in sequences])
    marked = np.flatnonzero(np.concatenate([sequence.mask for sequence in sequences]))
    # A target's place decides its predictor: for a branch's first token, that is its parent's last position.
    distinct, first, uses = np.unique(places[marked], return_index=True, return_inverse=True)
    arrays = {
        "tokens": tree.tokens,
        "positions": tree.forest.positions(),
        "places": places,
        "owners": owners,
        "marked": marked,
        "rows": places[marked[first] - 1],
        "targets": tree.tokens[distinct],
        "uses": uses,
    }
    return Batch(sequences, tree.forest, **{name: torch.from_numpy(x.astype(np.int64)) for name, x in arrays.items()})
