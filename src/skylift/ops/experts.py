"""All the experts of a layer in two grouped matmuls. The reference is the loop in the model's own experts module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from skylift.devices import npu
from skylift.ops import experts_npu
from skylift.ops.gated import swiglu
from skylift.ops.kernels import Kernel, Make
from skylift.ops.precision import compute_dtype

_grouped_mm = getattr(F, "grouped_mm", None) or torch._grouped_mm
_uncompiled_grouped_mm = torch.compiler.disable(_grouped_mm)


def supports(experts: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `mix` may take the place of the model's own loop."""
    if not is_plain(experts):
        return False
    if npu.holds(device):
        return experts_npu.takes(experts.down_proj.shape)
    aligned = all(size * dtype.itemsize % 16 == 0 for size in experts.down_proj.shape[1:])
    return aligned and (device.type == "cpu" or dtype == torch.bfloat16) and _GROUPED.usable(device, dtype)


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
    rows = hidden_states.to(compute_dtype(hidden_states))
    route = experts_npu.routed if _ROUTING.takes(rows) and experts_npu.routes(top_k_index) else _routed
    return route(partial(run or run_sorted, experts), rows, top_k_index, top_k_weights).to(hidden_states.dtype)


def _routed(run: Any, rows: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    owners, order = choices.flatten().sort(stable=True)
    rows = run(rows.index_select(0, order // choices.shape[1]), owners)
    return (rows.index_select(0, order.argsort()).view(*choices.shape, -1) * weights[..., None]).sum(dim=1)


def run_sorted(experts: Any, rows: torch.Tensor, owners: torch.Tensor, grouped: bool = True) -> torch.Tensor:
    """Each row through its own expert. `owners` [rows] is in ascending order."""
    ends = count(owners, len(experts.down_proj)).cumsum(0)
    multiply: Any = _one_by_one
    if grouped and len(rows):
        multiply = experts_npu.multiply if _ASCEND.takes(rows) else _multiply if _GROUPED.takes(rows) else multiply

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        weight = getattr(experts, name).to(rows.dtype)
        x = multiply(x.to(rows.dtype).contiguous(), weight if experts.is_transposed else weight.mT, ends)
        return x + getattr(experts, f"{name}_bias").index_select(0, owners).to(x.dtype) if experts.has_bias else x

    gate = swiglu if getattr(experts, "is_swiglu", False) else experts._apply_gate
    return project(gate(project(rows, "gate_up_proj")), "down_proj")


def _multiply(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """The compiler knows the kernel in bf16 only."""
    return (_grouped_mm if rows.dtype == torch.bfloat16 else _uncompiled_grouped_mm)(rows, weights, offs=ends.int())


@torch.compiler.disable
def _one_by_one(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """For any shape and type, and for no rows at all. The host waits for the sizes."""
    groups = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, weights, strict=True)])


def _matmul_case(multiply: Any, make: Make, size: int) -> tuple[Any, Any, list[torch.Tensor]]:
    rows, weights = make(96 * size, 64 * size), make(4 * size, 32 * size, 64 * size)
    ends = (torch.arange(4 * size) // 4 * 96 + torch.tensor([5, 5, 70, 96]).repeat(size)).to(rows.device)  # one is idle
    return lambda x, w: multiply(x, w.mT, ends), lambda x, w: _one_by_one(x, w.mT, ends), [rows, weights]


def _routing_case(make: Make, size: int) -> tuple[Any, Any, list[torch.Tensor]]:
    rows, weights = make(50 * size, 64 * size), make(50 * size, 2)
    choices = make(50 * size, 8).topk(2).indices

    def through(route: Any, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return route(lambda x, owners: x * (owners[:, None] + 1).to(x.dtype), rows, choices, weights)

    return partial(through, experts_npu.routed), partial(through, _routed), [rows, weights]


def _has_grouped_mm(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (9, 0)
    return device.type == "cpu" and not npu.holds(device)


_GROUPED = Kernel("grouped matmul", _has_grouped_mm, partial(_matmul_case, _multiply))
_ASCEND = Kernel("Ascend grouped matmul", npu.holds, partial(_matmul_case, experts_npu.multiply))
_ROUTING = Kernel("Ascend token permute and unpermute", npu.holds, _routing_case, (torch.bfloat16,))
