"""The sum of any function of the logits, and of a teacher's, with each chunk's gradient taken while it is there."""

from collections.abc import Callable

import torch
from torch import Tensor

from skylift.ops.head_reference import Head, PrecomputedGradients

_CPU_SLICE_LOGITS = 2**19  # The function's temporaries then stay in a CPU's cache.


def common_vocabulary(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Models with one tokenizer may pad their heads to different sizes, as those of Qwen2.5 do."""
    size = min(student.shape[1], teacher.shape[1])
    return student[:, :size], teacher[:, :size]


def summed_over_logits(
    function: Callable[..., Tensor],
    head: Head,
    hidden: Tensor,
    row_weights: Tensor,
    teacher: tuple[Head, Tensor] | None,
) -> Tensor:
    """`(row_weights * function(logits, teacher's logits)).sum()`. `teacher` has its head and its hidden states."""

    def with_gradient(logits: Tensor, weights: Tensor, *others: Tensor) -> Tensor:
        """The sum over these rows. It leaves its gradient in `logits`."""
        with torch.enable_grad():
            leaf = logits.detach().requires_grad_()
            total = (function(*(common_vocabulary(leaf, *others) if others else [leaf])) * weights).sum()
        logits.copy_(torch.autograd.grad(total, leaf)[0])
        return total.detach()

    def compute(hidden: Tensor, *parameters: Tensor) -> tuple[Tensor, list[Tensor]]:
        total, chunks = row_weights.new_zeros(()), head.chunks(len(hidden))
        hidden_grads: list[Tensor] = []
        totals: list[Tensor] = []  # the parameters' gradients so far
        tensors = hidden, row_weights, *(teacher or ())[1:]
        for rows, weights, *others in zip(*(x.chunk(chunks) for x in tensors), strict=True):
            with torch.enable_grad():
                logits = head.logits(rows := rows.detach().requires_grad_())
            # A soft cap's backward pass needs its output, which the gradient must then not replace.
            buffer = (
                logits.detach().clone() if head.softcap or type(head.layer) is not torch.nn.Linear else logits.detach()
            )
            others = [teacher[0].logits(*others)] if teacher else []
            size = max(1, _CPU_SLICE_LOGITS // head.vocabulary if rows.is_cpu else len(rows))
            for part in zip(*(x.split(size) for x in (buffer, weights, *others)), strict=True):
                total += with_gradient(*part)
            del others, part
            hidden_grad, *grads = torch.autograd.grad(logits, [rows, *parameters], buffer, materialize_grads=True)
            del logits, buffer
            hidden_grads.append(hidden_grad)
            totals = [a.add_(b) for a, b in zip(totals, grads, strict=True)] if totals else grads
        return total, [torch.cat(hidden_grads), *totals]

    return PrecomputedGradients.apply(compute, hidden, *(x for x in head.layer.parameters() if x.requires_grad))
