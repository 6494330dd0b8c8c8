"""The fused LM head for GPUs. Between its matmuls, one compiled kernel turns the logits into their gradient."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


def _softmax(logits: Tensor, targets: Tensor, grad: Tensor | None) -> tuple[Any, Any]:
    """The targets' log-probs [rows] and, given their `grad`, the gradient of `logits` [rows, vocabulary]."""
    fp32 = logits.float()
    lse = fp32.logsumexp(dim=1, keepdim=True)
    result = (fp32.gather(1, targets[:, None]) - lse)[:, 0]
    if grad is None:
        return result, None
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return result, ((is_target.float() - (fp32 - lse).exp()) * grad[:, None]).to(logits.dtype)


@cache
def _fused() -> Any:
    return torch.compile(_softmax, dynamic=True)


def run(
    hidden: Tensor, weight: Tensor, targets: Tensor, chunks: int, grad: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    # No fp32 logits are stored, so a chunk can be larger. That pays, as each chunk adds to the whole of weight_grad.
    size = -(-len(hidden) // max(1, chunks // 8))
    trainable, cast = grad is not None and weight.requires_grad, weight.detach().to(hidden.dtype)
    weight_grad = torch.zeros_like(weight, dtype=torch.float32) if trainable else None
    results, hidden_grads = [], []
    for part in (slice(start, start + size) for start in range(0, len(hidden), size)):
        rows = hidden[part].detach()
        result, logits_grad = _fused()(rows @ cast.T, targets[part], None if grad is None else grad[part])
        results.append(result)
        if logits_grad is not None:
            hidden_grads.append(logits_grad @ cast)
        if weight_grad is not None:
            weight_grad += logits_grad.T @ rows
    return torch.cat(results), torch.cat(hidden_grads) if hidden_grads else None, weight_grad
