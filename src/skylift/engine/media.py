"""A step's media: each is encoded once, by the rank with the least to do, and its features go where they are needed.

The language model sees the features as a leaf, whose gradient adds up over the micro-batches. One backward pass
through the towers follows.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule

from skylift.data.batching.balance import even
from skylift.data.batching.batch import Batch
from skylift.data.batching.pack import Group
from skylift.data.media.processor import Chunk, Processor, in_chunks
from skylift.devices import Device
from skylift.distributed.mesh import Mesh
from skylift.models.features import Features, starts_of, unusual
from skylift.models.towers import Encoded, Towers
from skylift.types import MediaItem

_KEPT_SHARE = 0.2  # of free memory, for the encoder's activations. Chunks beyond that are computed again
_THREADS = 4


@dataclass(frozen=True)
class Share:
    """Every rank's part of a step's media, and this rank's as it is being decoded."""

    parts: list[list[MediaItem]]
    chunks: list["Future[Chunk]"]


class MediaPass:
    def __init__(self, towers: Towers, processor: Processor, mesh: Mesh, device: Device, recompute: bool) -> None:
        """`recompute` is whether to keep no activations of an encoder that learns."""
        self._towers, self._processor, self._mesh, self._device = towers, processor, mesh, device
        self._recompute = recompute
        self._ranks = mesh.world.size // mesh.pp.size  # those of the first stage have the towers
        self._threads = ThreadPoolExecutor(_THREADS, "media")

    def plan(self, groups: list[Group]) -> Share:
        media = {medium.name: medium for group in groups for sequence in group for medium in sequence.media}
        listed = sorted(media.values(), key=lambda medium: (medium.kind, medium.digest))
        homes = even(np.array([len(medium.tokens) for medium in listed], dtype=float), self._ranks)
        parts = [[listed[x] for x in np.flatnonzero(homes == rank)] for rank in range(self._mesh.world.size)]
        chunks = in_chunks(parts[self._mesh.world.rank], self._processor.options.chunk)
        return Share(parts, [self._threads.submit(self._processor.chunk, chunk) for chunk in chunks])

    @contextmanager
    def shown(self, share: Share, batches: list[Batch], autocast: Any) -> Iterator[list[Batch]]:
        """`batches` with their features and positions, for a block that runs them forward and backward."""
        towers, first = self._towers, self._mesh.pp.index == 0
        received = torch.zeros(0, towers.width * towers.depth, device=self._mesh.device)
        features = Features(towers, received, {}, {})
        if any(share.parts):
            with self._mesh.world.propagate_errors():
                chunks = [chunk.result() for chunk in share.chunks]
            with autocast:
                own, positions = self._encode(chunks, received) if first else (self._used(received), {})
            wanted = {medium.name for batch in batches for media, _ in batch.paths for medium in media if first}
            received, features = self._exchange(share, own, positions, wanted)
        learning = torch.is_grad_enabled() and towers.learns
        features = replace(features, table=received.detach().requires_grad_(learning))
        yield [self._with(batch, features, first) for batch in batches]
        if received.requires_grad:
            received.backward(torch.zeros_like(received) if features.table.grad is None else features.table.grad)
        if isinstance(towers, FSDPModule):
            towers.reshard()

    def _encode(self, chunks: list[Chunk], nothing: torch.Tensor) -> tuple[torch.Tensor, dict[str, np.ndarray]]:
        positions: dict[str, np.ndarray] = {}

        def work() -> torch.Tensor:
            parts = [nothing]
            for chunk, encoded in zip(chunks, self._encoded(chunks), strict=True):
                parts.append(encoded.features.float())
                positions.update(unusual(chunk.media, encoded.positions))
            return self._used(torch.cat(parts))

        return self._towers(work), positions

    def _encoded(self, chunks: list[Chunk]) -> Iterator[Encoded]:
        heavy = torch.is_grad_enabled() and self._towers.encoder_learns
        room, last = -1.0 if self._recompute else _KEPT_SHARE * self._device.free_bytes(), 0

        def counted(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal last
            last += 0 if tensor.is_leaf else tensor.nbytes
            return tensor.detach()

        for chunk in chunks:
            inputs = chunk.on(self._device.put)
            if heavy and last <= room:
                last = 0
                with torch.autograd.graph.saved_tensors_hooks(counted, lambda tensor: tensor):
                    encoded = self._towers.encode(chunk.media, inputs)
                room -= last
            else:
                encoded = self._towers.encode(chunk.media, inputs, recompute=heavy)
            self._mesh.world.heartbeat()
            yield encoded

    def _used(self, features: torch.Tensor) -> torch.Tensor:
        """`features`, made to depend on every weight that any rank has used. The others get no gradient on any."""
        if self._mesh.world.size > 1 and torch.is_grad_enabled():
            weights, leaves = list(self._towers.parameters()), _leaves(features)
            lists = self._mesh.world.all_gather_object([number for number, x in enumerate(weights) if x in leaves])
            for number in sorted({number for each in lists for number in each}):
                if self._mesh.pp.index:  # it has no weights, but takes part in sending gradients back
                    return features.clone().requires_grad_()
                if weights[number] not in leaves:
                    features = features + weights[number].flatten()[:0].sum()
        return features

    def _exchange(
        self, share: Share, own: torch.Tensor, positions: dict[str, np.ndarray], wanted: set[str]
    ) -> tuple[torch.Tensor, Features]:
        towers, world = self._towers, self._mesh.world
        starts = starts_of(towers, share.parts[world.rank])
        if world.size == 1:
            return own, Features(towers, own, starts, positions)
        news = world.all_gather_object([sorted(wanted), {name: x.tolist() for name, x in positions.items()}])
        spans = {x.name: range(starts[x.name], starts[x.name] + len(towers.slots(x))) for x in share.parts[world.rank]}
        sent = [
            [row for name in spans if name in theirs for row in spans[name]] for theirs in (set(x) for x, _ in news)
        ]
        coming = [[medium for medium in part if medium.name in wanted] for part in share.parts]
        got = [sum(len(towers.slots(medium)) for medium in part) for part in coming]
        rows = self._device.put(torch.tensor([row for each in sent for row in each], dtype=torch.int64))
        received = self._mesh.all_ranks.all_to_all(own[rows], list(map(len, sent)), got)
        positions = {name: np.array(x) for _, theirs in news for name, x in theirs.items()}
        return received, Features(towers, received, starts_of(towers, [x for part in coming for x in part]), positions)

    def _with(self, batch: Batch, features: Features, first: bool) -> Batch:
        positions = features.positions_of(batch.paths, batch.forest.positions())[..., batch.fed]
        shown = features.shown(batch.paths, batch.forest.tokens, batch.fed, self._device.put) if first else None
        return replace(batch, positions=torch.from_numpy(positions), shown=shown)


def _leaves(tensor: torch.Tensor) -> set[torch.Tensor]:
    """The weights that a backward pass from `tensor` would reach."""
    seen: set[Any] = set()
    waiting = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
