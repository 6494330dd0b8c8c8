"""Applying every kind of parallelism to a model on the meta device, and then loading this rank's shards."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from skylift.config import MemoryConfig, ParallelConfig
from skylift.config.rules import SPLIT_BACKWARD
from skylift.distributed import expert_parallel, fsdp, stage_plan, tensor_parallel
from skylift.distributed.blocks import CompileSwitch, wrap_blocks
from skylift.distributed.layout import ShardSpec
from skylift.distributed.mesh import Mesh
from skylift.distributed.pipeline import Pipeline, Runner
from skylift.distributed.shards import Shards
from skylift.distributed.stage import SECOND_EMBEDDING, Stage
from skylift.models import load, structure
from skylift.models.decoder import Decoder
from skylift.models.initial_weights import InitialWeights
from skylift.ops import mc2
from skylift.torch_compat import enable_symmetric_memory

NO_OVERLAP = ("cpu",)  # devices whose collectives take the same cores as their matmuls


@dataclass(frozen=True)
class ParallelModel:
    shards: Shards
    runner: Runner
    roots: list[nn.Module]  # which together have every weight that this rank stores
    compile_switch: CompileSwitch


def single_device(decoder: Decoder, mesh: Mesh, memory: MemoryConfig, compiled: bool) -> ParallelModel:
    switch = CompileSwitch(compiled, decoder.routers)
    blocks = wrap_blocks(structure.block_list(decoder.model)[1], memory, switch)
    stage = Stage(decoder, mesh, blocks, range(len(blocks)))
    return ParallelModel(Shards.unsharded(decoder.model, mesh), Runner({0: stage}, mesh), [decoder.model], switch)


def parallelize(
    decoder: Decoder,
    mesh: Mesh,
    options: ParallelConfig,
    memory: MemoryConfig,
    dtype: torch.dtype,
    is_reward: bool,
    compiled: bool,
) -> ParallelModel:
    """The weights that this rank stores take their local shapes, and none gets memory yet."""
    model, layout = decoder.model, mesh.layout
    kernels = mc2.Mc2(mesh.tp.group, mesh.device) if options.async_tp and mc2.runs_on(mesh.device) else None
    switch = CompileSwitch(compiled, decoder.routers, options.async_tp and not kernels)
    if switch.async_tp:
        enable_symmetric_memory(mesh.tp.group)
    blocks = wrap_blocks(structure.block_list(model)[1], memory, switch)
    decoder.in_lockstep = True
    ties = _untie(model) if layout.pp > 1 else {}
    if layout.pp > 1 and decoder.mtp_layers:
        ties |= _repeat_embedding(model, bool(ties))
    specs = {x: ShardSpec(tuple(x.shape)) for x in model.parameters()}
    if layout.tp > 1 or layout.ep > 1:
        # Overlap runs the experts several times, and a zero-bubble schedule cannot use a weight twice.
        overlap = mesh.device.type not in NO_OVERLAP and options.pp_schedule not in SPLIT_BACKWARD
        specs |= expert_parallel.apply_expert_parallel(model, mesh.ep, compiled, overlap)
    if layout.tp > 1:
        head = None if is_reward else decoder.head.layer
        kernels = kernels if kernels and kernels.passes_check(dtype) else None
        specs |= tensor_parallel.apply_tensor_parallel(model, mesh.tp, head, kernels, memory.mlp_chunk or 0)
    if hasattr(model, SECOND_EMBEDDING):
        specs[getattr(model, SECOND_EMBEDDING).weight] = specs[model.get_input_embeddings().weight]
    stage_ranks = stage_plan.stage_ranks(options) if layout.pp > 1 else [0]
    spans = stage_plan.layers(model, options, is_reward) if layout.pp > 1 else [range(len(blocks))]
    stages: dict[int, Stage] = {}
    for index, (pp_rank, layers) in enumerate(zip(stage_ranks, spans, strict=True)):
        stage = Stage(decoder, mesh, blocks, layers)
        specs |= {x: replace(specs[x], pp_rank=pp_rank) for x in stage.parameters()}
        stages |= {index: stage} if pp_rank == mesh.pp.index else {}
    named = {name: specs[x] for name, x in model.named_parameters()}
    media_encoders = [decoder.media_encoders] if decoder.media_encoders and mesh.pp.index == 0 else []
    roots: list[nn.Module] = [*stages.values(), *media_encoders]
    for parameter in (x for root in roots for x in root.parameters()):
        parameter.data = parameter.new_empty(layout.part(specs[parameter], mesh.world.rank).size)
    fsdp.shard(model, list(stages.values()), media_encoders, mesh, specs, dtype)
    runner = Pipeline(stages, mesh, options.pp_schedule, len(stage_ranks)) if layout.pp > 1 else Runner(stages, mesh)
    return ParallelModel(Shards(model, mesh, named, ties), runner, roots, switch)


@torch.no_grad()
def load_shards(model: Any, parallel: ParallelModel, initial: InitialWeights) -> None:
    """Read this rank's regions, and no more. Buffers are small, and every rank has them all."""
    shards = parallel.shards
    for root in parallel.roots:
        if isinstance(root, FSDPModule):
            root.to_empty(device=shards.mesh.device)
        else:  # to_empty would break a tie between plain weights
            for parameter in root.parameters():
                load.materialise(parameter, shards.mesh.device)
    for shard in shards.local.values():
        if shard.region.numel():
            shard.tensor.copy_(initial.read(shard.key, shard.region))
    initial.fill_buffers(model, shards.mesh.device)


def _untie(model: Any) -> dict[str, str]:
    """Give a head a weight of its own in place of the embedding's, since another stage has that."""
    firsts = {x: name for name, x in model.named_parameters()}
    ties = {}
    for name, x in list(model.named_parameters(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        if firsts[x] != name and x in set(model.get_input_embeddings().parameters()):
            setattr(model.get_submodule(path), leaf, nn.Parameter(torch.empty_like(x), x.requires_grad))
            ties[name] = firsts[x]
    return ties


def _repeat_embedding(model: Any, head_is_tied: bool) -> dict[str, str]:
    """Multi-token prediction needs the embedding on the last stage too, where a tied head already has its weight."""
    embedding = model.get_input_embeddings()
    model.add_module(SECOND_EMBEDDING, second := copy.deepcopy(embedding))
    if head_is_tied:
        second.weight = model.get_output_embeddings().weight
        return {}
    return {f"{SECOND_EMBEDDING}.weight": next(name for name, x in model.named_parameters() if x is embedding.weight)}
