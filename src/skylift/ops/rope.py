"""Rotary positions, with each head's dims rotated in two halves."""

from typing import Any

import torch

from skylift.devices import npu
from skylift.ops.kernels import Kernel, Make


def is_fused(device: torch.device, rope_type: str | None) -> bool:
    """The other types scale cos and sin beyond [-1, 1]."""
    return _ASCEND.fits(device) and rope_type in ("default", "linear", "llama3")


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """`x` is [1, tokens, heads, dim], and the others [1, tokens, 1, dim], within [-1, 1]."""
    fast = x.shape[-1] < 896 and x.shape[-2] < 1000 and _ASCEND.takes(x)  # torch_npu-npu_rotary_mul.md
    return (_ascend if fast else _plain)(x, cos.to(x.dtype), sin.to(x.dtype))


def _plain(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def _ascend(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return npu.library().npu_rotary_mul(x, cos, sin)


def _case(make: Make, size: int) -> tuple[Any, Any, list[torch.Tensor]]:
    angles = make(1, 50 * size, 1, 128).detach()
    return _ascend, _plain, [make(1, 50 * size, 2 * size, 128), angles.cos(), angles.sin()]


_ASCEND = Kernel("Ascend RoPE", npu.holds, _case)
