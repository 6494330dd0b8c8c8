"""Tensor and expert parallelism for a model that only generates.

A decode step has too few tokens to divide, so every rank keeps them all. An attention, an MLP or a layer of experts
then costs one all-reduce, and there is no all-to-all.
"""

from dataclasses import dataclass
from typing import Any

import torch

from skylift.distributed import expert_parallel, tensor_parallel
from skylift.distributed.collectives import Axis
from skylift.distributed.layout import Layout, ShardSpec
from skylift.models import load, structure
from skylift.models.decoder import Decoder
from skylift.models.initial_weights import InitialWeights
from skylift.region import Region


@dataclass(frozen=True)
class ShardedModel:
    decoder: Decoder
    tensors: dict[str, torch.Tensor]  # this rank's weights and buffers, by the names that they have in training
    regions: dict[str, Region]  # which part of each weight that is


def shard_for_generation(decoder: Decoder, axis: Axis) -> ShardedModel:
    """`decoder` is on the meta device. Its weights take this rank's shapes, and none gets memory yet."""
    model, layout = decoder.model, Layout(tp=axis.size, ep=axis.size)
    specs = {x: ShardSpec(tuple(x.shape)) for x in model.parameters()}
    specs |= expert_parallel.apply_expert_parallel(model, axis, False, False, dispatches=False)
    specs |= tensor_parallel.apply_tensor_parallel(model, axis, decoder.head.layer, splits_tokens=False)
    tensors: dict[str, Any] = dict(model.named_parameters())
    regions = {name: layout.part(specs[x], axis.index) for name, x in tensors.items()}
    for name, x in tensors.items():
        x.data = x.new_empty(regions[name].size)
    return ShardedModel(decoder, tensors, regions)


@torch.no_grad()
def load_for_generation(sharded: ShardedModel, axis: Axis, initial: InitialWeights, device: torch.device) -> None:
    model = sharded.decoder.model
    for name, region in sharded.regions.items():
        load.materialise(sharded.tensors[name], device)
        if region.numel():
            sharded.tensors[name].copy_(initial.read(name, region))
    initial.fill_buffers(model, device)
    sharded.tensors.update(model.named_buffers())
    embedding = tensor_parallel.VocabParallelEmbedding(model.get_input_embeddings(), axis)
    structure.language_model(model).set_input_embeddings(embedding)
