"""fp32 matmuls through oneDNN, on the CPUs where that is faster than torch's BLAS. bf16 goes there by itself."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from skylift.devices import cpu_matmuls
from skylift.ops.kernels import Case, Kernel, Randn, is_cpu
from skylift.ops.precision import compute_dtype
from skylift.torch_compat import is_real_tensor, onednn_linear

MIN_WEIGHTS = 2**16  # With a smaller matrix, oneDNN's cost for each call and each new shape outweighs its speed.


def uses_onednn(x: Tensor, weight: Tensor) -> bool:
    """For the product of `x` and one matrix of `weight`."""
    if not _is_large_and_eager(x, weight):
        return False
    return compute_dtype(x) == x.dtype == weight.dtype == torch.float32 and _ONEDNN.usable_for(x)


def compiles_each_shape(x: Tensor, weight: Tensor) -> bool:
    """oneDNN takes a millisecond or more for a shape that it has not met, which is as long as an expert's matmul."""
    in_bf16 = x.dtype == torch.bfloat16 and _is_large_and_eager(x, weight) and cpu_matmuls.has_bf16()
    return in_bf16 or uses_onednn(x, weight)


def rounded_rows(rows: int) -> int:
    """The next of a few sizes: any up to 16, then multiples of 16, and from 256 on eight for each doubling."""
    return rows if rows <= 16 else rows + -rows % max(16, 1 << (rows.bit_length() - 4))


def _is_large_and_eager(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or not (x.is_cpu and is_real_tensor(x) and is_real_tensor(weight)):
        return False
    return x.numel() > 0 and weight.shape[-2:].numel() >= MIN_WEIGHTS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with autograd."""
    return _linear(x, weight, bias) if uses_onednn(x, weight) else F.linear(x, weight, bias)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """`grad.T @ x`, without autograd."""
    return _onednn_weight_gradient(grad, x) if uses_onednn(x, grad) else grad.T @ x


def grouped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """torch's `grouped_mm` of `rows` [rows, in] and `weights` [groups, in, out], for which `uses_onednn` holds."""
    return _Grouped.apply(rows, weights, ends[:-1].tolist())


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled():
        return onednn_linear(x, weight, bias)
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))


def _onednn_weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """oneDNN reads its second operand in either order, and its first only by rows.

    A shuffle of channels is a transposition, and unlike `contiguous` it is vectorised and uses every core.
    """
    transposed = F.channel_shuffle(grad.reshape(1, 1, 1, -1).permute(0, 3, 1, 2), len(grad))
    return onednn_linear(transposed.view(grad.shape[1], len(grad)), x.contiguous().T, None)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            onednn_linear(grad, weight.T, None) if for_x else None,
            _onednn_weight_gradient(grad, x) if for_weight else None,
            grad.sum(dim=0) if for_bias else None,
        )


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, cuts: list[int]) -> Tensor:
        ctx.save_for_backward(rows if weights.requires_grad else None, weights)
        ctx.cuts = cuts
        return _by_group(rows, weights.mT, cuts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights), cuts, weights_grad = ctx.saved_tensors, ctx.cuts, None
        if ctx.needs_input_grad[1]:
            weights_grad = torch.empty_like(weights)
            for target, x, own in zip(weights_grad, rows.tensor_split(cuts), grad.tensor_split(cuts), strict=True):
                if not len(x):
                    target.zero_()
                elif target.is_contiguous():
                    target.copy_(_onednn_weight_gradient(x, own))
                else:
                    target.T.copy_(_onednn_weight_gradient(own, x))
        return _by_group(grad, weights, cuts) if ctx.needs_input_grad[0] else None, weights_grad, None


def _by_group(rows: Tensor, weights: Tensor, cuts: list[int]) -> Tensor:
    groups = zip(rows.tensor_split(cuts), weights, strict=True)
    return torch.cat([onednn_linear(x, weight, None) for x, weight in groups if len(x)])


def _case(randn: Randn, size: int) -> Case:
    return _linear, F.linear, [randn(1, 50 * size, 256 * size), randn(384 * size, 256 * size), randn(384 * size)]


_ONEDNN = Kernel("oneDNN matmul", lambda x: is_cpu(x) and cpu_matmuls.prefers_onednn(), _case, (torch.float32,))
