"""All the experts of an MoE layer in two grouped matmuls. The reference is the loop in the model's own module.

`experts` is transformers' module of stacked weights, on which `models.replacements` has set `gate_function`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from skylift.devices import npu
from skylift.ops import experts_npu
from skylift.ops.kernels import Case, Kernel, Randn, is_cpu
from skylift.ops.precision import compute_dtype
from skylift.torch_compat import grouped_mm

_uncompiled_grouped_mm = torch.compiler.disable(grouped_mm)


def supports(experts: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `moe_forward` can replace the model's own loop."""
    if not is_gated_mlp(experts):
        return False
    if npu.is_npu(device):
        return experts_npu.accepts_weights(experts.down_proj.shape)
    aligned = all(size * dtype.itemsize % 16 == 0 for size in experts.down_proj.shape[1:])
    return aligned and (device.type == "cpu" or dtype == torch.bfloat16) and _GROUPED.usable(device, dtype)


def is_gated_mlp(experts: Any) -> bool:
    """Whether each expert is a gated MLP and nothing more."""
    return experts.has_gate and not getattr(experts, "has_post_expert_norm", False)


def tokens_per_expert(expert_ids: Tensor, num_experts: int) -> Tensor:
    """[num_experts] int64 counts. Unlike `bincount`, this does not make the host wait for the device."""
    expert_ids = expert_ids.flatten()
    return expert_ids.new_zeros(num_experts).scatter_add_(0, expert_ids, torch.ones_like(expert_ids))


def moe_forward(
    experts: Any,
    hidden_states: Tensor,  # [tokens, hidden]
    top_k_index: Tensor,  # [tokens, k]
    top_k_weights: Tensor,  # [tokens, k]
    run: Callable[[Any, Tensor, Tensor], Tensor] | None = None,  # replaces `run_sorted` under expert parallelism
) -> Tensor:
    """The weighted sum of each token's experts, with the signature of transformers' `ExpertsInterface`."""
    rows = hidden_states.to(compute_dtype(hidden_states))
    on_npu = _NPU_PERMUTE.usable_for(rows) and experts_npu.accepts_routing(top_k_index)
    dispatch = experts_npu.dispatch if on_npu else _dispatch
    return dispatch(partial(run or run_sorted, experts), rows, top_k_index, top_k_weights).to(hidden_states.dtype)


def _dispatch(run: Any, rows: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Permute the tokens into the order of their experts, `run` them, and combine each token's results."""
    expert_ids, order = top_k_index.flatten().sort(stable=True)
    rows = run(rows.index_select(0, order // top_k_index.shape[1]), expert_ids)
    return (rows.index_select(0, order.argsort()).view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(dim=1)


def run_sorted(experts: Any, rows: Tensor, expert_ids: Tensor, grouped: bool = True) -> Tensor:
    """Run each of `rows` [rows, hidden] through its expert. `expert_ids` [rows] must be in ascending order."""
    ends = tokens_per_expert(expert_ids, len(experts.down_proj)).cumsum(0)
    matmul: Any = _looped_matmul
    if grouped and len(rows) and _NPU_GROUPED.usable_for(rows):
        matmul = experts_npu.grouped_matmul
    elif grouped and len(rows) and _GROUPED.usable_for(rows):
        matmul = _grouped_matmul

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name).to(rows.dtype)
        x = matmul(x.to(rows.dtype).contiguous(), weight if experts.is_transposed else weight.mT, ends)
        return x + getattr(experts, f"{name}_bias").index_select(0, expert_ids).to(x.dtype) if experts.has_bias else x

    return project(experts.gate_function(experts, project(rows, "gate_up_proj")), "down_proj")


def _grouped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """torch.compile supports this kernel only in bf16."""
    return (grouped_mm if rows.dtype == torch.bfloat16 else _uncompiled_grouped_mm)(rows, weights, offs=ends.int())


@torch.compiler.disable
def _looped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Works for any shape and dtype, and for zero rows, but the host has to wait for the groups' sizes."""
    groups = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, weights, strict=True)])


def _matmul_case(matmul: Any, randn: Randn, size: int) -> Case:
    """One expert in four gets no tokens."""
    rows, weights = randn(96 * size, 64 * size), randn(4 * size, 32 * size, 64 * size)
    ends = (torch.arange(4 * size) // 4 * 96 + torch.tensor([5, 5, 70, 96]).repeat(size)).to(rows.device)
    return lambda x, w: matmul(x, w.mT, ends), lambda x, w: _looped_matmul(x, w.mT, ends), [rows, weights]


def _dispatch_case(randn: Randn, size: int) -> Case:
    inputs = [randn(50 * size, 64 * size), randn(50 * size, 2)]
    top_k_index = randn(50 * size, 8).topk(2).indices

    def run(dispatch: Any, rows: Tensor, weights: Tensor) -> Tensor:
        return dispatch(lambda x, expert_ids: x * (expert_ids[:, None] + 1).to(x.dtype), rows, top_k_index, weights)

    return partial(run, experts_npu.dispatch), partial(run, _dispatch), inputs


def _has_grouped_mm(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (9, 0) if device.type == "cuda" else is_cpu(device)


_GROUPED = Kernel("grouped matmul", _has_grouped_mm, partial(_matmul_case, _grouped_matmul))
_NPU_GROUPED = Kernel("Ascend grouped matmul", npu.is_npu, partial(_matmul_case, experts_npu.grouped_matmul))
_NPU_PERMUTE = Kernel("Ascend token permute and unpermute", npu.is_npu, _dispatch_case, (torch.bfloat16,))
