"""All the experts of an MoE layer in two grouped matmuls. The reference is the loop in the model's own module.

`experts` is transformers' module of stacked weights, on which `models.replacements` has set `gate_function` and
`is_grouped`, which says whether the grouped matmul takes its shapes. `models.low_precision` may have packed its
weights, or set `in_fp8` or a `fake_quantiser`.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from skylift.devices import npu
from skylift.ops import experts_fp8, experts_npu, matmul_cpu
from skylift.ops.kernels import Case, Kernel, Randn, is_cpu
from skylift.ops.packed import PackedWeight
from skylift.ops.precision import compute_dtype
from skylift.torch_compat import grouped_mm, is_older_than

# LoRA by the name of the weight: A as [experts, in, rank], B as [experts, rank, out], and the scale of their product.
Adapters = dict[str, tuple[Tensor, Tensor, float]]
_RANK_MULTIPLE = 8  # The grouped matmul needs rows of a multiple of 16 bytes.
_uncompiled_grouped_mm = grouped_mm and torch.compiler.disable(grouped_mm)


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


def is_quantised(experts: Any) -> bool:
    """If so, the model's own loop would not give its results."""
    is_packed = any(isinstance(x, PackedWeight) for x in experts.children())
    return is_packed or hasattr(experts, "in_fp8") or hasattr(experts, "fake_quantiser")


def tokens_per_expert(expert_ids: Tensor, num_experts: int) -> Tensor:
    """[num_experts] int64 counts. Unlike `bincount`, this does not make the host wait for the device."""
    expert_ids = expert_ids.flatten()
    return expert_ids.new_zeros(num_experts).scatter_add_(0, expert_ids, torch.ones_like(expert_ids))


def moe_forward(
    experts: Any,
    hidden_states: Tensor,  # [tokens, hidden]
    top_k_index: Tensor,  # [tokens, k]
    top_k_weights: Tensor,  # [tokens, k]
    adapters: Adapters | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, with the signature of transformers' `ExpertsInterface`."""
    rows, expert_ids, orders = sort_by_expert(hidden_states, top_k_index)
    return combine(run_sorted(experts, rows, expert_ids, adapters), orders, top_k_weights).to(hidden_states.dtype)


def sort_by_expert(hidden_states: Tensor, top_k_index: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """A row for each token and chosen expert, sorted by expert; each row's expert; and what `combine` needs."""
    rows = hidden_states.to(compute_dtype(hidden_states))
    on_npu = _NPU_PERMUTE.usable_for(rows) and experts_npu.accepts_routing(top_k_index)
    return (experts_npu.sort_by_expert if on_npu else _sort_by_expert)(rows, top_k_index)


def _sort_by_expert(rows: Tensor, top_k_index: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    expert_ids, order = top_k_index.flatten().sort(stable=True)
    inverse = order.argsort()
    return permute(rows, order, inverse, top_k_index.shape[1]), expert_ids, [inverse, order]


def combine(results: Tensor, orders: list[Tensor], top_k_weights: Tensor) -> Tensor:
    """Each token's weighted sum of its rows of `results`. With only one order, Ascend's kernel has sorted them."""
    if len(orders) == 1:
        return experts_npu.combine(results, orders[0], top_k_weights)
    rows = permute(results, orders[0], orders[1]).view(*top_k_weights.shape, results.shape[1])
    return (rows * top_k_weights[..., None]).sum(dim=1)


def permute(rows: Tensor, order: Tensor, inverse: Tensor, copies: int = 1) -> Tensor:
    """`rows.repeat_interleave(copies, 0)[order]`, where `order` is a permutation and `inverse` its inverse."""
    return _Permute.apply(rows, order, inverse, copies)


class _Permute(torch.autograd.Function):
    """The backward pass is a gather too. Autograd's own would be `index_add`, which is atomic adds onto zeros."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return rows.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(dim=1), None, None, None


def run_sorted(experts: Any, rows: Tensor, expert_ids: Tensor, adapters: Adapters | None = None) -> Tensor:
    """Run each of `rows` [rows, hidden] through its expert. `expert_ids` [rows] must be in ascending order."""
    counts = tokens_per_expert(expert_ids, experts.down_proj.shape[0])
    if not rows.is_cpu or is_quantised(experts) or not matmul_cpu.compiles_each_shape(rows, experts.down_proj):
        return _run_groups(experts, rows, expert_ids, counts.cumsum(0), adapters)
    sizes = torch.tensor(list(map(matmul_cpu.rounded_rows, counts.tolist())))
    padding, padded_ids = sizes - counts, torch.repeat_interleave(sizes)
    places = torch.arange(len(rows)) + (padding.cumsum(0) - padding)[expert_ids]
    padded = rows.new_zeros(len(padded_ids), rows.shape[1]).index_copy_(0, places, rows)
    return _run_groups(experts, padded, padded_ids, sizes.cumsum(0), adapters).index_select(0, places)


def _run_groups(experts: Any, rows: Tensor, expert_ids: Tensor, ends: Tensor, adapters: Adapters | None) -> Tensor:
    matmul: Any = looped_matmul
    if experts.is_grouped and rows.shape[0] and _NPU_GROUPED.usable_for(rows):
        matmul = experts_npu.grouped_matmul
    elif experts.is_grouped and rows.shape[0] and _GROUPED.usable_for(rows):
        matmul = _grouped_matmul

    def project(x: Tensor, name: str) -> Tensor:
        x, weight = x.to(rows.dtype).contiguous(), getattr(experts, name)
        if isinstance(weight, PackedWeight):
            output = weight.multiply(x, lambda left, right: matmul(left, right, ends), experts.is_transposed)
        else:
            if hasattr(experts, "fake_quantiser"):
                weight = experts.fake_quantiser(weight.flatten(0, 1)).view_as(weight)
            weight = weight.to(x.dtype) if experts.is_transposed else weight.to(x.dtype).mT
            in_fp8 = hasattr(experts, "in_fp8")
            output = experts_fp8.grouped_matmul(matmul, x, weight, ends) if in_fp8 else matmul(x, weight, ends)
        if adapters and name in adapters:
            a, b, scale = adapters[name]
            padding = -a.shape[2] % _RANK_MULTIPLE
            a, b = F.pad(a, (0, padding)).to(x.dtype), F.pad(b, (0, 0, 0, padding)).to(x.dtype)
            output = output + matmul(matmul(x, _row_major(a), ends) * scale, _row_major(b), ends)
        if experts.has_bias:
            output = output + getattr(experts, f"{name}_bias").index_select(0, expert_ids).to(output.dtype)
        return output

    return project(experts.gate_function(experts, project(rows, "gate_up_proj")), "down_proj")


def _row_major(x: Tensor) -> Tensor:
    """Inductor drops a plain `contiguous`, and would give the grouped matmul strides that it refuses."""
    x = x.contiguous()
    return x.as_strided(x.shape, (x.shape[1] * x.shape[2], x.shape[2], 1)) if torch.compiler.is_compiling() else x


def _grouped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """torch.compile supports this kernel only in bf16."""
    if rows.is_cpu and rows.ndim < weights.ndim and matmul_cpu.uses_onednn(rows, weights):
        return matmul_cpu.grouped_matmul(rows, weights, ends)
    return (grouped_mm if rows.dtype == torch.bfloat16 else _uncompiled_grouped_mm)(rows, weights, offs=ends.int())


@torch.compiler.disable
def looped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Works for any shape and dtype, and for zero rows, but the host has to wait for the groups' sizes.

    As in torch's grouped matmul, if `weights` is one matrix, the groups divide the dim that is summed over.
    """
    if weights.ndim == 2:
        cuts = ends[:-1].tolist()
        return torch.stack([x @ y for x, y in zip(rows.tensor_split(cuts, 1), weights.tensor_split(cuts), strict=True)])
    groups = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, weights, strict=True)])


