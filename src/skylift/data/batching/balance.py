"""Load balancing: partitioning groups into parts of equal work, while keeping those with a long prefix together."""

import heapq

import numpy as np

from skylift.data.batching.pack import Group, TokenBudget, token_costs

_MIN_SAVING = 0.25  # a group stays with its neighbour if their shared prefix saves this share of its work


def partition_groups(groups: list[Group], parts: int, budget: TokenBudget) -> list[list[Group]]:
    """`groups` must be sorted by prefix, and each part keeps that order. Too few groups leave some parts empty."""
    if parts == 1 or len(groups) <= parts:
        return [groups] if parts == 1 else [groups[part : part + 1] for part in range(parts)]
    work, saved = token_costs(groups, budget.sharing)
    work += budget.attention * np.array([sum(len(sequence) ** 2 for sequence in group) for group in groups])
    saved += budget.attention * saved**2

    def cost(members: np.ndarray) -> float:
        """In sorted order, the prefix that two groups share is the shortest one among the neighbours between them."""
        between = np.minimum.reduceat(saved[: members[-1] + 1], members[:-1] + 1).sum() if len(members) > 1 else 0.0
        return float(work[members].sum() - between)

    common = saved[1:].min()  # such as a system prompt, which every part computes once
    singles, own = np.arange(len(groups)), work - common
    # The candidates balance single groups, clusters of close neighbours, or contiguous runs. The best one is taken.
    choices = [balanced_assignment(own, parts)]
    close = saved - common > _MIN_SAVING * own
    if close.any():
        clusters, marginal = np.cumsum(~close) - 1, own - np.maximum(saved - common, 0)
        choices.append(balanced_assignment(np.bincount(clusters, np.where(close, marginal, own)), parts)[clusters])
        middles = np.cumsum(marginal) - marginal / 2
        choices.append(np.minimum(middles * parts // max(marginal.sum(), 1), parts - 1))
    partitions = [[singles[assignment == part] for part in range(parts)] for assignment in choices]
    best = min(partitions, key=lambda partition: max(map(cost, partition)))
    return [[groups[index] for index in members] for members in best]


def balanced_assignment(weights: np.ndarray, parts: int) -> np.ndarray:
    """The part that each of `weights` goes to: greedily, largest first, then refined by swaps between two parts."""
    assignment = np.zeros(len(weights), dtype=int)
    heap = [(0.0, part) for part in range(parts)]
    for index in np.argsort(-weights, kind="stable"):
        load, assignment[index] = heap[0]
        heapq.heapreplace(heap, (load + weights[index], heap[0][1]))
    for _ in range(4 * parts):
        loads = np.bincount(assignment, weights, parts)
        heavy, light = loads.argmax(), loads.argmin()
        given, taken = np.flatnonzero(assignment == heavy)[:256], np.flatnonzero(assignment == light)[:256]
        gap = loads[heavy] - loads[light]
        left = np.abs(gap - 2 * (weights[given, None] - weights[taken]))
        if not left.size or left.min() >= gap - 1e-6:
            break
        row, column = np.unravel_index(left.argmin(), left.shape)
        assignment[given[row]], assignment[taken[column]] = light, heavy
    return assignment
