"""Which rank encodes which of a step's images, videos and sounds, and in which passes of the towers."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from skylift.data.batching.balance import balanced_assignment
from skylift.data.media.processor import MediaBatch, Processor
from skylift.models.media_encoders import MediaEncoders
from skylift.models.video_frames import DIVISIBLE, Frames
from skylift.types import MediaItem

_DECODING_THREADS = 4


@dataclass(frozen=True)
class Chunk:
    """The input of one pass of the towers: several images or sounds, or some frames of a video."""

    batch: MediaBatch
    first_feature: int = 0  # of a video that was cut: how many features come before these
    whole_video: MediaBatch | None = None  # with the first frames of a video that was cut: to count its positions on
    is_filler: bool = False  # It runs only so that this rank joins FSDP's collectives, and its features are dropped.

    @property
    def kind(self) -> str:
        return self.batch.media[0].kind


@dataclass(frozen=True)
class MediaPlan:
    items: list[MediaItem]  # the step's distinct items, on all ranks
    chunks: list["Future[list[Chunk]]"]  # This rank's, which background threads are decoding.


@dataclass(frozen=True)
class _Share:
    """Part `index` of an item that is divided among `count` ranks."""

    item: MediaItem
    index: int = 0
    count: int = 1


class MediaPlanner:
    def __init__(self, encoders: MediaEncoders, processor: Processor, rank: int, ranks: int) -> None:
        """The first `ranks` ranks have the towers."""
        self._encoders, self._processor, self._rank, self._ranks = encoders, processor, rank, ranks
        self._threads = ThreadPoolExecutor(_DECODING_THREADS, "media")

    def plan(self, media: list[MediaItem]) -> MediaPlan:
        """Each kind is balanced by itself, since the ranks run one kind at a time. Each gets a chunk of every kind."""
        items = sorted({item.name: item for item in media}.values(), key=lambda item: (item.kind, item.digest))
        chunks = []
        for _, alike in groupby(items if self._rank < self._ranks else (), lambda item: item.kind):
            shares = self._shares(list(alike))
            sizes = np.array([len(x.item.tokens) / x.count for x in shares])
            own = [shares[index] for index in np.flatnonzero(balanced_assignment(sizes, self._ranks) == self._rank)]
            chunks += [self._threads.submit(self._cut_video, x) for x in own if self._is_divisible(x.item)]
            whole = self._processor.batches([x.item for x in own if not self._is_divisible(x.item)])
            chunks += [self._threads.submit(self._batched, batch) for batch in whole]
            if not own:
                chunks.append(self._threads.submit(self._filler, min(shares, key=lambda x: len(x.item.tokens)).item))
        return MediaPlan(items, chunks)

    def _is_divisible(self, item: MediaItem) -> bool:
        is_long = len(item.tokens) > self._processor.options.chunk
        return item.kind == "video" and is_long and self._encoders.family in DIVISIBLE

    def _shares(self, items: list[MediaItem]) -> list[_Share]:
        """Every rank with a part of a video decodes all of it, so only one that is beyond a fair share is divided."""
        fair = max(sum(len(item.tokens) for item in items) / self._ranks, self._processor.options.chunk)
        counts = [min(math.ceil(len(x.tokens) / fair), self._ranks) if self._is_divisible(x) else 1 for x in items]
        return [_Share(item, index, count) for item, count in zip(items, counts, strict=True) for index in range(count)]

    def _batched(self, items: list[MediaItem]) -> list[Chunk]:
        return [Chunk(self._processor.chunk(items))]

    def _filler(self, item: MediaItem) -> list[Chunk]:
        batch = self._processor.chunk([item])
        return [Chunk(Frames(self._encoders, batch).cut(0, 1) if self._is_divisible(item) else batch, is_filler=True)]

    def _cut_video(self, share: _Share) -> list[Chunk]:
        frames = Frames(self._encoders, self._processor.chunk([share.item]))
        start, end = (frames.count * index // share.count for index in (share.index, share.index + 1))
        step = max(1, self._processor.options.chunk // frames.features_each)
        chunks = [
            Chunk(frames.cut(low, high), low * frames.features_each, None if low else frames.without_pixels())
            for low, high in pairwise([*range(start, end, step), end])
        ]
        return chunks or [Chunk(frames.cut(0, 1), is_filler=True)]  # The video has fewer frames than ranks.


def in_lockstep(chunks: list[Chunk], all_gather: Callable[[dict[str, int]], list[dict[str, int]]]) -> list[Chunk]:
    """`chunks` with fillers, so that all ranks make as many passes of each kind, and gather the same blocks in each."""
    by_kind = {kind: list(alike) for kind, alike in groupby(chunks, lambda chunk: chunk.kind)}
    real = {kind: [chunk for chunk in alike if not chunk.is_filler] for kind, alike in by_kind.items()}
    counts, result = all_gather({kind: len(alike) for kind, alike in real.items()}), []
    for kind, alike in by_kind.items():
        filler = replace(min(alike, key=lambda chunk: chunk.batch.tokens), is_filler=True)
        result += real[kind] + [filler] * (max(theirs.get(kind, 0) for theirs in counts) - len(real[kind]))
    return result
