"""Data parallelism through FSDP2: sharded, replicated or both. Gradients are summed, since the loss is already a mean.

Each block is gathered just before it runs, and its gradients are reduced while the block before it runs backward.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from skylift.distributed.expert_parallel import expert_units
from skylift.distributed.layout import COPY, FSDP, ShardSpec
from skylift.distributed.mesh import Mesh
from skylift.errors import SkyliftError


def shard(
    model: Any,
    stages: list[Any],
    towers: list[Any],
    mesh: Mesh,
    specs: dict[nn.Parameter, ShardSpec],
    dtype: torch.dtype,
) -> None:
    """Each of `stages` lists its `blocks`. Each of `towers` is one unit."""
    layout = mesh.layout
    apart = any(spec.expert for spec in specs.values())
    if layout.replicas * layout.size(FSDP) == 1 and not (apart and layout.size(COPY) > layout.ep):
        return
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise SkyliftError(f"FSDP cannot shard {name}, which is a single number. Train this model on one device.")
        if not parameter.is_floating_point() and torch.__version__ < (2, 13):  # type: ignore[operator]
            raise SkyliftError("--quant.base needs torch 2.13 to be sharded. Upgrade it, or train on one device.")
    meshes = mesh.for_fsdp
    policy = MixedPrecisionPolicy(None if dtype == torch.float32 else dtype, torch.float32, cast_forward_inputs=False)

    def wrap(module: Any, experts: bool = False, root: bool = False) -> Any:
        # A pipeline would gather for every micro-batch. The root's head is needed again at once.
        again = layout.pp == 1 and meshes[experts].size(-1) > 1 and not root
        fully_shard(
            module,
            mesh=meshes[experts],
            reshard_after_forward=again,
            mp_policy=policy,
            shard_placement_fn=lambda parameter: Shard(layout.shard_dim(specs[parameter])),
        )
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        return module

    for unit in towers:
        wrap(unit)
    for stage in stages:
        units = [[*(wrap(x, True) for x in expert_units(block) if apart), wrap(block)][::-1] for block in stage.blocks]
        wrap(stage, root=True)
        # The host waits for the routing, and so cannot run ahead to start the next gather by itself.
        for before, after in pairwise(units if layout.ep > 1 else []):
            before[0].set_modules_to_forward_prefetch(after)
            after[0].set_modules_to_backward_prefetch(before)
        if any(map(_has_loose_experts, stage.modules())):
            if not hasattr(stage, "set_reduce_scatter_unused_params"):
                raise SkyliftError("this model's experts are separate modules, which needs torch 2.13 to be sharded.")
            stage.set_reduce_scatter_unused_params(True)


def _has_loose_experts(module: nn.Module) -> bool:
    """Such an expert has no gradient on a rank that sent it no token."""
    return isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict)
