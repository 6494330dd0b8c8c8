"""Who may attend to whom in a flat run of tokens."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch


@dataclass(frozen=True)
class Segment:
    """Tokens `start:end` of the run. They see each other causally, and see all of their ancestors."""

    start: int
    end: int
    parent: int = -1  # index of the parent segment, or -1 for a root
    position: int = 0  # position of the first token, which is the number of tokens in the ancestors

    def __len__(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class VarlenLayout:
    """A forest as varlen kernels want it: each segment's keys, its ancestors' first, side by side."""

    query_ends: torch.Tensor  # [segments + 1] int32 running totals, from 0
    key_ends: torch.Tensor
    longest_query: int
    longest_key: int
    key_index: torch.Tensor | None  # [gathered keys], or None when no segment has ancestors


class Forest:
    """Segments in depth-first order, so that the descendants of each one follow it without a gap."""

    def __init__(self, segments: list[Segment], parts: "list[Forest] | None" = None) -> None:
        """`parts` are the forests that it is made of, if a block is to take those one after another."""
        self.segments, self.parts = segments, parts
        self.tokens = segments[-1].end
        self.longest_path = max(segment.position + len(segment) for segment in segments)
        self._layouts: dict[torch.device, VarlenLayout] = {}

    @cached_property
    def subtree_ends(self) -> list[int]:
        """For each segment, where the tokens of its descendants end."""
        ends = [segment.end for segment in self.segments]
        for index, segment in reversed(list(enumerate(self.segments))):
            if segment.parent >= 0:
                ends[segment.parent] = max(ends[segment.parent], ends[index])
        return ends

    def lineage(self, index: int) -> list[Segment]:
        """The segments from the root down to segment `index`."""
        chain = []
        while index >= 0:
            chain.append(self.segments[index])
            index = chain[-1].parent
        return chain[::-1]

    def path(self, index: int) -> np.ndarray:
        """Where the tokens of `lineage(index)` lie in the run."""
        return np.concatenate([np.arange(segment.start, segment.end) for segment in self.lineage(index)])

    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(len(segment)) + segment.position for segment in self.segments])

    def varlen(self, device: torch.device) -> VarlenLayout:
        if device not in self._layouts:
            queries = [len(segment) for segment in self.segments]
            keys = [segment.position + len(segment) for segment in self.segments]
            ends = torch.tensor([[0, *accumulate(queries)], [0, *accumulate(keys)]], dtype=torch.int32)
            ends = ends.to(device, non_blocking=True)
            index = None
            if keys != queries:
                paths = np.concatenate([self.path(number) for number in range(len(keys))])
                index = torch.from_numpy(paths).to(device, non_blocking=True)
            self._layouts[device] = VarlenLayout(ends[0], ends[1], max(queries), max(keys), index)
        return self._layouts[device]
