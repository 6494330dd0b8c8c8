"""A frozen linear layer in NF4, for QLoRA (arXiv:2305.14314): 4 bits a weight, and a scale for each 64 of a row.

torchao's NF4 quantises the scales again, in blocks that span rows, so its values would depend on the sharding.
"""

from functools import cache
from typing import Any

import torch
from torch import nn

from skylift.ops.precision import compute_dtype

BLOCK = 64


@cache
def _levels(device: torch.device) -> torch.Tensor:
    """Zero, and quantiles of the normal distribution: seven below and eight above, scaled to end at -1 and 1."""
    edge = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, edge, count, dtype=torch.float64)) for count in (8, 9))
    return (torch.cat([-below[1:].flip(0), above]) / above[-1]).float().to(device)


def quantise(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """Rows are quantised independently, so `weight` [rows, in features] may be a shard. A byte holds two codes."""
    blocks, levels = weight.float().unflatten(1, (-1, BLOCK)), _levels(weight.device)
    scales = blocks.abs().amax(dim=2, keepdim=True).to(weight.dtype)
    codes = torch.bucketize(blocks / scales.float().clamp(min=1e-30), (levels[1:] + levels[:-1]) / 2).flatten(1)
    return {"codes": (codes[:, ::2] * 16 + codes[:, 1::2]).to(torch.uint8), "scales": scales[..., 0]}


def dequantise(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    pairs = torch.cartesian_prod(levels := _levels(codes.device).to(dtype), levels)
    return (pairs[codes.int()].view(*scales.shape, BLOCK) * scales[..., None].to(dtype)).flatten(1)


class _Linear(torch.autograd.Function):
    """Dequantises the weight again in the backward pass, so that only the 4-bit codes are saved."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(codes, scales)
        return x @ dequantise(codes, scales, x.dtype).T

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        codes, scales = ctx.saved_tensors
        return grad @ dequantise(codes, scales, grad.dtype), None, None


class Nf4Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self.codes, self.scales = (nn.Parameter(x, requires_grad=False) for x in quantise(layer.weight.data).values())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output = _Linear.apply(x.to(compute_dtype(x)), self.codes, self.scales)
        return output if self.bias is None else output + self.bias.to(output.dtype)
