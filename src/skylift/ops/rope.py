"""Rotary position embeddings (RoPE), in the rotate-half convention."""

import torch

from skylift.devices import npu
from skylift.ops.kernels import Case, Kernel, Randn


def is_fused(device: torch.device, rope_type: str | None) -> bool:
    """Other RoPE types scale cos and sin beyond [-1, 1], which Ascend's kernel does not allow."""
    return _ASCEND.runs_on(device) and rope_type in ("default", "linear", "llama3")


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """`x` is [1, tokens, heads, dim], and `cos` and `sin` are [1, tokens, 1, dim]."""
    fast = x.shape[-1] < 896 and x.shape[-2] < 1000 and _ASCEND.usable_for(x)  # torch_npu-npu_rotary_mul.md
    return (_ascend if fast else _reference)(x, cos.to(x.dtype), sin.to(x.dtype))


def _reference(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def _ascend(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return npu.library().npu_rotary_mul(x, cos, sin)


def _case(randn: Randn, size: int) -> Case:
    angles = randn(1, 50 * size, 1, 128).detach()
    return _ascend, _reference, [randn(1, 50 * size, 2 * size, 128), angles.cos(), angles.sin()]


_ASCEND = Kernel("Ascend RoPE", npu.is_npu, _case)
