"""A plain linear head in fp32 on the CPU, in one reused buffer.

The buffer's rows are padded: vocabularies are often a multiple of 1,024, which puts every row of logits in the same
cache sets and slows the matmul that writes them by a quarter. The softmax is done in place, and its division moves
to the narrow side of the gradient's matmuls.
"""

from typing import Any

import torch
from torch import nn

from skylift.ops.head_plain import Head, scaled_gradients
from skylift.ops.precision import compute_dtype

_ROW_PADDING = 80


def supports(head: Head, hidden: torch.Tensor) -> bool:
    layer = head.layer
    return (
        hidden.device.type == "cpu"
        and type(layer) is nn.Linear
        and layer.bias is None
        and not head.softcap
        and compute_dtype(hidden) == layer.weight.dtype == torch.float32
        and len(hidden) > 0
    )


def logprobs(head: Head, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return _Logprobs.apply(hidden * head.scale, head.layer.weight, targets, head.chunks(len(hidden)))


def summed_logprobs(head: Head, hidden: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return _SummedLogprobs.apply(hidden * head.scale, head.layer.weight, targets, head.chunks(len(hidden)), weights)


def _run(
    hidden: torch.Tensor, matrix: torch.Tensor, targets: torch.Tensor, chunks: int, slopes: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """The log-probabilities and, given `slopes`, the gradients of their sum so weighted for `hidden` and `matrix`."""
    size = -(-len(hidden) // chunks)
    buffer = hidden.new_empty(size, len(matrix) + _ROW_PADDING)
    result = hidden.new_empty(len(hidden))
    hidden_grad = None if slopes is None else torch.empty_like(hidden)
    matrix_grad = torch.empty_like(matrix) if slopes is not None and matrix.requires_grad else None
    for start in range(0, len(hidden), size):
        part = slice(start, start + size)
        rows, wanted = hidden[part], targets[part, None]
        logits = torch.mm(rows, matrix.T, out=buffer[: len(rows), : len(matrix)])
        chosen = logits.sub_(logits.amax(dim=1, keepdim=True)).gather(1, wanted)
        # The clamp keeps out denormal numbers, which are slow to multiply.
        total = logits.clamp_(min=-60.0).exp_().sum(dim=1, keepdim=True)
        result[part] = (chosen - total.log())[:, 0]
        if slopes is not None and hidden_grad is not None:
            logits.scatter_add_(1, wanted, -total)
            factor = -slopes[part, None] / total
            torch.mm(logits, matrix, out=hidden_grad[part]).mul_(factor)
            if matrix_grad is not None:
                matrix_grad.addmm_(logits.T, rows * factor, beta=1 if start else 0)
    return result, hidden_grad, matrix_grad


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, matrix: torch.Tensor, targets: torch.Tensor, chunks: int) -> Any:
        ctx.save_for_backward(hidden, matrix, targets)
        ctx.chunks = chunks
        return _run(hidden, matrix, targets, chunks, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, matrix, targets = ctx.saved_tensors
        return *_run(hidden, matrix, targets, ctx.chunks, grad)[1:], None, None


class _SummedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, matrix: torch.Tensor, targets: torch.Tensor, chunks: int, weights: torch.Tensor
    ) -> Any:
        result, *ctx.grads = _run(hidden, matrix, targets, chunks, weights)
        return (result * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *scaled_gradients(ctx, grad), None, None, None
