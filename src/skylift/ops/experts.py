"""All the experts of a layer in two grouped matmuls. The reference is the loop in the model's own experts module."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from skylift.ops.precision import compute_dtype

_grouped_mm = getattr(F, "grouped_mm", None) or torch._grouped_mm
_uncompiled_grouped_mm = torch.compiler.disable(_grouped_mm)


def supports(experts: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """The kernel wants rows that are multiples of 16 bytes and, on a GPU, bf16 on Hopper or later."""
    if device.type == "cuda" and (dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) < (9, 0)):
        return False
    return is_plain(experts) and all(size * dtype.itemsize % 16 == 0 for size in experts.down_proj.shape[1:])


def is_plain(experts: Any) -> bool:
    """Whether each expert is a gated MLP and no more."""
    return experts.has_gate and not getattr(experts, "has_post_expert_norm", False)


def count(choices: torch.Tensor, experts: int) -> torch.Tensor:
    """How often each expert stands in `choices`. Exact: int64."""
    return choices.new_zeros(experts).scatter_add_(0, choices.flatten(), torch.ones_like(choices).flatten())


def mix(
    experts: Any,
    hidden_states: torch.Tensor,  # [tokens, hidden]
    top_k_index: torch.Tensor,  # [tokens, k]
    top_k_weights: torch.Tensor,  # [tokens, k]
    run: Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor] | None = None,  # in place of `run_sorted`
) -> torch.Tensor:
    """The weighted sum of each token's experts, with the signature of transformers' `ExpertsInterface`."""
    tokens, k = top_k_index.shape
    owners, order = top_k_index.flatten().sort(stable=True)
    rows = hidden_states.to(compute_dtype(hidden_states)).index_select(0, order // k)
    rows = (run or run_sorted)(experts, rows, owners)
    rows = rows.index_select(0, order.argsort()).view(tokens, k, -1)
    return (rows * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)


def run_sorted(experts: Any, rows: torch.Tensor, owners: torch.Tensor, sizes: list[int] | None = None) -> torch.Tensor:
    """Each row through its own expert. `owners` [rows] is in ascending order.

    Given the `sizes` of the groups, it runs a matmul for each, and so takes any shape and type, and no rows at all.
    """
    ends = count(owners, len(experts.down_proj)).cumsum(0, dtype=torch.int32)

    # The compiler knows the kernel in bf16 only.
    multiply = _grouped_mm if rows.dtype == torch.bfloat16 else _uncompiled_grouped_mm

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        weight = getattr(experts, name).to(rows.dtype)
        x, weight = x.to(rows.dtype).contiguous(), weight if experts.is_transposed else weight.mT
        if sizes is None:
            x = multiply(x, weight, offs=ends)
        else:
            x = torch.cat([group @ matrix for group, matrix in zip(x.split(sizes), weight, strict=True)])
        return x + getattr(experts, f"{name}_bias").index_select(0, owners).to(x.dtype) if experts.has_bias else x

    return project(experts._apply_gate(project(rows, "gate_up_proj")), "down_proj")
