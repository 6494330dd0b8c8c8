"""Weights in NF4, for QLoRA (arXiv:2305.14314): 4 bits a weight, and a scale for each 64 of a row.

torchao's NF4 quantises the scales again, in blocks that span rows, so its values would depend on the sharding.
"""

from functools import cache

import torch

BLOCK = 64


@cache
def _levels(device: torch.device) -> torch.Tensor:
    """Zero, and quantiles of the normal distribution: seven below and eight above, scaled to end at -1 and 1."""
    edge = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, edge, count, dtype=torch.float64)) for count in (8, 9))
    return (torch.cat([-below[1:].flip(0), above]) / above[-1]).float().to(device)


def quantise(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """Rows are quantised independently, so `weight` [..., in features] may be a shard. A byte holds two codes."""
    if weight.ndim == 3:  # One expert at a time keeps the temporaries small, and on the meta device one is enough.
        each = [quantise(expert) for expert in weight] if not weight.is_meta else [quantise(weight[0])] * len(weight)
        return {name: torch.stack([parts[name] for parts in each]) for name in each[0]}
    blocks, levels = weight.float().unflatten(1, (-1, BLOCK)), _levels(weight.device)
    scales = blocks.abs().amax(dim=2, keepdim=True).to(weight.dtype)
    codes = torch.bucketize(blocks / scales.float().clamp(min=1e-30), (levels[1:] + levels[:-1]) / 2).flatten(1)
    return {"codes": (codes[:, ::2] * 16 + codes[:, 1::2]).to(torch.uint8), "scales": scales[..., 0]}


def dequantise(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    pairs = torch.cartesian_prod(levels := _levels(codes.device).to(dtype), levels)
    return (pairs[codes.int()].view(*scales.shape, BLOCK) * scales[..., None].to(dtype)).flatten(-2)
