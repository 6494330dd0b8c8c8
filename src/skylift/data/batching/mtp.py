"""A micro-batch as multi-token prediction sees it: the same forest, with each token replaced by a later one."""

from dataclasses import replace

from skylift.data.batching.tree import Tree
from skylift.types import Sequence


def shifted(sequences: list[Sequence], tree: Tree, distance: int) -> tuple[list[Sequence], Tree]:
    """Each sequence without its first `distance` tokens, on the places of `tree`. Its last places become filler.

    Sequences that share a place must agree on the `distance` tokens after it, which `Sharing.mtp_layers` sees to.
    """
    tokens, later = tree.tokens.copy(), []
    for sequence, leaf in zip(sequences, tree.leaves, strict=True):
        mask = sequence.mask[distance:].copy()
        mask[:1] = False  # no place comes before it
        later.append(Sequence(sequence.tokens[distance:], mask))
        tokens[tree.forest.path(leaf)[: len(mask)]] = later[-1].tokens
    return later, replace(tree, tokens=tokens)
