"""Expert parallelism: each rank holds some experts, and tokens are dispatched to them and back by all-to-all."""

from typing import Any

import numpy as np
import torch
from torch import nn

from skylift.distributed.collectives import Axis
from skylift.distributed.layout import ShardSpec
from skylift.models import hf_compat, structure
from skylift.ops import experts as ops
from skylift.ops.precision import compute_dtype
from skylift.region import even_spans


def expert_units(model: nn.Module) -> list[Any]:
    """Each MoE layer's experts module, including any LoRA wrapper around it."""
    return [x.experts for x in model.modules() if structure.has_experts(x)]


def apply_expert_parallel(model: Any, axis: Axis, grouped: bool) -> dict[nn.Parameter, ShardSpec]:
    """Make the model dispatch its tokens, and return how each expert weight is sharded. No weight is resized yet."""
    specs = {}
    for unit in expert_units(model):
        (experts,) = structure.expert_modules(unit)
        count = len(experts.down_proj)
        shares = even_spans(count, axis.size)
        for name, x in unit.named_parameters():
            if "lora_B" in name:  # peft lays its columns out as [LoRA rank, experts]
                starts = range(0, x.shape[1], count)
                dim, parts = 1, [tuple(range(at + own.start, at + own.stop) for at in starts) for own in shares]
            else:
                rows = len(x) // count
                dim, parts = 0, [(range(own.start * rows, own.stop * rows),) for own in shares]
            specs[x] = ShardSpec(tuple(x.shape), dim, tuple(parts), expert=True)
        experts.dispatch = TokenDispatcher(axis, shares, grouped)
        for wrapper in unit.modules():
            if hasattr(wrapper, "lora_A"):
                wrapper.num_experts = len(shares[axis.index])
                wrapper.fan_in_fan_out = experts.is_transposed  # peft takes a single expert for a plain matrix
    if axis.size > 1:
        hf_compat.use_experts_function(model, "skylift_parallel", _experts_forward)
    return specs


class TokenDispatcher:
    def __init__(self, axis: Axis, shares: list[range], grouped: bool) -> None:
        """`shares` has the experts of each rank. `grouped` says whether to use the grouped matmul."""
        self._axis, self._shares, self._grouped = axis, shares, grouped

    def loads(self, expert_ids: torch.Tensor) -> np.ndarray:
        """Each rank's token count for each expert, [ranks, experts]. The host waits, to size the all-to-all."""
        return self._axis.all_gather(ops.tokens_per_expert(expert_ids, self._shares[-1].stop)[None]).cpu().numpy()

    def __call__(self, experts: Any, rows: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
        """Run each of `rows` [tokens, hidden] through its expert. `expert_ids` [tokens] is in ascending order."""
        loads = self.loads(expert_ids)
        send = [int(loads[self._axis.index, share].sum()) for share in self._shares]
        incoming = loads[:, self._shares[self._axis.index]]
        recv = incoming.sum(axis=1).tolist()
        arrived = self._axis.all_to_all(rows, send, recv)
        local = torch.arange(incoming.shape[1], device=rows.device).repeat(len(incoming))
        repeats = torch.from_numpy(incoming.flatten()).to(rows.device, non_blocking=True)
        local, order = local.repeat_interleave(repeats, output_size=sum(recv)).sort(stable=True)
        results = ops.run_sorted(experts, arrived.index_select(0, order), local, self._grouped)
        return self._axis.all_to_all(results.index_select(0, order.argsort()).to(compute_dtype(rows)), recv, send)


@torch.compiler.disable  # the number of rows depends on the routing
def _experts_forward(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    return ops.moe_forward(experts, hidden_states, top_k_index, top_k_weights, experts.dispatch)
