"""The LM head and cross-entropy, computed a chunk of rows at a time so that the logits never exist in full.

`logprobs` serves any loss, and pays for it by computing each chunk's logits again in the backward pass.
`summed_logprobs` serves a loss that is linear in the log-probs (fused linear cross-entropy). It computes each chunk's
gradient while that chunk's logits are still there, and so runs three matmuls in place of four.

Shapes: `hidden` is [rows, hidden size], `weight` [vocabulary, hidden size], and `targets` and `row_weights` [rows].
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from skylift.ops import head_cpu, head_cuda, head_reference
from skylift.ops.head_reference import Head, PrecomputedGradients
from skylift.ops.kernels import Case, Kernel, Randn, is_cpu
from skylift.ops.linear_cpu import is_plain_linear
from skylift.ops.precision import compute_dtype, no_autocast

# (hidden, weight, targets, chunks, grad) -> (log-probs, hidden's gradient, weight's gradient). `grad` [rows] is the
# gradient of the log-probs. Without it no gradient is computed, and none is for a frozen weight.
FusedHead = Callable[..., tuple[Tensor, Tensor | None, Tensor | None]]


def logprobs(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    """The targets' log-probabilities: [rows] fp32."""
    if run := _select_kernel(head, hidden):
        return _Logprobs.apply(*_operands(head, hidden), targets, head.chunks(len(hidden)), run)
    return head_reference.logprobs(head, hidden, targets)


def summed_logprobs(head: Head, hidden: Tensor, targets: Tensor, row_weights: Tensor) -> Tensor:
    """Equal to `(row_weights * logprobs(head, hidden, targets)).sum()`."""
    if not torch.is_grad_enabled():
        return (row_weights * logprobs(head, hidden, targets)).sum()
    if not (run := _select_kernel(head, hidden)):
        return head_reference.summed_logprobs(head, hidden, targets, row_weights)

    def compute(hidden: Tensor, weight: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        with no_autocast(hidden):
            result, *grads = run(hidden, weight, targets, head.chunks(len(hidden)), row_weights)
        return (result * row_weights).sum(), grads

    return PrecomputedGradients.apply(compute, *_operands(head, hidden))


def _select_kernel(head: Head, hidden: Tensor) -> FusedHead | None:
    if not is_plain_linear(head.layer) or head.layer.bias is not None or head.softcap or not len(hidden):
        return None
    return next((run for run, kernel in _KERNELS.items() if kernel.usable(hidden.device, compute_dtype(hidden))), None)


def _operands(head: Head, hidden: Tensor) -> tuple[Tensor, Any]:
    return (hidden * head.scale).to(compute_dtype(hidden)), head.layer.weight


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunks: int, run: FusedHead) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.chunks, ctx.run = chunks, run
        with no_autocast(hidden):
            return run(hidden, weight, targets, chunks, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.run(*ctx.saved_tensors, ctx.chunks, grad)[1:], None, None, None


def _case(run: FusedHead, randn: Randn, size: int) -> Case:
    hidden, weight = randn(48 * size, 64 * size), randn(1024 * size, 64 * size)
    targets = torch.arange(len(hidden), device=hidden.device) * 7

    def full_logits(hidden: Tensor, weight: Tensor) -> Tensor:
        return (hidden / 8 @ weight.T).float().log_softmax(dim=-1).gather(1, targets[:, None])[:, 0]

    return lambda hidden, weight: _Logprobs.apply(hidden / 8, weight, targets, 2, run), full_logits, [hidden, weight]


_KERNELS = {
    head_cpu.run: Kernel("head", is_cpu, partial(_case, head_cpu.run), (torch.float32, torch.bfloat16)),
    head_cuda.run: Kernel("fused head", lambda device: device.type == "cuda", partial(_case, head_cuda.run)),
}
