"""The fused LM head for CPUs. It goes through the vocabulary in blocks, each of which stays in the cache.

A block's softmax is taken against its own maximum while its logits are fresh. The gradient's matmuls then read it once
more, rescaled to the whole vocabulary.
"""

import torch
from torch import Tensor

from skylift.ops import matmul_cpu

_BLOCK = 31 * 64  # tokens. With a power of two, every row of logits would fall into the same cache sets.


def run(
    hidden: Tensor, weight: Tensor, targets: Tensor, chunks: int, grad: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    size, blocks = -(-len(hidden) // chunks), weight.detach().to(hidden.dtype).split(_BLOCK)
    result = hidden.new_empty(len(hidden), dtype=torch.float32)
    hidden_grad = None if grad is None else torch.zeros_like(hidden, dtype=torch.float32)
    weight_grad = torch.empty_like(weight) if grad is not None and weight.requires_grad else None
    for start in range(0, len(hidden), size):
        part = slice(start, start + size)
        rows, labels = hidden[part], targets[part, None]
        # The target's column in each block, which is any column in the blocks that do not hold it.
        columns = [(labels - number * _BLOCK).clamp(0, len(block) - 1) for number, block in enumerate(blocks)]
        stats, exponentials = [], []
        for block, column in zip(blocks, columns, strict=True):
            logits = matmul_cpu.linear(rows, block).float()
            target, top = logits.gather(1, column), logits.amax(dim=1, keepdim=True)
            # The clamps keep out denormal numbers, which are slow to multiply.
            stats.append(torch.cat([target, top, logits.sub_(top).clamp_(min=-30.0).exp_().sum(1, keepdim=True)], 1))
            if grad is not None:
                exponentials.append(logits.to(hidden.dtype))
        targets_in, tops, sums = torch.stack(stats, dim=2).unbind(1)  # each [rows, blocks]
        top, owner = tops.amax(dim=1, keepdim=True), labels // _BLOCK
        scales = (tops - top).clamp_(min=-30.0).exp_()
        total = (scales * sums).sum(dim=1, keepdim=True)
        logprobs = targets_in.gather(1, owner) - top - total.log()
        result[part] = logprobs[:, 0]
        if grad is None or hidden_grad is None:
            continue
        factors = (scales * (-grad[part, None] / total)).to(hidden.dtype).split(1, dim=1)
        at_target = (-grad[part, None] * logprobs.expm1()).to(hidden.dtype)
        for number, (block, column, factor) in enumerate(zip(blocks, columns, factors, strict=True)):
            logits_grad = exponentials.pop(0).mul_(factor)
            logits_grad.scatter_(1, column, torch.where(owner == number, at_target, logits_grad.gather(1, column)))
            hidden_grad[part] += matmul_cpu.linear(logits_grad, block.T)
            if weight_grad is not None:
                target = weight_grad[number * _BLOCK : (number + 1) * _BLOCK]
                (target.add_ if start else target.copy_)(matmul_cpu.weight_gradient(logits_grad, rows))
    return result, None if hidden_grad is None else hidden_grad.to(hidden.dtype), weight_grad
