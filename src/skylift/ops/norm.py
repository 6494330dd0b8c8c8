"""RMSNorm: fused on Ascend, and on the CPU in under half the passes over memory that autograd makes of the formula."""

from typing import Any

import torch
from torch import nn

from skylift.devices import npu
from skylift.ops.kernels import Kernel, Make


class RmsNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    @staticmethod
    def supports(weight: torch.Tensor, device: torch.device, dtype: torch.dtype) -> bool:
        """A GPU gets its fused norm from the compiler."""
        on_cpu = device.type == "cpu" and weight.dtype == dtype == torch.float32
        return weight.ndim == 1 and (on_cpu or npu.holds(device))

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        x = hidden_states
        return (_ascend if _ASCEND.takes(x) else _OnCpu.apply if _CPU.takes(x) else plain)(x, self.weight, self.eps)


def plain(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return weight * (x.float() * torch.rsqrt(x.float().square().mean(dim=-1, keepdim=True) + eps)).to(x.dtype)


def _ascend(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """The kernel takes a weight in fp32 or in the input's type."""
    return npu.library().npu_rms_norm(x, weight if weight.dtype == x.dtype else weight.float(), eps)[0]


class _OnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        scale = torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        products = (grad * x).flatten(0, -2)
        along_x = (products @ weight).view_as(scale) * scale.square() / x.shape[-1]
        return (grad * weight).addcmul_(x, along_x, value=-1).mul_(scale), scale.flatten() @ products, None


def _case(fast: Any) -> Any:
    def case(make: Make, size: int) -> tuple[Any, Any, list[torch.Tensor]]:
        inputs = [make(1, 50 * size, 128 * size), make(128 * size)]
        return lambda x, weight: fast(x, weight, 0.1), lambda x, weight: plain(x, weight, 0.1), inputs

    return case


_ASCEND = Kernel("Ascend RMSNorm", npu.holds, _case(_ascend))
_CPU = Kernel("RMSNorm", lambda x: x.type == "cpu" and not npu.holds(x), _case(_OnCpu.apply), (torch.float32,))
