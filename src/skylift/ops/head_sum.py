"""The sum of any function of the logits, and of a teacher's, with each chunk's gradient taken while it is there."""

from collections.abc import Callable

import torch
from torch import Tensor

from skylift.ops.head_reference import Head, summed_in_chunks
from skylift.ops.linear_cpu import is_plain_linear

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

    def chunk(logits: Tensor, weights: Tensor, *teacher_rows: Tensor) -> tuple[Tensor, Tensor]:
        # Another kind of head may need its output in the backward pass, which the gradient must then not replace.
        buffer = logits if is_plain_linear(head.layer) and not head.softcap else logits.clone()
        others = [teacher[0].logits(*teacher_rows)] if teacher else []
        size = max(1, _CPU_SLICE_LOGITS // head.vocabulary if logits.is_cpu else len(logits))
        slices = zip(*(x.split(size) for x in (buffer, weights, *others)), strict=True)
        return torch.stack([with_gradient(*each) for each in slices]).sum(), buffer

    return summed_in_chunks(chunk, head, hidden, row_weights, *(teacher or ())[1:])
