"""Data parallelism through FSDP2: fully sharded (ZeRO-3), replicated (DDP) or both (HSDP).

Each block is all-gathered just before it runs, and its gradients are reduce-scattered while the block before it runs
backward. Gradients are summed and not averaged, because the loss is already normalised over the whole step.
"""

from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from skylift import torch_compat
from skylift.distributed.expert_parallel import expert_units
from skylift.distributed.layout import FSDP, REPLICA, Layout, ShardSpec
from skylift.distributed.mesh import Mesh
from skylift.errors import SkyliftError


def shard(
    model: Any,
    stages: list[Any],
    media_encoders: list[Any],
    mesh: Mesh,
    specs: dict[nn.Parameter, ShardSpec],
    dtype: torch.dtype,
) -> None:
    """Make an FSDP unit of each of the stages' `blocks`, and of the rest of each stage; likewise for the towers."""
    layout = mesh.layout
    expert_mesh = any(spec.expert for spec in specs.values())
    if layout.replicas * layout.size(FSDP) == 1 and not (expert_mesh and layout.size(REPLICA) > layout.ep):
        return
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise SkyliftError(f"FSDP cannot shard {name}, which is a single number. Train this model on one device.")
        if not parameter.is_floating_point() and torch_compat.is_older_than(2, 13):
            raise SkyliftError("--quant.base needs torch 2.13 to be sharded. Upgrade it, or train on one device.")
        if torch_compat.FSDP_NEEDS_ONE_DTYPE:  # A frozen weight is still rounded, when it is gathered.
            parameter.data = parameter.data.float()
    meshes = mesh.fsdp_meshes
    policy = MixedPrecisionPolicy(None if dtype == torch.float32 else dtype, torch.float32, cast_forward_inputs=False)

    def wrap(module: Any, experts: bool = False, keep: bool = False, pipelined: bool = layout.pp > 1) -> Any:
        # Resharding would make a pipeline all-gather for every micro-batch, and the head is reused at once.
        reshard = not pipelined and meshes[experts].size(-1) > 1 and not keep
        _fully_shard_summing(
            module,
            meshes[experts],
            reshard_after_forward=reshard,
            mp_policy=policy,
            shard_placement_fn=lambda parameter: Shard(layout.shard_dim(specs[parameter])),
        )
        return module

    for towers in media_encoders:  # They run before a pipeline's schedule, and after it.
        for block in chain.from_iterable(towers.blocks) if shards_tower_blocks(towers, layout) else ():
            wrap(block, pipelined=False)
        wrap(towers, keep=True)
    for stage in stages:
        units = []  # for each block: itself, and then its experts
        for block in stage.blocks:
            experts = [wrap(x, experts=True) for x in expert_units(block) if expert_mesh]
            units.append([wrap(block), *reversed(experts)])
        head = getattr(stage, "head", None)  # A diffusion model has none.
        if head and layout.pp == 1 and _has_own_weights(head, model.get_input_embeddings()):
            wrap(head, keep=True)  # By itself, its all-gather and its reduce-scatter run beside the blocks.
        wrap(stage, keep=True)
        # With expert parallelism the host waits for the routing, so FSDP's implicit prefetch would come too late.
        for before, after in pairwise(units if layout.ep > 1 else []):
            before[0].set_modules_to_forward_prefetch(after)
            after[0].set_modules_to_backward_prefetch(before)
        if any(map(_has_expert_list, stage.modules())):
            if not hasattr(stage, "set_reduce_scatter_unused_params"):
                raise SkyliftError("this model's experts are separate modules, which needs torch 2.13 to be sharded.")
            stage.set_reduce_scatter_unused_params(True)


def shards_tower_blocks(towers: Any, layout: Layout) -> bool:
    """Whether each block of the towers is a unit. Otherwise the towers are one, which is reduced once a step."""
    return towers.can_shard_blocks and layout.size(FSDP) > 1


def _fully_shard_summing(module: Any, mesh: DeviceMesh, **options: Any) -> None:
    if hasattr(FSDPModule, "set_force_sum_reduction_for_comms"):
        fully_shard(module, mesh=mesh, **options)
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        return
    # torch 2.7 always averages over replicas. So it is given the shards alone, and a hook sums over the replicas.
    fully_shard(module, mesh=DeviceMesh.from_group(mesh.get_group(mesh.ndim - 1), mesh.device_type), **options)
    torch_compat.sum_in_reduce_scatter(module)
    if mesh.ndim == 2:
        module.set_all_reduce_hook(partial(torch.distributed.all_reduce, group=mesh.get_group(0)))


def _has_own_weights(head: nn.Module, embedding: nn.Module) -> bool:
    weights = set(head.parameters())
    return bool(weights) and weights.isdisjoint(embedding.parameters())


def _has_expert_list(module: nn.Module) -> bool:
    """Experts that are separate modules get no gradient on a rank that routes no token to them."""
    return isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict)
