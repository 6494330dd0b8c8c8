"""Encoding a step's images, videos and audio, with the work balanced over the ranks.

Each distinct item is encoded once, and an all-to-all sends its features to the ranks whose micro-batches have it. The
language model sees the features as a leaf tensor, whose gradient accumulates over the micro-batches. One backward pass
through the towers (the encoders and projectors) follows.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from skylift.config import MemoryConfig
from skylift.data.batching.balance import balanced_assignment
from skylift.data.batching.batch import Batch
from skylift.data.batching.pack import Group
from skylift.data.media.processor import MediaBatch, Processor, batch_media
from skylift.devices import Device
from skylift.distributed.blocks import wrap_blocks
from skylift.distributed.mesh import Mesh
from skylift.engine.tower_memory import Recompute, TowerMemory
from skylift.models.features import MediaFeatures, custom_positions, table_starts
from skylift.models.media_encoders import EncodedMedia, MediaEncoders
from skylift.torch_compat import with_replaced
from skylift.types import MediaItem

_DECODING_THREADS = 4

Positions = dict[str, np.ndarray]  # By the name of a media item, if its positions differ from those of text.


@dataclass(frozen=True)
class MediaPlan:
    parts: list[list[MediaItem]]  # The items that each rank encodes.
    chunks: list["Future[MediaBatch]"]  # This rank's items, which background threads are decoding.


class MediaEncoder:
    def __init__(
        self,
        media_encoders: MediaEncoders,
        processor: Processor,
        memory: TowerMemory,
        mesh: Mesh,
        device: Device,
        recompute: bool,
    ) -> None:
        """With `recompute`, a trainable encoder uses activation checkpointing for every chunk."""
        self._media_encoders, self._processor, self._mesh, self._device = media_encoders, processor, mesh, device
        self._recompute, self._has_towers = recompute, mesh.pp.index == 0  # They are in the first pipeline stage.
        self._memory = memory
        self._threads = ThreadPoolExecutor(_DECODING_THREADS, "media")

    def plan(self, groups: list[Group]) -> MediaPlan:
        world = self._mesh.world
        distinct = {item.name: item for group in groups for sequence in group for item in sequence.media}
        items = sorted(distinct.values(), key=lambda item: (item.kind, item.digest))
        owners = balanced_assignment(
            np.array([len(item.tokens) for item in items], dtype=float), world.size // self._mesh.pp.size
        )
        parts = [[items[index] for index in np.flatnonzero(owners == rank)] for rank in range(world.size)]
        chunks = batch_media(parts[world.rank], self._processor.options.chunk)
        return MediaPlan(parts, [self._threads.submit(self._processor.chunk, chunk) for chunk in chunks])

    @contextmanager
    def with_features(self, plan: MediaPlan, batches: list[Batch], autocast: Any) -> Iterator[list[Batch]]:
        """Yield `batches` with their media features and positions. On exit, backpropagate through the towers."""
        media_encoders = self._media_encoders
        empty = torch.zeros(0, media_encoders.width * media_encoders.depth, device=self._mesh.device)
        features = MediaFeatures(media_encoders, empty, {}, {})
        if any(plan.parts):
            with self._mesh.world.propagate_errors():
                chunks = [chunk.result() for chunk in plan.chunks]
            with autocast:
                own, positions = self._encode(chunks, empty) if self._has_towers else (self._link_unused(empty), {})
            needed = {
                item.name for batch in batches for media, _ in batch.media_paths for item in media if self._has_towers
            }
            features = self._all_to_all(plan, own, positions, needed)
        leaf = features.table.detach().requires_grad_(torch.is_grad_enabled() and media_encoders.learns)
        yield [self._attach(batch, replace(features, table=leaf)) for batch in batches]
        if features.table.requires_grad:
            features.table.backward(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)
        if isinstance(media_encoders, FSDPModule):
            media_encoders.reshard()

    def _encode(self, chunks: list[MediaBatch], empty: torch.Tensor) -> tuple[torch.Tensor, Positions]:
        positions: Positions = {}

        def encode_all() -> torch.Tensor:
            parts = [empty]
            for chunk, encoded in zip(chunks, self._encode_chunks(chunks), strict=True):
                parts.append(encoded.features.float())
                positions.update(custom_positions(chunk.media, encoded.positions))
            return self._link_unused(torch.cat(parts))

        return self._media_encoders(
            encode_all
        ), positions  # Within a single call, FSDP all-gathers the towers only once.

    def _encode_chunks(self, chunks: list[MediaBatch]) -> Iterator[EncodedMedia]:
        encoders = self._media_encoders
        needs_backward = torch.is_grad_enabled() and encoders.encoder_learns
        choices = self._memory.choose(chunks, self._recompute) if needs_backward else [Recompute()] * len(chunks)
        view = encoders.view
        for blocks in encoders.blocks if any(choice.blocks for choice in choices) else ():
            wrapped = wrap_blocks(blocks, MemoryConfig(recompute="full"))
            view = with_replaced(view, blocks, nn.ModuleList(wrapped))
        for chunk, choice in zip(chunks, choices, strict=True):
            inputs = chunk.on(self._device.put)
            encoded = encoders.encode(chunk.media, inputs, choice.whole, view if choice.blocks else None)
            self._mesh.world.heartbeat()
            yield encoded

    def _link_unused(self, features: torch.Tensor) -> torch.Tensor:
        """Make `features` depend on each weight that any rank has used, so that all ranks reduce the same gradients."""
        if self._mesh.world.size > 1 and torch.is_grad_enabled():
            weights, reached = list(self._media_encoders.parameters()), _autograd_leaves(features)
            used = self._mesh.world.all_gather_object([index for index, x in enumerate(weights) if x in reached])
            for index in sorted(set().union(*used)):
                if not self._has_towers:  # This rank must still join the all-to-all of the backward pass.
                    return features.clone().requires_grad_()
                if weights[index] not in reached:
                    features = features + weights[index].flatten()[:0].sum()
        return features

    def _all_to_all(self, plan: MediaPlan, own: torch.Tensor, positions: Positions, needed: set[str]) -> MediaFeatures:
        """Trade this rank's features `own`, [feature tokens, width], for those of the items named in `needed`."""
        media_encoders, world = self._media_encoders, self._mesh.world
        starts = table_starts(media_encoders, plan.parts[world.rank])
        if world.size == 1:
            return MediaFeatures(media_encoders, own, starts, positions)
        gathered = world.all_gather_object([sorted(needed), {name: x.tolist() for name, x in positions.items()}])
        spans = {
            x.name: range(starts[x.name], starts[x.name] + len(media_encoders.placeholder_offsets(x)))
            for x in plan.parts[world.rank]
        }
        requests = [set(names) for names, _ in gathered]
        outgoing = [[row for name in spans if name in names for row in spans[name]] for names in requests]
        incoming = [[item for item in items if item.name in needed] for items in plan.parts]
        counts = [sum(len(media_encoders.placeholder_offsets(item)) for item in items) for items in incoming]
        rows = self._device.put(torch.tensor([row for each in outgoing for row in each], dtype=torch.int64))
        received = self._mesh.all_ranks.all_to_all(own[rows], list(map(len, outgoing)), counts)
        positions = {name: np.array(x) for _, theirs in gathered for name, x in theirs.items()}
        return MediaFeatures(
            media_encoders, received, table_starts(media_encoders, [x for items in incoming for x in items]), positions
        )

    def _attach(self, batch: Batch, features: MediaFeatures) -> Batch:
        positions = features.pack_positions(batch.media_paths, batch.forest.positions())[..., batch.local_indices]
        put = self._device.put
        own = (
            features.media_embeds(batch.media_paths, batch.forest.tokens, batch.local_indices, put)
            if self._has_towers
            else None
        )
        return replace(batch, positions=torch.from_numpy(positions), media_embeds=own)


def _autograd_leaves(tensor: torch.Tensor) -> set[torch.Tensor]:
    """Return the weights that a backward pass from `tensor` would reach."""
    seen: set[Any] = set()
    stack = [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
