"""A plain linear head on a GPU. Between its matmuls, one compiled kernel goes from logits to their gradient."""

from functools import cache
from typing import Any

import torch


def _softmax(logits: torch.Tensor, targets: torch.Tensor, slopes: torch.Tensor | None) -> tuple[Any, Any]:
    """The targets' log-probabilities and, given `slopes`, the gradient for the logits in their own type."""
    exact = logits.float()
    total = exact.logsumexp(dim=1, keepdim=True)
    result = (exact.gather(1, targets[:, None]) - total)[:, 0]
    if slopes is None:
        return result, None
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return result, ((is_target.float() - (exact - total).exp()) * slopes[:, None]).to(logits.dtype)


@cache
def _fused() -> Any:
    return torch.compile(_softmax, dynamic=True)


def run(
    hidden: torch.Tensor, matrix: torch.Tensor, targets: torch.Tensor, chunks: int, slopes: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    # No fp32 logits are stored, so a chunk can be larger. Each one adds to all of the matrix's gradient, which is slow.
    size = -(-len(hidden) // max(1, chunks // 8))
    learns, weight = slopes is not None and matrix.requires_grad, matrix.detach().to(hidden.dtype)
    matrix_grad = torch.zeros_like(matrix, dtype=torch.float32) if learns else None
    results, hidden_grads = [], []
    for part in (slice(start, start + size) for start in range(0, len(hidden), size)):
        rows = hidden[part].detach()
        result, slope = _fused()(rows @ weight.T, targets[part], None if slopes is None else slopes[part])
        results.append(result)
        if slope is not None:
            hidden_grads.append(slope @ weight)
        if matrix_grad is not None:
            matrix_grad += slope.T @ rows
    return torch.cat(results), torch.cat(hidden_grads) if hidden_grads else None, matrix_grad
