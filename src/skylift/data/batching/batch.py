"""One micro-batch: its sequences packed into a flat run of tokens without padding, and the indices into that run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from skylift.data.batching.tree import Tree
from skylift.ops.forest import Forest
from skylift.types import MediaItem, Sequence

Put = Callable[[torch.Tensor], torch.Tensor]  # moves a tensor to the device


@dataclass(frozen=True)
class TokenSelection:
    """A list of `count` tokens of the micro-batch. Under context parallelism this rank holds only some of them."""

    rows: torch.Tensor  # [held] their indices among this rank's tokens
    slots: torch.Tensor  # [held] their indices in the list
    count: int

    def moved(self, put: Put) -> "TokenSelection":
        return TokenSelection(put(self.rows), put(self.slots), self.count)


@dataclass(frozen=True)
class Batch:
    """Under context or tensor parallelism the tensors cover this rank's tokens only, except for `target_indices`."""

    sequences: list[Sequence]
    forest: Forest
    tokens: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], or [axes, tokens] for multimodal RoPE
    # The next three are [sum of sequence lengths]: a shared prefix is listed once for each sequence that has it.
    token_indices: torch.Tensor  # the token's index in the run, as the MoE routers see it
    sequence_indices: torch.Tensor  # the index of its sequence
    flat_indices: torch.Tensor  # its index in the concatenation of all sequences
    scored: TokenSelection  # the supervised tokens
    predicted: TokenSelection  # the positions at which the head runs, one for each distinct (position, next token)
    targets: torch.Tensor  # [predicted] those next tokens
    target_indices: torch.Tensor  # [supervised tokens] the index into `predicted` of each
    sharers: np.ndarray  # [the whole run] how many sequences have each token. For padding it is 0.
    starts: list[int]  # where in the whole run each sequence begins
    media_paths: list[
        tuple[tuple[MediaItem, ...], np.ndarray]
    ]  # a sequence's media, and its tokens' indices in the run
    local_indices: Any = field(
        default_factory=lambda: slice(None)
    )  # this rank's tokens, as an index into the whole run
    media_embeds: Any = None  # the media's features, once they have been encoded
    mtp: tuple["Batch", ...] = ()  # the input of each multi-token prediction layer

    def moved(self, put: Put) -> "Batch":
        tensors: dict[str, Any] = {name: put(x) for name, x in vars(self).items() if isinstance(x, torch.Tensor)}
        tensors |= {"mtp": tuple(batch.moved(put) for batch in self.mtp)}
        return replace(self, **tensors, scored=self.scored.moved(put), predicted=self.predicted.moved(put))


def build_batch(sequences: list[Sequence], tree: Tree) -> Batch:
    nothing = np.zeros(0, dtype=np.int64)  # a batch of padding alone has no sequence
    indices = [tree.forest.path(leaf)[: len(x)] for leaf, x in zip(tree.leaves, sequences, strict=True)]
    token_indices = np.concatenate([nothing, *indices])
    tokens = tree.tokens.copy()
    with_media = [(x, path) for x, path in zip(sequences, indices, strict=True) if x.media]
    for sequence, path in with_media:  # the tree was built from prefix keys, which hold hashes of the media
        tokens[path] = sequence.tokens
    sequence_indices = np.repeat(np.arange(len(sequences)), [len(sequence) for sequence in sequences] or 0)
    supervised = np.flatnonzero(np.concatenate([nothing, *(sequence.mask for sequence in sequences)]))
    # A token is predicted from the one before it in its sequence. For a branch's first, that is its parent's last.
    distinct, first, target_indices = np.unique(token_indices[supervised], return_index=True, return_inverse=True)

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64))

    def select(rows: np.ndarray) -> TokenSelection:
        return TokenSelection(tensor(rows), torch.arange(len(rows)), len(rows))

    return Batch(
        sequences,
        tree.forest,
        tokens=tensor(tokens),
        positions=tensor(tree.forest.positions()),
        token_indices=tensor(token_indices),
        sequence_indices=tensor(sequence_indices),
        flat_indices=torch.arange(len(token_indices)),
        scored=select(token_indices[supervised]),
        predicted=select(token_indices[supervised[first] - 1]),
        targets=tensor(tokens[distinct]),
        target_indices=tensor(target_indices),
        sharers=np.bincount(token_indices, minlength=len(tokens)),
        starts=[int(path[0]) if len(path) else 0 for path in indices],
        media_paths=[(sequence.media, path) for sequence, path in with_media],
    )
