"""Rotary position embeddings (RoPE): whole or partial, on a head's two halves or on interleaved pairs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from skylift.devices import npu
from skylift.ops.kernels import Case, Kernel, Randn, is_cpu


def is_fused(device: torch.device) -> bool:
    return npu.is_npu(device) or is_cpu(device)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate the first `width` features of `x`, [batch, tokens, heads, dim].

    `cos` and `sin` are [batch, tokens, width] and lie in [-1, 1]. As in transformers, their second half repeats their
    first, even if the features are interleaved.
    """
    if not (interleaved or cos.requires_grad or torch.compiler.is_compiling()) and _CPU.usable_for(x):
        return _rotate(_on_cpu, interleaved, x, cos, sin)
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


def _on_cpu(x: Tensor, cos: Tensor, sin: Tensor, _: bool) -> Tensor:
    return _OnCpu.apply(x, cos, sin) if x.requires_grad else _turned(x, cos, sin, 1)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Two passes over memory, where the plain form takes five."""
    output, half = x * cos, x.shape[-1] // 2
    (first, second), sines = x.chunk(2, dim=-1), sin.chunk(2, dim=-1)[::direction]
    output[..., :half].addcmul_(second, sines[0], value=-direction)
    output[..., half:].addcmul_(first, sines[1], value=direction)
    return output


class _OnCpu(torch.autograd.Function):
    """The gradient is the rotation backwards."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(grad, cos, sin, -1), None, None


def _case(kernel: Any, interleaved: bool, randn: Randn, size: int) -> Case:
    """A partial rotation, since that also hands the kernel a strided view."""
    angles = randn(1, 50 * size, 128).detach()
    inputs = [randn(1, 50 * size, 2 * size, 192), angles.cos(), angles.sin()]
    return partial(_rotate, kernel, interleaved), partial(_rotate, _reference, interleaved), inputs


_ASCEND = {
    False: Kernel("Ascend RoPE", npu.is_npu, partial(_case, _ascend, False)),
    True: Kernel("Ascend interleaved RoPE", npu.is_npu, partial(_case, _ascend, True)),
}
_CPU = Kernel("RoPE", is_cpu, partial(_case, _on_cpu, False))
