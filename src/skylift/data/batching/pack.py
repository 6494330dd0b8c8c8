"""Cutting a step into micro-batches that fit a token budget, repeating as few shared tokens as possible."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from skylift.data.batching.tree import PrefixSharing, Tree, common_length, grow, sort_key
from skylift.types import Sequence

PASS_COST = 48  # what one more forward and backward pass costs beyond its tokens, in tokens' worth of work

Group = tuple[Sequence, ...]  # sequences whose loss is computed together, and so are never parted


@dataclass(frozen=True)
class TokenBudget:
    tokens: int  # a group that is larger on its own gets a micro-batch to itself
    sharing: PrefixSharing | None = None
    enough: float = math.inf  # a larger micro-batch is no faster, and is worth its memory only if it shares more
    attention: float = 0.0  # a sequence of n tokens is n + attention * n * n tokens' worth of work


def trees(groups: list[Group], budget: TokenBudget) -> list[tuple[list[Sequence], Tree]]:
    """For each micro-batch, its sequences and their layout."""
    return [pair for part in cut(ordered(groups, budget.sharing), budget) for pair in _trees(part, budget)]


def ordered(groups: list[Group], sharing: PrefixSharing | None) -> list[Group]:
    return sorted(groups, key=lambda group: sort_key(group[0].keys)) if sharing else groups


def cut(groups: list[Group], budget: TokenBudget) -> list[list[Group]]:
    cuts = _cuts(*costs(groups, budget.sharing), budget.tokens, budget.enough)
    return [groups[start:end] for start, end in pairwise(cuts)]


def costs(groups: list[Group], sharing: PrefixSharing | None) -> tuple[np.ndarray, np.ndarray]:
    """What each group costs alone, and how much less when it follows the one before it."""
    alone = np.array([sum(map(len, group)) for group in groups], dtype=float)
    saved = np.zeros(len(groups))
    if sharing:

        def gain(first: Sequence, second: Sequence) -> float:
            return sharing.gain(common_length(first.keys, second.keys))

        alone -= [sum(gain(*pair) for pair in pairwise(group)) for group in groups]
        saved[1:] = [gain(before[0], group[0]) for before, group in pairwise(groups)]
    return alone, saved


def _cuts(alone: np.ndarray, saved: np.ndarray, limit: int, enough: float) -> list[int]:
    """The cheapest cuts, by dynamic programming. Of equally cheap ones, those with the most even sizes."""
    running = np.concatenate([[0], np.cumsum(alone - saved)])
    best = np.zeros(len(running))
    previous = np.zeros(len(running), dtype=int)
    for end in range(1, len(running)):
        first = min(int(np.searchsorted(running, running[end] - limit)), end - 1)
        sizes = running[end] - running[first:end] + saved[first:end]
        totals = best[first:end] + saved[first:end] + PASS_COST * (1 + (sizes / enough) ** 2) + (sizes / limit) ** 2
        totals[:-1][sizes[:-1] > limit] = np.inf
        previous[end] = first + totals.argmin()
        best[end] = totals.min()
    cuts = [len(alone)]
    while cuts[-1]:
        cuts.append(int(previous[cuts[-1]]))
    return cuts[::-1]


def _trees(groups: list[Group], budget: TokenBudget) -> list[tuple[list[Sequence], Tree]]:
    """One, or more in the rare case that the tree costs more than `costs` foresaw."""
    sequences = [sequence for group in groups for sequence in group]
    tree = grow([sequence.keys for sequence in sequences], budget.sharing)
    if budget.sharing and len(groups) > 1 and budget.sharing.cost(tree.forest) > budget.tokens:
        return _trees(groups[: len(groups) // 2], budget) + _trees(groups[len(groups) // 2 :], budget)
    return [(sequences, tree)]
