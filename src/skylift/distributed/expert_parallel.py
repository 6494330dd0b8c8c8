"""Expert parallelism: each rank keeps some experts, and tokens travel to theirs and back by all-to-all."""

from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.integrations.moe import ExpertsInterface

from skylift.distributed.collectives import Axis
from skylift.distributed.layout import ShardSpec
from skylift.models import hf_compat
from skylift.ops import experts as ops
from skylift.ops.precision import compute_dtype
from skylift.region import even_spans

NAME = "skylift_parallel"


def expert_units(model: nn.Module) -> list[Any]:
    """Each layer's experts, with what LoRA has put around them."""
    return [x.experts for x in model.modules() if hf_compat.has_experts(x)]


def divide(model: Any, axis: Axis, grouped: bool) -> dict[nn.Parameter, ShardSpec]:
    """Make the model dispatch its tokens, and say which rank has which weights. None changes its shape yet."""
    specs = {}
    for unit in expert_units(model):
        (experts,) = hf_compat.expert_modules(unit)
        count = len(experts.down_proj)
        shares = even_spans(count, axis.size)
        for name, x in unit.named_parameters():
            if "lora_B" in name:  # peft's columns run over the experts fastest
                starts = range(0, x.shape[1], count)
                dim, parts = 1, [tuple(range(at + own.start, at + own.stop) for at in starts) for own in shares]
            else:
                rows = len(x) // count
                dim, parts = 0, [(range(own.start * rows, own.stop * rows),) for own in shares]
            specs[x] = ShardSpec(tuple(x.shape), dim, tuple(parts), expert=True)
        experts.dispatch = Dispatch(axis, shares, grouped)
        for wrapper in unit.modules():
            if hasattr(wrapper, "lora_A"):
                wrapper.num_experts = len(shares[axis.index])
                wrapper.fan_in_fan_out = experts.is_transposed  # peft takes a single expert for a plain matrix
    if axis.size > 1:
        ExpertsInterface.register(NAME, _mix)
        model.set_experts_implementation(NAME)
    return specs


class Dispatch:
    def __init__(self, axis: Axis, shares: list[range], grouped: bool) -> None:
        self._axis, self._shares, self._grouped = axis, shares, grouped

    def loads(self, owners: torch.Tensor) -> np.ndarray:
        """[ranks, experts] how many rows each rank has for each. The host waits: all-to-all takes its sizes from it."""
        return self._axis.gather(ops.count(owners, self._shares[-1].stop)[None]).cpu().numpy()

    def __call__(self, experts: Any, rows: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        """Each row through its own expert, wherever that is. `owners` [rows] is in ascending order."""
        loads = self.loads(owners)
        sent = [int(loads[self._axis.index, share].sum()) for share in self._shares]
        coming = loads[:, self._shares[self._axis.index]]
        got = coming.sum(axis=1).tolist()
        arrived = self._axis.all_to_all(rows, sent, got)
        local = torch.arange(coming.shape[1], device=rows.device).repeat(len(coming))
        repeats = torch.from_numpy(coming.flatten()).to(rows.device, non_blocking=True)
        local, order = local.repeat_interleave(repeats, output_size=sum(got)).sort(stable=True)
        results = ops.run_sorted(experts, arrived.index_select(0, order), local, self._grouped)
        return self._axis.all_to_all(results.index_select(0, order.argsort()).to(compute_dtype(rows)), got, sent)


@torch.compiler.disable  # the number of rows depends on the routing
def _mix(experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    return ops.mix(experts, hidden_states, top_k_index, top_k_weights, experts.dispatch)
