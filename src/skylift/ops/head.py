"""Log-probabilities of target tokens, a chunk of rows at a time, so that the logits never exist in full.

`logprobs` serves any loss, and pays for it by computing each chunk's logits again in the backward pass.
`summed_logprobs` serves a loss that is linear in the log-probabilities: it knows each chunk's gradient while that
chunk's logits are still there, and so runs three matmuls in place of four.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from skylift.devices import npu
from skylift.ops import head_cpu, head_cuda, head_plain
from skylift.ops.head_plain import Head, scaled_gradients
from skylift.ops.kernels import ANY, Kernel, Make
from skylift.ops.precision import compute_dtype, exact

# (hidden, matrix, targets, chunks, slopes) to the log-probabilities and, given slopes, the gradients of their sum so
# weighted for hidden and, if it learns, for matrix.
Run = Callable[..., tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]]


def logprobs(head: Head, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """[rows, hidden size] and [rows] to [rows] fp32."""
    if run := _fast(head, hidden):
        return _Logprobs.apply(*_operands(head, hidden), targets, head.chunks(len(hidden)), run)
    return head_plain.logprobs(head, hidden, targets)


def summed_logprobs(head: Head, hidden: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`(weights * logprobs(head, hidden, targets)).sum()`."""
    if not torch.is_grad_enabled():
        return (weights * logprobs(head, hidden, targets)).sum()
    if run := _fast(head, hidden):
        return _SummedLogprobs.apply(*_operands(head, hidden), targets, head.chunks(len(hidden)), run, weights)
    return head_plain.summed_logprobs(head, hidden, targets, weights)


def _fast(head: Head, hidden: torch.Tensor) -> Run | None:
    if type(head.layer) is not nn.Linear or head.layer.bias is not None or head.softcap or not len(hidden):
        return None
    return next((run for run, kernel in _KERNELS.items() if kernel.usable(hidden.device, compute_dtype(hidden))), None)


def _operands(head: Head, hidden: torch.Tensor) -> tuple[torch.Tensor, Any]:
    return (hidden * head.scale).to(compute_dtype(hidden)), head.layer.weight


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Any, matrix: Any, targets: torch.Tensor, chunks: int, run: Run) -> torch.Tensor:
        ctx.save_for_backward(hidden, matrix, targets)
        ctx.chunks, ctx.run = chunks, run
        with exact(hidden):
            return run(hidden, matrix, targets, chunks, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *ctx.run(*ctx.saved_tensors, ctx.chunks, grad)[1:], None, None, None


class _SummedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Any, matrix: Any, targets: Any, chunks: int, run: Run, weights: Any) -> torch.Tensor:
        with exact(hidden):
            result, *ctx.grads = run(hidden, matrix, targets, chunks, weights)
        return (result * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *scaled_gradients(ctx, grad), None, None, None, None


def _case(run: Run, make: Make, size: int) -> tuple[Callable[..., Any], Callable[..., Any], list[torch.Tensor]]:
    hidden, matrix = make(48 * size, 64 * size), make(1024 * size, 64 * size)
    targets = torch.arange(len(hidden), device=hidden.device) * 7

    def whole(hidden: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        return (hidden / 8 @ matrix.T).float().log_softmax(dim=-1).gather(1, targets[:, None])[:, 0]

    return lambda hidden, matrix: _Logprobs.apply(hidden / 8, matrix, targets, 2, run), whole, [hidden, matrix]


_KERNELS = {
    head_cpu.run: Kernel(
        "head", lambda x: x.type == "cpu" and not npu.holds(x), partial(_case, head_cpu.run), (torch.float32,)
    ),
    head_cuda.run: Kernel("fused head", lambda x: x.type == "cuda", partial(_case, head_cuda.run), ANY),
}
