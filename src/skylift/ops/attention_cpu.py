"""Forest attention from torch's CPU flash kernel.

Each segment is one causal call. A segment with children is one more call, unmasked, in which all its descendants
read its keys at once, so no key is ever copied. A query's parts are merged by their log-sum-exp, and so is a sink.
Given the merged output and log-sum-exp, the kernel's backward returns each part's exact share of the gradient.
"""

from collections.abc import Iterator
from typing import Any

import torch

from skylift.ops.attention_plain import Scoring
from skylift.ops.forest import Forest

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def supports(query: torch.Tensor, scoring: Scoring) -> bool:
    return query.device.type == "cpu" and not (scoring.window or scoring.softcap or scoring.dropout)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, forest: Forest, scoring: Scoring
) -> torch.Tensor:
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    return _Attention.apply(query, key, value, scoring.sinks, forest, scoring.scale)


def _parts(forest: Forest) -> Iterator[tuple[slice, slice, bool]]:
    """(queries, keys, causal) for each call. The causal calls come first, and cover every token once."""
    for segment in forest.segments:
        yield slice(segment.start, segment.end), slice(segment.start, segment.end), True
    for segment, end in zip(forest.segments, forest.subtree_ends, strict=True):
        if end > segment.end:
            yield slice(segment.end, end), slice(segment.start, segment.end), False


def _heads_first(x: torch.Tensor, rows: slice) -> torch.Tensor:
    return x[rows].transpose(0, 1)[None]


def _tokens_first(x: torch.Tensor) -> torch.Tensor:
    return x[0].transpose(0, 1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
        forest: Forest,
        scale: float,
    ) -> torch.Tensor:
        output = query.new_empty(query.shape, dtype=torch.float32)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        for rows, seen, causal in _parts(forest):
            inputs = _heads_first(query, rows), _heads_first(key, seen), _heads_first(value, seen)
            part, part_lse = map(_tokens_first, _flash(*inputs, 0.0, causal, scale=scale))
            if causal:
                output[rows], lse[rows] = part, part_lse
            else:
                output[rows].lerp_(part.float(), torch.sigmoid(part_lse - lse[rows])[..., None])
                lse[rows] = torch.logaddexp(lse[rows], part_lse)
        if sinks is not None:
            output *= torch.sigmoid(lse - sinks)[..., None]
            lse = torch.logaddexp(lse, sinks.float())
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.forest, ctx.scale = forest, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        grad = grad.contiguous()
        totals = [torch.empty_like(x, dtype=torch.float32) for x in (query, key, value)]
        for rows, seen, causal in _parts(ctx.forest):
            inputs = (grad, rows), (query, rows), (key, seen), (value, seen), (output, rows), (lse, rows)
            parts = _flash_backward(*(_heads_first(*pair) for pair in inputs), 0.0, causal, scale=ctx.scale)
            for total, where, part in zip(totals, (rows, seen, seen), map(_tokens_first, parts), strict=True):
                if causal:
                    total[where] = part
                else:
                    total[where].add_(part)
        grad_sinks = None
        if sinks is not None:
            grad_sinks = -(torch.exp(sinks - lse) * (grad.float() * output).sum(-1)).sum(0).to(sinks.dtype)
        return *(total.to(query.dtype) for total in totals), grad_sinks, None, None
