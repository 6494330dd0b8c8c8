"""Rotary position embeddings (RoPE): whole or partial, on a head's two halves or on interleaved pairs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from skylift.devices import npu
from skylift.ops.kernels import Case, Kernel, Randn


def is_fused(device: torch.device) -> bool:
    return npu.is_npu(device)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate the first `width` features of `x`, [batch, tokens, heads, dim].

    `cos` and `sin` are [batch, tokens, width] and lie in [-1, 1]. As in transformers, their second half repeats their
    first, even if the features are interleaved.
    """
    fits = len(x) == 1 and cos.shape[-1] < 896 and x.shape[-2] < 1000  # torch_npu-npu_rotary_mul.md
    fast = fits and _ASCEND[interleaved].usable_for(x)
    return _rotate(_ascend if fast else _reference, interleaved, x, cos, sin)


def _rotate(kernel: Any, interleaved: bool, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width, tables = cos.shape[-1], [table[:, :, None].to(x.dtype) for table in (cos, sin)]
    if interleaved:
        tables = [torch.stack([table[..., : width // 2]] * 2, dim=-1).flatten(-2) for table in tables]
    if width == x.shape[-1]:
        return kernel(x, *tables, interleaved)
    turning, still = x.split([width, x.shape[-1] - width], dim=-1)
    return torch.cat([kernel(turning, *tables, interleaved), still], dim=-1)


def _reference(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2) * sin
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def _ascend(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return npu.library().npu_rotary_mul(x, cos, sin, "interleave" if interleaved else "half")


def _case(interleaved: bool, randn: Randn, size: int) -> Case:
    """A partial rotation, since that also hands the kernel a strided view."""
    angles = randn(1, 50 * size, 128).detach()
    inputs = [randn(1, 50 * size, 2 * size, 192), angles.cos(), angles.sin()]
    return partial(_rotate, _ascend, interleaved), partial(_rotate, _reference, interleaved), inputs


_ASCEND = {
    False: Kernel("Ascend RoPE", npu.is_npu, partial(_case, False)),
    True: Kernel("Ascend interleaved RoPE", npu.is_npu, partial(_case, True)),
}