def _matmul_case(matmul: Any, randn: Randn, size: int) -> Case:
    """One expert in four gets no tokens."""
    rows, weights = randn(96 * size, 64 * size), randn(4 * size, 32 * size, 64 * size)
    ends = (torch.arange(4 * size) // 4 * 96 + torch.tensor([5, 5, 70, 96]).repeat(size)).to(rows.device)
    return lambda x, w: matmul(x, w.mT, ends), lambda x, w: looped_matmul(x, w.mT, ends), [rows, weights]


def _dispatch_case(randn: Randn, size: int) -> Case:
    inputs = [randn(50 * size, 64 * size), randn(50 * size, 2)]
    top_k_index = randn(50 * size, 8).topk(2).indices

    def run(sort: Any, rows: Tensor, weights: Tensor) -> Tensor:
        rows, expert_ids, orders = sort(rows, top_k_index)
        return combine(rows * (expert_ids[:, None] + 1).to(rows.dtype), orders, weights)

    return partial(run, experts_npu.sort_by_expert), partial(run, _sort_by_expert), inputs


def _has_grouped_mm(device: torch.device) -> bool:
    if is_older_than(2, 9):
        return False
    return torch.cuda.get_device_capability(device) >= (9, 0) if device.type == "cuda" else is_cpu(device)


_GROUPED = Kernel("grouped matmul", _has_grouped_mm, partial(_matmul_case, _grouped_matmul))
_NPU_GROUPED = Kernel("Ascend grouped matmul", npu.is_npu, partial(_matmul_case, experts_npu.grouped_matmul))
_NPU_PERMUTE = Kernel("Ascend token permute and unpermute", npu.is_npu, _dispatch_case, (torch.bfloat16,))
