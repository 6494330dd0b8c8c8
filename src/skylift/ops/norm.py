"""RMSNorm in fp32 on the CPU, in under half the passes over memory that autograd makes of the usual formula."""

from typing import Any

import torch
from torch import nn


class RmsNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    @staticmethod
    def supports(weight: torch.Tensor, device: torch.device, dtype: torch.dtype) -> bool:
        """An accelerator gets its fused norm from the compiler."""
        return device.type == "cpu" and weight.dtype == dtype == torch.float32 and weight.ndim == 1

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return _RmsNorm.apply(hidden_states, self.weight, self.eps)


class _RmsNorm(torch.autograd.Function):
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
