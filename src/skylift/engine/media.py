"""Encoding a step's images, videos and audio, with the work balanced over the ranks.

Each distinct item is encoded once, and an all-to-all sends its features to the ranks whose micro-batches have it. The
language model sees the features as a leaf tensor, whose gradient accumulates over the micro-batches. The backward pass
through the towers (the encoders and projectors) follows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule

from skylift.config import MemoryConfig
from skylift.data.batching.batch import Batch
from skylift.data.batching.pack import Group
from skylift.data.media.processor import Processor
from skylift.devices import Device
from skylift.distributed.blocks import wrap_blocks
from skylift.distributed.fsdp import shards_tower_blocks
from skylift.distributed.mesh import Mesh
from skylift.engine.media_plan import Chunk, MediaPlanner, in_lockstep
from skylift.engine.media_plan import MediaPlan as MediaPlan
from skylift.engine.tower_memory import Recompute, TowerMemory
from skylift.models.features import MediaFeatures, custom_positions, table_starts
from skylift.models.media_encoders import MediaEncoders

Positions = dict[str, np.ndarray]  # By the name of a media item, if its positions differ from those of text.


class _Piece(NamedTuple):
    """Consecutive features of one item, which one rank has encoded."""

    name: str
    first: int  # among the item's features
    rows: int


@dataclass(frozen=True)
class _Pass:
    """A forward pass of the towers, as its backward pass needs it."""

    chunk: Chunk
    recompute: Recompute
    features: torch.Tensor  # without a graph, if the whole pass is recomputed
    random_state: torch.Tensor | None  # from before the pass, in that case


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
        self._towers, self._mesh, self._device = media_encoders, mesh, device
        self._memory, self._always_recompute = memory, recompute
        self._has_towers = mesh.pp.index == 0  # They are in the first pipeline stage.
        self._reduces_once = mesh.world.size > 1 and not shards_tower_blocks(media_encoders, mesh.layout)
        self._used: set[int] = set()  # If so: which of the towers' weights this rank has used in this step.
        self._planner = MediaPlanner(media_encoders, processor, mesh.world.rank, mesh.world.size // mesh.pp.size)

    def plan(self, groups: list[Group]) -> MediaPlan:
        return self._planner.plan([item for group in groups for sequence in group for item in sequence.media])

    @contextmanager
    def with_features(self, plan: MediaPlan, batches: list[Batch], autocast: Any) -> Iterator[list[Batch]]:
        """Yield `batches` with their media features and positions. On exit, backpropagate through the towers."""
        towers, learns = self._towers, torch.is_grad_enabled() and self._towers.learns
        own = torch.zeros(0, towers.width * towers.depth, device=self._mesh.device)
        features, passes = MediaFeatures(towers, own, {}, {}), list[_Pass]()
        if plan.items:
            with self._mesh.world.propagate_errors():
                chunks = [chunk for decoding in plan.chunks for chunk in decoding.result()]
            passes, positions = self._forward(in_lockstep(chunks, self._mesh.world.all_gather_object), autocast)
            own = torch.cat([own, *(x.features.detach() for x in passes)]).requires_grad_(learns)
            needed = {item.name for batch in batches for media, _ in batch.media_paths for item in media}
            features = self._exchange(plan, own, self._pieces(passes), positions, needed if self._has_towers else set())
        leaf = features.table.detach().requires_grad_(learns)
        yield [self._attach(batch, replace(features, table=leaf)) for batch in batches]
        if features.table.requires_grad:
            (grad,) = torch.autograd.grad(
                features.table, own, torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            )
            self._backward(passes, grad, autocast)

    def _forward(self, chunks: list[Chunk], autocast: Any) -> tuple[list[_Pass], Positions]:
        towers, passes, positions = self._towers, [], Positions()
        for chunk, recompute in zip(chunks, self._choose_recompute(chunks), strict=True):
            random_state = self._device.random_state() if recompute.whole else None
            with torch.set_grad_enabled(torch.is_grad_enabled() and not recompute.whole):
                features, found = self._encode(chunk, recompute, autocast)
            passes.append(_Pass(chunk, recompute, features, random_state))
            if video := chunk.whole_video:
                found = towers.positions(video.media, towers.language_inputs(video.on(self._device.put)))
            if not (chunk.is_filler or chunk.first_feature):
                positions |= custom_positions(chunk.batch.media, found)
        self._reshard()
        return passes, positions

    def _choose_recompute(self, chunks: list[Chunk]) -> list[Recompute]:
        """The ranks must agree, because a pass that is computed again all-gathers the blocks again."""
        if not (torch.is_grad_enabled() and self._towers.encoder_learns):
            return [Recompute()] * len(chunks)
        own = self._memory.choose([chunk.batch for chunk in chunks], self._always_recompute)
        gathered = self._mesh.world.all_gather_object([(x.whole, x.blocks) for x in own])
        return [Recompute(*map(bool, flags)) for flags in np.any([x for x in gathered if x], axis=0)][: len(chunks)]

    def _encode(self, chunk: Chunk, recompute: Recompute, autocast: Any) -> tuple[torch.Tensor, list[np.ndarray]]:
        with autocast, _checkpointing_blocks(self._towers.blocks if recompute.blocks else []):
            encode = partial(self._towers.encode, chunk.batch.media, chunk.batch.on(self._device.put))
            features, positions = self._towers(encode)
        if self._reduces_once and features.requires_grad:
            reached = _autograd_leaves(features)
            self._used |= {index for index, x in enumerate(self._towers.parameters()) if x in reached}
        self._mesh.world.heartbeat()
        return features[: 0 if chunk.is_filler else None].float(), positions

    def _backward(self, passes: list[_Pass], grad: torch.Tensor, autocast: Any) -> None:
        """A pass is computed again here and not by torch's `checkpoint`, under which FSDP would free no block."""
        pairs = list(zip(passes, grad.split([len(x.features) for x in passes]) if passes else (), strict=True))
        self._reduce_after_backward(not self._reduces_once)
        if kept := [(x.features, part) for x, part in pairs if x.features.requires_grad]:
            torch.autograd.backward(*zip(*kept, strict=True))
        random_state = self._device.random_state()
        for earlier, part in pairs:
            if earlier.random_state is not None:
                self._device.set_random_state(earlier.random_state)
                features, _ = self._encode(earlier.chunk, earlier.recompute, autocast)
                if features.requires_grad:  # One tower may be frozen while another learns.
                    features.backward(part)
        self._device.set_random_state(random_state)
        if self._reduces_once:
            self._reduce_used_weights()
        self._reshard()

    def _reduce_after_backward(self, enabled: bool) -> None:
        if isinstance(self._towers, FSDPModule):
            self._towers.set_requires_gradient_sync(enabled)
            self._towers.set_reshard_after_backward(enabled)

    def _reduce_used_weights(self) -> None:
        """Add a gradient of zero to each weight that any rank has used, so that all ranks reduce the same ones."""
        used, self._used = set().union(*self._mesh.world.all_gather_object(sorted(self._used))), set()

        def zero() -> Any:
            return sum(x.flatten()[:0].sum() for index, x in enumerate(self._towers.parameters()) if index in used)

        if used and self._has_towers:
            self._reduce_after_backward(True)
            self._towers(zero).backward()

    def _reshard(self) -> None:
        for module in self._towers.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _pieces(self, passes: list[_Pass]) -> list[_Piece]:
        return [
            _Piece(item.name, x.chunk.first_feature, len(self._towers.placeholder_offsets(item)))
            for x in passes
            if not x.chunk.is_filler
            for item in x.chunk.batch.media
        ]

    def _exchange(
        self, plan: MediaPlan, own: torch.Tensor, pieces: list[_Piece], positions: Positions, needed: set[str]
    ) -> MediaFeatures:
        """Trade this rank's features `own`, which hold `pieces`, for those of the items named in `needed`."""
        towers, world = self._towers, self._mesh.world
        own_starts = [0, *accumulate(piece.rows for piece in pieces)]
        if world.size == 1:  # A video's pieces follow each other.
            starts = {piece.name: start for piece, start in zip(pieces, own_starts, strict=False) if not piece.first}
            return MediaFeatures(towers, own, starts, positions)
        gathered = world.all_gather_object(
            [sorted(needed), pieces, {name: x.tolist() for name, x in positions.items()}]
        )
        requests, all_pieces, all_positions = zip(*gathered, strict=True)
        own_rows = [range(start, end) for start, end in pairwise(own_starts)]
        outgoing = [
            [row for piece, rows in zip(pieces, own_rows, strict=True) if piece.name in names for row in rows]
            for names in map(set, requests)
        ]
        starts = table_starts(towers, [item for item in plan.items if item.name in needed])
        incoming = [  # for each rank, the rows of our table that it fills
            [starts[name] + first + row for name, first, rows in theirs if name in needed for row in range(rows)]
            for theirs in all_pieces
        ]
        sent = own[self._device.put(torch.tensor([row for rows in outgoing for row in rows], dtype=torch.int64))]
        received = self._mesh.all_ranks.all_to_all(sent, list(map(len, outgoing)), list(map(len, incoming)))
        order = np.argsort([row for rows in incoming for row in rows])
        positions = {name: np.array(x) for theirs in all_positions for name, x in theirs.items()}
        return MediaFeatures(towers, received[self._device.put(torch.from_numpy(order))], starts, positions)

    def _attach(self, batch: Batch, features: MediaFeatures) -> Batch:
        paths, forest, local = batch.media_paths, batch.forest, batch.local_indices
        return replace(
            batch,
            forest=features.attention_mask(paths, forest),
            positions=torch.from_numpy(features.pack_positions(paths, forest.positions())[..., local]),
            media_embeds=features.media_embeds(paths, forest.tokens, local, self._device.put)
            if self._has_towers
            else None,
        )


@contextmanager
def _checkpointing_blocks(towers: list[Any]) -> Iterator[None]:
    """In place: for each copy of a tower, transformers would add its hooks for hidden states to the blocks again."""
    originals = [list(blocks) for blocks in towers]
    for blocks in towers:
        for index, block in enumerate(wrap_blocks(blocks, MemoryConfig(recompute="full"))):
            blocks[index] = block
    try:
        yield
    finally:
        for blocks, original in zip(towers, originals, strict=True):
            for index, block in enumerate(original):
                blocks[index] = block


def _autograd_leaves(tensor: torch.Tensor) -> set[torch.Tensor]:
    """Return the weights that a backward pass from `tensor` would reach."""
    seen: set[Any] = set()
    stack = [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
