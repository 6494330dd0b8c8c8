"""RMSNorm: Ascend's fused kernel, and a CPU version that makes under half of autograd's passes over memory."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from skylift.devices import npu
from skylift.ops.kernels import Case, Kernel, Randn, is_cpu
from skylift.ops.precision import compute_dtype


class RmsNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    @staticmethod
    def supports(weight: torch.Tensor, device: torch.device, dtype: torch.dtype) -> bool:
        """GPUs are left out, because torch.compile fuses the model's own norm there."""
        on_cpu = device.type == "cpu" and dtype in _CPU.dtypes and weight.dtype in (dtype, torch.float32)
        return weight.ndim == 1 and (on_cpu or npu.is_npu(device))

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling() and hidden_states.is_cpu:  # The compiler fuses the plain form itself.
            return _reference(hidden_states, self.weight, self.eps)
        if _ASCEND.usable_for(hidden_states):
            return _ascend(hidden_states, self.weight, self.eps)
        return (_on_cpu if _CPU.usable_for(hidden_states) else _reference)(hidden_states, self.weight, self.eps)


class _AscendOnly(RmsNorm):
    @staticmethod
    def supports(weight: torch.Tensor, device: torch.device, dtype: torch.dtype) -> bool:
        return weight.ndim == 1 and npu.is_npu(device)


class ZeroCenteredRmsNorm(_AscendOnly):
    """Gemma's and Qwen3.5's norm, which scales by 1 + weight."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        norm = _ascend if _ZERO_CENTERED.usable_for(hidden_states) else _reference
        return _zero_centered(norm, hidden_states, self.weight, self.eps)


class GatedRmsNorm(_AscendOnly):
    """The norm at the end of a Gated DeltaNet layer, which multiplies its result by SiLU(gate)."""

    def forward(self, hidden_states: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return (super().forward(hidden_states) * F.silu(gate)).to(hidden_states.dtype)


def _zero_centered(norm: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """The sum is in fp32, since bf16 would round a small weight away. Ascend's own Gemma kernel has no backward."""
    return norm(x, 1 + weight.float(), eps).to(x.dtype)


def _reference(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return weight * (x.float() * torch.rsqrt(x.float().square().mean(dim=-1, keepdim=True) + eps)).to(x.dtype)


def _ascend(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """The kernel takes a weight in fp32 or in the input's dtype."""
    return npu.library().npu_rms_norm(x, weight if weight.dtype == x.dtype else weight.float(), eps)[0]


def _on_cpu(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Under bf16 the result is cast here, once, and not by each linear layer that reads it."""
    if not torch.is_grad_enabled():
        return _normalised(x.float(), weight, eps)[0].to(compute_dtype(x))
    return _OnCpu.apply(x, weight, eps, compute_dtype(x))


def _normalised(x: torch.Tensor, weight: torch.Tensor, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    rstd = torch.full_like(norms, eps).addcmul_(norms, norms, value=1 / x.shape[-1]).rsqrt_()
    return (x * rstd).mul_(weight), rstd


class _OnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float, dtype: torch.dtype) -> torch.Tensor:
        output, rstd = _normalised(x.float(), weight, eps)
        ctx.save_for_backward(x, weight, rstd)
        return output.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad, x, weight, rstd = (each.float() for each in (grad, *ctx.saved_tensors))
        products = (grad * x).flatten(0, -2)
        along_x = (products @ weight).view_as(rstd) * rstd.square() / x.shape[-1]
        weight_grad = rstd.flatten() @ products if ctx.needs_input_grad[1] else None
        return (grad * weight).addcmul_(x, along_x, value=-1).mul_(rstd), weight_grad, None, None


def _case(fast: Any, reference: Any, randn: Randn, size: int) -> Case:
    inputs = [randn(1, 50 * size, 128 * size), randn(128 * size)]
    return lambda x, weight: fast(x, weight, 0.1), lambda x, weight: reference(x, weight, 0.1), inputs


_ASCEND = Kernel("Ascend RMSNorm", npu.is_npu, partial(_case, _ascend, _reference))
_ZERO_CENTERED = Kernel(
    "Ascend zero-centered RMSNorm",
    npu.is_npu,
    partial(_case, partial(_zero_centered, _ascend), partial(_zero_centered, _reference)),
)
_CPU = Kernel("RMSNorm", is_cpu, partial(_case, _on_cpu, _reference), (torch.float32, torch.bfloat16))
