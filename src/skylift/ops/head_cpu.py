"""A plain linear head in fp32 on the CPU, in one reused buffer.

The buffer's rows are padded: vocabularies are often a multiple of 1,024, which puts every row of logits in the same
cache sets and slows the matmul that writes them by a quarter. The softmax is done in place, and its division moves
to the narrow side of the gradient's matmuls.
"""

import torch

_ROW_PADDING = 80


def run(
    hidden: torch.Tensor, matrix: torch.Tensor, targets: torch.Tensor, chunks: int, slopes: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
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
