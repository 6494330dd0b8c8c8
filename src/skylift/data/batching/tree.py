"""The prefix tree: sequences that start with the same tokens compute them once, wherever that saves work."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from skylift.ops.forest import Forest, Segment

BRANCH_COST = 3  # the extra attention calls of one branch, in tokens' worth of work


@dataclass(frozen=True)
class PrefixSharing:
    """The cost model of prefix sharing, in tokens' worth of work."""

    key_cost: float  # of gathering one key of its ancestors, which every branch does
    mtp_layers: int = 0  # multi-token prediction reads this many later tokens, which must then be shared as well

    def pays(self, length: int, depth: int, branches: int) -> bool:
        """Whether `branches` should share `length` tokens that end at position `depth`."""
        return (branches - 1) * (length - BRANCH_COST) > branches * depth * self.key_cost

    def gain(self, common: int) -> float:
        """The least that a sequence saves beside another with which it has `common` tokens in common."""
        return max(0.0, (common - self.mtp_layers) * (1 - 2 * self.key_cost) - BRANCH_COST)

    def cost(self, forest: Forest) -> float:
        return forest.tokens + self.key_cost * sum(segment.position for segment in forest.segments)


@dataclass(frozen=True)
class Tree:
    tokens: np.ndarray  # [tokens] the flat run
    forest: Forest
    leaves: list[int]  # for each sequence, the segment in which it ends


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def sort_key(tokens: np.ndarray) -> bytes:
    """An order in which sequences with a common prefix are neighbours, and a prefix precedes its extensions."""
    return tokens.astype(">u8").tobytes()


def build_tree(sequences: list[np.ndarray], sharing: PrefixSharing | None) -> Tree:
    """Lay `sequences` out as a forest. With no `sharing` that is plain sequence packing, in the order given."""
    order = list(range(len(sequences)))
    common = [0] * (len(order) - 1)  # between neighbours in `order`
    if sharing:
        order.sort(key=lambda index: sort_key(sequences[index]))
        common = [max(0, common_length(sequences[a], sequences[b]) - sharing.mtp_layers) for a, b in pairwise(order)]
    pieces: list[np.ndarray] = []
    segments: list[Segment] = []
    leaves = [0] * len(order)

    def add(tokens: np.ndarray, parent: int, position: int) -> int:
        start = segments[-1].end if segments else 0
        pieces.append(tokens)
        segments.append(Segment(start, start + len(tokens), parent, position))
        return len(segments) - 1

    # Each entry is a run of `order` whose first `done` tokens already lie in `parent` and its ancestors.
    stack = [(0, len(order), -1, 0)]
    while stack:
        low, high, parent, done = stack.pop()
        tokens = sequences[order[low]]
        if high - low == 1:
            leaves[order[low]] = add(tokens[done:], parent, done) if len(tokens) > done else parent
            continue
        depth = min(common[low : high - 1])
        cuts = [low, *(index + 1 for index in range(low, high - 1) if common[index] == depth), high]
        if sharing and sharing.pays(depth - done, depth, len(cuts) - 1):
            parent, done = add(tokens[done:depth], parent, done), depth
        stack.extend((start, end, parent, done) for start, end in reversed(list(pairwise(cuts))))
    return Tree(np.concatenate(pieces), Forest(segments), leaves)


def concatenate_trees(trees: list[Tree]) -> Tree:
    """Join several micro-batches into one run, whose forest keeps theirs as its parts."""
    if len(trees) == 1:
        return trees[0]
    segments: list[Segment] = []
    leaves: list[int] = []
    for tree in trees:
        first, at = len(segments), segments[-1].end if segments else 0
        leaves += [first + leaf for leaf in tree.leaves]
        for x in tree.forest.segments:
            segments.append(Segment(at + x.start, at + x.end, x.parent + first * (x.parent >= 0), x.position))
    return Tree(np.concatenate([tree.tokens for tree in trees]), Forest(segments, [x.forest for x in trees]), leaves)
