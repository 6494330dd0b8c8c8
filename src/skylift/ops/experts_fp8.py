"""The experts' grouped matmul in fp8 (e4m3), with a scale for each row of both factors.

A token's result so depends on no other token. The weights' gradient, which sums over tokens, stays in 16 bits.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from skylift.ops.kernels import Case, Kernel, Randn
from skylift.torch_compat import scaled_grouped_mm

_FP8 = torch.float8_e4m3fn


def grouped_matmul(matmul: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Like `matmul`, which is a grouped matmul of `rows` [rows, in] and `weights` [experts, in, out]."""
    return _GroupedMatmul.apply(rows, weights, ends, matmul, rows.shape[0] > 0 and _KERNEL.usable_for(rows))


def _quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(dim=-1).float().clamp(min=1e-12) / torch.finfo(_FP8).max
    return (x / scales[..., None]).to(_FP8, memory_format=torch.contiguous_format), scales


def _product(rows: Tensor, weights: Tensor, ends: Tensor, matmul: Any, has_kernel: bool) -> Tensor:
    (left, left_scales), (right, right_scales) = _quantise(rows), _quantise(weights.mT)
    if has_kernel:
        return scaled_grouped_mm(left, right.mT, left_scales, right_scales, offs=ends.int(), out_dtype=rows.dtype)
    left, right = ((x.float() * s[..., None]).to(rows.dtype) for x, s in ((left, left_scales), (right, right_scales)))
    return matmul(left, right.mT, ends)


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor, matmul: Any, has_kernel: bool) -> Tensor:
        ctx.save_for_backward(rows, weights, ends)
        ctx.options = matmul, has_kernel
        return _product(rows, weights, ends, matmul, has_kernel)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, ends = ctx.saved_tensors
        grad, weights_grad = grad.contiguous(), None
        if ctx.needs_input_grad[1]:
            weights_grad = ctx.options[0](rows.T, grad, ends)
        return _product(grad, weights.mT, ends, *ctx.options), weights_grad, None, None, None


def _runs_on(device: torch.device) -> bool:
    return bool(scaled_grouped_mm) and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _case(randn: Randn, size: int) -> Case:
    from skylift.ops.experts import looped_matmul

    rows, weights = randn(96 * size, 64 * size), randn(4 * size, 64 * size, 32 * size)
    ends = (torch.arange(4 * size) // 4 * 96 + torch.tensor([5, 5, 70, 96]).repeat(size)).to(rows.device)

    def run(has_kernel: bool, rows: Tensor, weights: Tensor) -> Tensor:
        return _GroupedMatmul.apply(rows, weights, ends, looped_matmul, has_kernel)

    return partial(run, True), partial(run, False), [rows, weights]


_KERNEL = Kernel("fp8 grouped matmul", _runs_on, _case, (torch.bfloat16,))
