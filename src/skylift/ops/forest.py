"""The attention mask of a packed micro-batch, as a forest of prefix trees.

With sequence packing alone, each sequence is one root. Sequences that share a prefix are branches of one tree.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, compress, pairwise

import numpy as np
import torch

Span = tuple[int, int]  # tokens start:end of the pack
_SPAN_ROW = -2  # in a forest's table, in place of a parent: the row is a bidirectional span


@dataclass(frozen=True)
class Segment:
    """Tokens `start:end` of the pack. They attend to each other causally, and to all tokens of their ancestors."""

    start: int
    end: int
    parent: int = -1  # index of the parent segment, or -1 for a root
    position: int = 0  # position of the first token, which is the number of tokens in the ancestors

    def __len__(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class VarlenLayout:
    """A forest as varlen kernels take it. Each segment is a sequence, whose keys begin with its ancestors' keys."""

    cu_seqlens_q: torch.Tensor  # [segments + 1] int32 running totals, from 0
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    key_index: torch.Tensor | None  # each key's index in the pack, or None if no segment has ancestors


class Forest:
    """Segments in depth-first order, so that the descendants of each one follow it without a gap."""

    def __init__(
        self, segments: list[Segment], parts: "list[Forest] | None" = None, bidirectional: Collection[Span] = ()
    ) -> None:
        """If this joins several micro-batches that each layer runs in turn, `parts` are their forests.

        The tokens of a `bidirectional` span also see the later tokens of that span, as those of an image do in
        Gemma 3. No path branches inside a span, and a sliding window hides only earlier tokens.
        """
        self.segments, self.parts, self.bidirectional = segments, parts, sorted(bidirectional)
        self.tokens = segments[-1].end
        self.longest_path = max(segment.position + len(segment) for segment in segments)
        # The segments' fields in one row, on the host. This is the form in which a compiled graph takes a forest.
        rows = [(x.start, x.end, x.parent, x.position) for x in segments]
        self.table = torch.from_numpy(np.array(rows + [(*span, _SPAN_ROW, 0) for span in self.bidirectional]).ravel())
        self._layouts: dict[tuple[torch.device, int | None], VarlenLayout] = {}

    @staticmethod
    def from_table(table: torch.Tensor) -> "Forest":
        """Equal tables give the same object, so what is derived from a forest is derived once for all layers."""
        return _from_fields(tuple(table.tolist()))

    @cached_property
    def subtree_ends(self) -> list[int]:
        """For each segment, the index after the last token of its last descendant."""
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
        """The indices in the pack of the tokens of `lineage(index)`."""
        return np.concatenate([np.arange(segment.start, segment.end) for segment in self.lineage(index)])

    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(len(segment)) + segment.position for segment in self.segments])

    def with_bidirectional(self, spans: Collection[Span]) -> "Forest":
        if not spans:
            return self
        bounds = pairwise([0, *accumulate(part.tokens for part in self.parts or ())])
        parts = [
            part.with_bidirectional([(start - low, end - low) for start, end in spans if low <= start < high])
            for part, (low, high) in zip(self.parts or (), bounds, strict=True)
        ]
        return Forest(self.segments, parts or None, spans)

    def cut_before(self, tokens: Collection[int]) -> "Forest":
        """The same mask, in segments of which one starts at each of `tokens`."""
        cuts, segments, last = sorted(tokens), list[Segment](), list[int]()
        for old in self.segments:
            parent = last[old.parent] if old.parent >= 0 else -1
            for start, end in pairwise([old.start, *(x for x in cuts if old.start < x < old.end), old.end]):
                segments.append(Segment(start, end, parent, old.position + start - old.start))
                parent = len(segments) - 1
            last.append(parent)
        return Forest(segments, bidirectional=self.bidirectional)

    def only(self, kept: tuple[bool, ...]) -> "Forest":
        """The segments that are `kept`, packed anew. One whose parent is not becomes a root, at the same position."""
        segments, numbers = list[Segment](), dict[int, int]()
        for index, old in compress(enumerate(self.segments), kept):
            start, numbers[index] = segments[-1].end if segments else 0, len(segments)
            segments.append(Segment(start, start + len(old), numbers.get(old.parent, -1), old.position))
        return Forest(segments)

    def varlen(self, device: torch.device, window: int | None = None) -> VarlenLayout:
        """With a sliding `window`, ancestors' keys that no query of a segment reaches are left out."""
        if (device, window) not in self._layouts:
            queries = [len(segment) for segment in self.segments]
            keys = [len(x) + (min(x.position, window - 1) if window else x.position) for x in self.segments]
            ends = torch.tensor([[0, *accumulate(queries)], [0, *accumulate(keys)]], dtype=torch.int32)
            ends = ends.to(device, non_blocking=True)
            index = None
            if keys != queries:
                paths = np.concatenate([self.path(number)[-count:] for number, count in enumerate(keys)])
                index = torch.from_numpy(paths).to(device, non_blocking=True)
            self._layouts[device, window] = VarlenLayout(ends[0], ends[1], max(queries), max(keys), index)
        return self._layouts[device, window]


@lru_cache(maxsize=256)
def _from_fields(fields: tuple[int, ...]) -> Forest:
    rows = [Segment(*fields[at : at + 4]) for at in range(0, len(fields), 4)]
    spans = [(x.start, x.end) for x in rows if x.parent == _SPAN_ROW]
    return Forest(rows[: len(rows) - len(spans)], bidirectional=spans)
