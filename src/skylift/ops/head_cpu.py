"""The fused LM head for CPUs, in fp32, with one buffer for the logits of every chunk.

The buffer's rows are padded: vocabularies are often a multiple of 1,024, which puts every row of logits in the same
cache sets and slows the matmul that writes them by a quarter. The softmax is done in place, and its division is applied
to the [rows, hidden size] side of the gradient's matmuls, which is far smaller than the logits.
"""

import torch
from torch import Tensor

_ROW_PADDING = 80


def run(
    hidden: Tensor, weight: Tensor, targets: Tensor, chunks: int, grad: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    size = -(-len(hidden) // chunks)
    buffer = hidden.new_empty(size, len(weight) + _ROW_PADDING)
    result = hidden.new_empty(len(hidden))
    hidden_grad = None if grad is None else torch.empty_like(hidden)
    weight_grad = torch.empty_like(weight) if grad is not None and weight.requires_grad else None
    for start in range(0, len(hidden), size):
        part = slice(start, start + size)
        rows, labels = hidden[part], targets[part, None]
        logits = torch.mm(rows, weight.T, out=buffer[: len(rows), : len(weight)])
        target_logit = logits.sub_(logits.amax(dim=1, keepdim=True)).gather(1, labels)
        # The clamp keeps out denormal numbers, which are slow to multiply.
        total = logits.clamp_(min=-60.0).exp_().sum(dim=1, keepdim=True)
        result[part] = (target_logit - total.log())[:, 0]
        if grad is not None and hidden_grad is not None:
            logits.scatter_add_(1, labels, -total)
            factor = -grad[part, None] / total
            torch.mm(logits, weight, out=hidden_grad[part]).mul_(factor)
            if weight_grad is not None:
                weight_grad.addmm_(logits.T, rows * factor, beta=1 if start else 0)
    return result, hidden_grad, weight_grad
