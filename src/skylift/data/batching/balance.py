"""Dividing groups into parts of equal work, without parting those that share a long prefix more than need be."""

import heapq

import numpy as np

from skylift.data.batching.pack import Group, TokenBudget, costs

_CLOSE = 0.25  # neighbours stay together if that saves this share of one's work


def divide(groups: list[Group], parts: int, budget: TokenBudget) -> list[list[Group]]:
    """`groups` is in `pack.ordered` order, and so is each part. Some are empty if there are too few groups."""
    if parts == 1 or len(groups) <= parts:
        return [groups] if parts == 1 else [groups[part : part + 1] for part in range(parts)]
    work, saved = costs(groups, budget.sharing)
    work += budget.attention * np.array([sum(len(sequence) ** 2 for sequence in group) for group in groups])
    saved += budget.attention * saved**2

    def cost(members: np.ndarray) -> float:
        """In sorted order, two groups have in common the least that any neighbours between them have."""
        between = np.minimum.reduceat(saved[: members[-1] + 1], members[:-1] + 1).sum() if len(members) > 1 else 0.0
        return float(work[members].sum() - between)

    common = saved[1:].min()  # such as a system prompt, which every part computes once
    singles, own = np.arange(len(groups)), work - common
    choices = [even(own, parts)]
    close = saved - common > _CLOSE * own
    if close.any():
        clusters, marginal = np.cumsum(~close) - 1, own - np.maximum(saved - common, 0)
        choices.append(even(np.bincount(clusters, np.where(close, marginal, own)), parts)[clusters])
        middles = np.cumsum(marginal) - marginal / 2
        choices.append(np.minimum(middles * parts // max(marginal.sum(), 1), parts - 1))
    divisions = [[singles[homes == part] for part in range(parts)] for homes in choices]
    best = min(divisions, key=lambda division: max(map(cost, division)))
    return [[groups[index] for index in members] for members in best]


def even(weights: np.ndarray, parts: int) -> np.ndarray:
    """The part of each weight: largest first into the lightest part, then swaps between the heaviest and lightest."""
    homes = np.zeros(len(weights), dtype=int)
    heap = [(0.0, part) for part in range(parts)]
    for index in np.argsort(-weights, kind="stable"):
        load, homes[index] = heap[0]
        heapq.heapreplace(heap, (load + weights[index], heap[0][1]))
    for _ in range(4 * parts):
        loads = np.bincount(homes, weights, parts)
        heavy, light = loads.argmax(), loads.argmin()
        given, taken = np.flatnonzero(homes == heavy)[:256], np.flatnonzero(homes == light)[:256]
        gap = loads[heavy] - loads[light]
        left = np.abs(gap - 2 * (weights[given, None] - weights[taken]))
        if not left.size or left.min() >= gap - 1e-6:
            break
        row, column = np.unravel_index(left.argmin(), left.shape)
        homes[given[row]], homes[taken[column]] = light, heavy
    return homes
