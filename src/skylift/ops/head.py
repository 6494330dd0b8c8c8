"""Log-probabilities of target tokens, a chunk of rows at a time, so that the logits never exist in full.

`logprobs` serves any loss, and pays for it by computing each chunk's logits again in the backward pass.
`summed_logprobs` serves a loss that is linear in the log-probabilities: it knows each chunk's gradient while that
chunk's logits are still there, and so runs three matmuls in place of four.
"""

import torch

from skylift.ops import head_cpu, head_plain
from skylift.ops.head_plain import Head


def logprobs(head: Head, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """[rows, hidden size] and [rows] to [rows] fp32."""
    form = head_cpu if head_cpu.supports(head, hidden) else head_plain
    return form.logprobs(head, hidden, targets)


def summed_logprobs(head: Head, hidden: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`(weights * logprobs(head, hidden, targets)).sum()`."""
    if not torch.is_grad_enabled():
        return (weights * logprobs(head, hidden, targets)).sum()
    form = head_cpu if head_cpu.supports(head, hidden) else head_plain
    return form.summed_logprobs(head, hidden, targets, weights)
