"""The chunked LM head through autograd: the reference, and the fallback for any layer, adapter, soft cap or device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from skylift.ops.compiling import compiled
from skylift.torch_compat import backward_retains_graph

CHUNK_LOGITS = 2**25  # 128 MiB in fp32
# The GPU's head stores no fp32 logits, so its chunks are this many times as large. Each adds to the whole weight's
# gradient, so fewer are faster.
CHUNKS_JOINED = 8


@dataclass(frozen=True)
class Head:
    """The model's own output layer, with any adapter, and the scale and soft cap that the model applies to it."""

    layer: nn.Module
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        return self.scale_and_cap(self.layer(hidden).float())

    def scale_and_cap(self, logits: Tensor) -> Tensor:
        if self.softcap:
            return torch.tanh(logits * (self.scale / self.softcap)) * self.softcap
        return logits if self.scale == 1.0 else logits * self.scale

    def chunks(self, rows: int) -> int:
        return max(1, -(-rows * self.vocabulary // CHUNK_LOGITS))


def logprobs(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    def chunk(rows: Tensor, labels: Tensor) -> Tensor:
        return head.logits(rows).log_softmax(dim=-1).gather(1, labels[:, None])[:, 0]

    return _in_chunks(chunk, head, hidden, targets)


def vocab_shard_stats(head: Head, hidden: Tensor, targets: Tensor, with_mean: bool) -> Tensor:
    """For a head that holds one shard of the vocabulary. `targets` [rows] count from the shard's first token.

    The result is [3, rows]: the log-sum-exp; the target's logit, or 0 if another shard has it; and, `with_mean`, the
    mean logit under the shard's softmax, which the entropy needs.
    """

    def chunk(rows: Tensor, labels: Tensor) -> Tensor:
        logits = head.layer(rows)
        stats = compiled(_shard_stats) if logits.is_cuda and len(logits) > 1 else _shard_stats
        return stats(logits, head, labels, with_mean)

    return _in_chunks(chunk, head, hidden, targets)


def _shard_stats(logits: Tensor, head: Head, labels: Tensor, with_mean: bool) -> Tensor:
    logits = head.scale_and_cap(logits.float())
    is_target = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    target_logit = logits.where(is_target, 0.0).sum(dim=-1)
    mean = (logits.softmax(dim=-1) * logits).sum(dim=-1) if with_mean else torch.zeros_like(target_logit)
    return torch.stack([logits.logsumexp(dim=-1), target_logit, mean])


def _in_chunks(chunk: Any, head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    chunks = head.chunks(len(hidden))
    pairs = zip(hidden.chunk(chunks), targets.chunk(chunks), strict=True)
    return torch.cat([checkpoint(chunk, rows, labels, use_reentrant=False) for rows, labels in pairs], dim=-1)


def summed_logprobs(head: Head, hidden: Tensor, targets: Tensor, row_weights: Tensor) -> Tensor:
    def chunk(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        buffer, labels, weights = logits.log_softmax(dim=-1), labels[:, None], weights[:, None]
        total = (buffer.gather(1, labels) * weights).sum()
        return total, buffer.exp_().mul_(-weights).scatter_add_(1, labels, weights)

    return summed_in_chunks(chunk, head, hidden, targets, row_weights)


def summed_in_chunks(chunk: Callable[..., tuple[Tensor, Tensor]], head: Head, hidden: Tensor, *more: Tensor) -> Tensor:
    """`chunk(logits, *more)` gives the sum over some rows, and that sum's gradient with respect to their logits."""

    def compute(hidden: Tensor, *parameters: Tensor) -> tuple[Tensor, list[Tensor]]:
        total, chunks = hidden.new_zeros((), dtype=torch.float32), head.chunks(len(hidden))
        hidden_grads: list[Tensor] = []
        totals: list[Tensor] = []  # the parameters' gradients so far
        for rows, *others in zip(*(x.chunk(chunks) for x in (hidden, *more)), strict=True):
            with torch.enable_grad():
                logits = head.logits(rows := rows.detach().requires_grad_())
            own, grad = chunk(logits.detach(), *others)
            total += own
            hidden_grad, *grads = torch.autograd.grad(logits, [rows, *parameters], grad, materialize_grads=True)
            del logits, grad
            hidden_grads.append(hidden_grad)
            totals = [a.add_(b) for a, b in zip(totals, grads, strict=True)] if totals else grads
        return total, [torch.cat(hidden_grads), *totals]

    return PrecomputedGradients.apply(compute, hidden, *(x for x in head.layer.parameters() if x.requires_grad))


class PrecomputedGradients(torch.autograd.Function):
    """Puts `compute(*inputs)` into the graph. That returns a scalar and, for each input, the scalar's gradient."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[..., tuple[Tensor, Any]], *inputs: Tensor) -> Tensor:
        total, ctx.grads = compute(*inputs)
        ctx.dtypes = [x.dtype for x in inputs]
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        if backward_retains_graph():  # A zero-bubble pipeline will call this again.
            return None, *(x if x is None else x * factor for x in ctx.grads)
        grads, ctx.grads = ctx.grads, None
        return None, *(_scaled(x, factor, dtype) for x, dtype in zip(grads, ctx.dtypes, strict=True))


def _scaled(grad: Tensor | None, factor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """In place or, where autograd would cast it next, in one pass with that cast."""
    if grad is None:
        return None
    return torch.mul(grad, factor, out=grad if grad.dtype == dtype else torch.empty_like(grad, dtype=dtype))
