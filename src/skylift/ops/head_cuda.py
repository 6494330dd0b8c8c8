"""The fused LM head for GPUs. Between its matmuls, one compiled kernel turns the logits into their gradient."""

from typing import Any

import torch
from torch import Tensor

from skylift.ops.compiling import compiled
from skylift.ops.head_reference import CHUNKS_JOINED


def _softmax(logits: Tensor, targets: Tensor, grad: Tensor | None) -> tuple[Any, Any]:
    """The targets' log-probs [rows] and, given their `grad`, the gradient of `logits` [rows, vocabulary]."""
    logprobs = logits.float().log_softmax(dim=1)  # Inductor takes the maximum and the sum in one pass: online softmax.
    result = logprobs.gather(1, targets[:, None])[:, 0]
    if grad is None:
        return result, None
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return result, ((is_target.float() - logprobs.exp()) * grad[:, None]).to(logits.dtype)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """In fp32. cuBLAS adds a half-precision product to the total as it writes, which saves two passes over that."""
    if not left.is_cuda or left.dtype == torch.float32:
        return (left @ right).float() if total is None else total.add_(left @ right)
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def run(
    hidden: Tensor, weight: Tensor, targets: Tensor, chunks: int, grad: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    size = -(-len(hidden) // max(1, chunks // CHUNKS_JOINED))
    trainable, cast = grad is not None and weight.requires_grad, weight.detach().to(hidden.dtype)
    weight_grad = None
    results, hidden_grads = [], []
    for part in (slice(start, start + size) for start in range(0, len(hidden), size)):
        rows = hidden[part].detach()
        result, logits_grad = compiled(_softmax)(rows @ cast.T, targets[part], None if grad is None else grad[part])
        results.append(result)
        if logits_grad is not None:
            hidden_grads.append(logits_grad @ cast)
        if trainable:
            weight_grad = _add_product(weight_grad, logits_grad.T, rows)
    return torch.cat(results), torch.cat(hidden_grads) if hidden_grads else None, weight_grad
