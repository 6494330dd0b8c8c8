"""Which shard of a full tensor a rank holds. Loading, checkpoints, export and Muon all use this one description."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, product
from math import prod
from typing import Any

import torch

Box = tuple[slice, ...]


def even_spans(count: int, parts: int) -> list[range]:
    """Split `range(count)` into `parts` consecutive ranges whose lengths differ by at most one."""
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


@dataclass(frozen=True)
class Region:
    """For each dim, `spans` has the ranges of indices that a rank holds. Concatenated, they make its local tensor."""

    shape: tuple[int, ...]  # Of the full tensor. `size` is the shape of the local one.
    spans: tuple[tuple[range, ...], ...]

    @classmethod
    def whole(cls, shape: Iterable[int]) -> "Region":
        shape = tuple(shape)
        return cls(shape, tuple((range(size),) for size in shape))

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(sum(map(len, spans)) for spans in self.spans)

    def numel(self) -> int:
        return prod(self.size)

    def narrowed(self, dim: int, keep: Iterable[range]) -> "Region":
        """Keep only the indices `keep` along `dim`. They index the local tensor, and not the full one."""
        kept = [
            span[max(0, wanted.start - local.start) : max(0, wanted.stop - local.start)]
            for wanted in keep
            for span, local in _with_local_slices(self.spans[dim])
        ]
        return Region(self.shape, (*self.spans[:dim], tuple(filter(None, kept)), *self.spans[dim + 1 :]))

    def boxes(self) -> Iterator[tuple[Box, Box]]:
        """Yield each contiguous block, as its slices in the full tensor and its slices in the local one."""
        for choice in product(*map(_with_local_slices, self.spans)):
            yield tuple(slice(span.start, span.stop) for span, _ in choice), tuple(local for _, local in choice)

    def take(self, whole: Any) -> torch.Tensor:
        """Return the local tensor. `whole` only has to support slicing, so it may be a lazy safetensors slice."""
        blocks = [(local, whole[box]) for box, local in self.boxes()]
        if len(blocks) == 1:
            return blocks[0][1]
        result = (blocks[0][1] if blocks else whole[:1]).new_empty(self.size)
        for local, block in blocks:
            result[local] = block
        return result

    def put(self, whole: torch.Tensor, tensor: torch.Tensor) -> None:
        for box, local in self.boxes():
            whole[box] = tensor[local]


def _with_local_slices(spans: tuple[range, ...]) -> list[tuple[range, slice]]:
    ends = accumulate(map(len, spans))
    return [(span, slice(end - len(span), end)) for span, end in zip(spans, ends, strict=True) if span]


@dataclass(frozen=True)
class TensorShard:
    """A rank's shard of the checkpoint entry `key`."""

    key: str
    tensor: torch.Tensor
    region: Region
    primary: bool = True  # Of the ranks that hold replicas of this shard, exactly one is primary and saves it.
