"""Sequence packing: filling micro-batches up to a token budget, while repeating as few shared tokens as possible."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from skylift.data.batching.tree import PrefixSharing, Tree, build_tree, common_length, sort_key
from skylift.types import Sequence

PASS_COST = 48  # what one more forward and backward pass costs beyond its tokens, in tokens' worth of work

Group = tuple[Sequence, ...]  # sequences whose loss is computed together, and which so stay in one micro-batch


@dataclass(frozen=True)
class TokenBudget:
    tokens: int  # a group that is larger on its own gets a micro-batch to itself
    sharing: PrefixSharing | None = None
    saturating_tokens: float = math.inf  # a larger micro-batch is no faster, unless it shares more prefixes
    attention: float = 0.0  # a sequence of n tokens is n + attention * n * n tokens' worth of work


def pack_microbatches(groups: list[Group], budget: TokenBudget) -> list[tuple[list[Sequence], Tree]]:
    """For each micro-batch, its sequences and their layout."""
    return [
        pair
        for part in split_to_budget(sort_by_prefix(groups, budget.sharing), budget)
        for pair in _build_trees(part, budget)
    ]


def sort_by_prefix(groups: list[Group], sharing: PrefixSharing | None) -> list[Group]:
    return sorted(groups, key=lambda group: sort_key(group[0].keys)) if sharing else groups


def split_to_budget(groups: list[Group], budget: TokenBudget) -> list[list[Group]]:
    cuts = _cheapest_cuts(*token_costs(groups, budget.sharing), budget.tokens, budget.saturating_tokens)
    return [groups[start:end] for start, end in pairwise(cuts)]


def token_costs(groups: list[Group], sharing: PrefixSharing | None) -> tuple[np.ndarray, np.ndarray]:
    """Two arrays [groups]: each group's cost alone, and what it saves by sharing a prefix with the one before it."""
    alone = np.array([sum(map(len, group)) for group in groups], dtype=float)
    saved = np.zeros(len(groups))
    if sharing:

        def gain(first: Sequence, second: Sequence) -> float:
            return sharing.gain(common_length(first.keys, second.keys))

        alone -= [sum(gain(*pair) for pair in pairwise(group)) for group in groups]
        saved[1:] = [gain(before[0], group[0]) for before, group in pairwise(groups)]
    return alone, saved


def _cheapest_cuts(alone: np.ndarray, saved: np.ndarray, limit: int, target: float) -> list[int]:
    """The boundaries of the micro-batches, by dynamic programming. Ties go to the most even sizes."""
    running = np.concatenate([[0], np.cumsum(alone - saved)])
    best = np.zeros(len(running))
    previous = np.zeros(len(running), dtype=int)
    for end in range(1, len(running)):
        first = min(int(np.searchsorted(running, running[end] - limit)), end - 1)
        sizes = running[end] - running[first:end] + saved[first:end]
        totals = best[first:end] + saved[first:end] + PASS_COST * (1 + (sizes / target) ** 2) + (sizes / limit) ** 2
        totals[:-1][sizes[:-1] > limit] = np.inf
        previous[end] = first + totals.argmin()
        best[end] = totals.min()
    cuts = [len(alone)]
    while cuts[-1]:
        cuts.append(int(previous[cuts[-1]]))
    return cuts[::-1]


def _build_trees(groups: list[Group], budget: TokenBudget) -> list[tuple[list[Sequence], Tree]]:
    """One micro-batch, or several in the rare case that its tree costs more than `token_costs` estimated."""
    sequences = [sequence for group in groups for sequence in group]
    tree = build_tree([sequence.keys for sequence in sequences], budget.sharing)
    if budget.sharing and len(groups) > 1 and budget.sharing.cost(tree.forest) > budget.tokens:
        return _build_trees(groups[: len(groups) // 2], budget) + _build_trees(groups[len(groups) // 2 :], budget)
    return [(sequences, tree)]
