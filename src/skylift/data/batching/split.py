"""Sharding a micro-batch's tokens for context and sequence parallelism, with padding so that they divide evenly."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from skylift.data.batching.batch import Batch, TokenSelection, build_batch
from skylift.data.batching.tree import Tree
from skylift.ops.forest import Forest, Segment
from skylift.types import Sequence


@dataclass(frozen=True)
class TokenSplit:
    """This rank's (index, count) on each mesh axis that shards tokens."""

    ring: tuple[int, int] = (0, 1)
    ulysses: tuple[int, int] = (0, 1)
    tp: tuple[int, int] = (0, 1)
    mtp_layers: int = 0

    @property
    def ranks(self) -> int:
        return self.ring[1] * self.ulysses[1] * self.tp[1]

    def batch(self, sequences: list[Sequence], tree: Tree | None, passes: int | None) -> Batch:
        """This rank's shard. A model that cannot pack runs each segment alone, and at least `passes` times."""
        tree = self._padded(tree, passes)
        mtp = tuple(
            self._shard(*_shift_for_mtp(sequences, tree, layer + 1), passes) for layer in range(self.mtp_layers)
        )
        return replace(self._shard(sequences, tree, passes), mtp=mtp)

    def _shard(self, sequences: list[Sequence], tree: Tree, passes: int | None) -> Batch:
        batch = build_batch(sequences, tree)
        if self.ranks == 1:
            return batch
        local_indices = _chunk(torch.arange(tree.forest.tokens)[self.ring[0] :: self.ring[1]], *self.ulysses)
        runs = (
            [local_indices]
            if passes is None
            else local_indices.split([len(segment) for segment in tree.forest.segments])
        )
        routed = _select_held(
            batch.token_indices, torch.cat([_chunk(run, *self.tp) for run in runs]), tree.forest.tokens
        )
        batch = replace(
            batch,
            token_indices=routed.rows,
            sequence_indices=batch.sequence_indices[routed.slots],
            flat_indices=routed.slots,
        )
        if len(local_indices) == tree.forest.tokens:
            return batch
        predicted, scored = (
            _select_held(x.rows, local_indices, tree.forest.tokens) for x in (batch.predicted, batch.scored)
        )
        batch = replace(
            batch,
            local_indices=local_indices.numpy(),
            tokens=batch.tokens[local_indices],
            positions=batch.positions[local_indices],
        )
        return replace(batch, predicted=predicted, scored=scored, targets=batch.targets[predicted.slots])

    def _padded(self, tree: Tree | None, passes: int | None) -> Tree:
        """Padding follows the tokens of a segment, or is a root of its own, so no real token attends to it."""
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


def _shift_for_mtp(sequences: list[Sequence], tree: Tree, distance: int) -> tuple[list[Sequence], Tree]:
    """The same forest with each token replaced by the one `distance` later. A sequence's last ones become padding.

    Sequences that share a token must agree on the `distance` tokens after it, which `PrefixSharing` ensures.
    """
    tokens, shifted = tree.tokens.copy(), []
    for sequence, leaf in zip(sequences, tree.leaves, strict=True):
        mask = sequence.mask[distance:].copy()
        mask[:1] = False  # no position predicts the first token
        shifted.append(Sequence(sequence.tokens[distance:], mask))
        tokens[tree.forest.path(leaf)[: len(mask)]] = shifted[-1].tokens
    return shifted, replace(tree, tokens=tokens)


def _chunk(indices: torch.Tensor, index: int, count: int) -> torch.Tensor:
    return indices.view(count, -1)[index]


def _select_held(indices: torch.Tensor, held: torch.Tensor, tokens: int) -> TokenSelection:
    """Those of `indices` that are among `held`, renumbered to index `held`. Both index a run of `tokens` tokens."""
    numbers = torch.full((tokens,), -1).index_copy_(0, held, torch.arange(len(held)))[indices]
    slots = (numbers >= 0).nonzero()[:, 0]
    return TokenSelection(numbers[slots], slots, len(indices))
