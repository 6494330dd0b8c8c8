"""The head in chunks, through autograd: the reference, and the form for any layer, adapter, soft cap or device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**25  # 128 MiB in fp32


@dataclass(frozen=True)
class Head:
    """The model's own output layer, with whatever adapter it has, and what the model does to its result."""

    layer: nn.Module
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.finish(self.layer(hidden).float())

    def finish(self, logits: torch.Tensor) -> torch.Tensor:
        if self.softcap:
            return torch.tanh(logits * (self.scale / self.softcap)) * self.softcap
        return logits if self.scale == 1.0 else logits * self.scale

    def chunks(self, rows: int) -> int:
        return max(1, -(-rows * self.vocabulary // CHUNK_LOGITS))


def logprobs(head: Head, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    def chunk(rows: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return head.logits(rows).log_softmax(dim=-1).gather(1, wanted[:, None])[:, 0]

    return _in_chunks(chunk, head, hidden, targets)


def partial_logits(head: Head, hidden: torch.Tensor, targets: torch.Tensor, means: bool) -> torch.Tensor:
    """[3, rows] over part of the vocabulary: the log-sum-exp, the target's logit or 0, and the expected logit or 0."""

    def chunk(rows: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        logits = head.logits(rows)
        own = (wanted >= 0) & (wanted < logits.shape[1])
        chosen = logits.gather(1, (wanted * own)[:, None])[:, 0] * own
        expected = (logits.softmax(dim=-1) * logits).sum(dim=-1) if means else torch.zeros_like(chosen)
        return torch.stack([logits.logsumexp(dim=-1), chosen, expected])

    return _in_chunks(chunk, head, hidden, targets)


def _in_chunks(chunk: Any, head: Head, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    count = head.chunks(len(hidden))
    pairs = zip(hidden.chunk(count), targets.chunk(count), strict=True)
    return torch.cat([checkpoint(chunk, rows, wanted, use_reentrant=False) for rows, wanted in pairs], dim=-1)


def summed_logprobs(head: Head, hidden: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    parameters = [parameter for parameter in head.layer.parameters() if parameter.requires_grad]
    return _SummedLogprobs.apply(head, targets, weights, hidden, *parameters)


class _SummedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: Head, targets: torch.Tensor, weights: torch.Tensor, hidden: torch.Tensor, *parameters: Any
    ) -> torch.Tensor:
        total = weights.new_zeros(())
        hidden_grads = []
        parameter_grads: list[torch.Tensor] = []
        count = head.chunks(len(hidden))
        for rows, wanted, weight in zip(*(x.chunk(count) for x in (hidden, targets, weights)), strict=True):
            rows, wanted, weight = rows.detach().requires_grad_(), wanted[:, None], weight[:, None]
            with torch.enable_grad():
                logits = head.logits(rows)
            slope = logits.log_softmax(dim=-1)
            total += (slope.gather(1, wanted) * weight).sum()
            slope.exp_().mul_(-weight).scatter_add_(1, wanted, weight)
            hidden_grad, *grads = torch.autograd.grad(logits, [rows, *parameters], slope, materialize_grads=True)
            del logits, slope
            hidden_grads.append(hidden_grad)
            parameter_grads = (
                [a.add_(b) for a, b in zip(parameter_grads, grads, strict=True)] if parameter_grads else grads
            )
        ctx.grads = [torch.cat(hidden_grads), *parameter_grads]
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, *scaled_gradients(ctx, grad)


def scaled_gradients(ctx: Any, factor: torch.Tensor) -> list[torch.Tensor | None]:
    """`ctx.grads` times `factor`: in place, unless the graph is kept, as a zero-bubble pipeline does."""
    if torch._C._autograd._get_current_graph_task_keep_graph():
        return [each if each is None else each * factor for each in ctx.grads]
    grads, ctx.grads = ctx.grads, None
    return [each if each is None else each.mul_(factor) for each in grads]
