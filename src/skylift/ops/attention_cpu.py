"""Forest attention from torch's CPU flash kernel.

Each segment is one causal call. A segment with children is one more call, unmasked, in which all its descendants
read its keys at once, so no key is ever copied.
"""

from typing import Any

import torch

from skylift.ops import stripes
from skylift.ops.attention_plain import Scoring
from skylift.ops.forest import Forest
from skylift.ops.stripes import Merged, Pairing

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def supports(query: torch.Tensor, scoring: Scoring) -> bool:
    return query.device.type == "cpu" and not (scoring.window or scoring.softcap or scoring.dropout)


supports_stripes = supports


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, forest: Forest, scoring: Scoring
) -> torch.Tensor:
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    return _Attention.apply(query, key, value, scoring.sinks, stripes.pairing(forest), scoring)


def _heads_first(x: torch.Tensor, rows: slice) -> torch.Tensor:
    return x[rows].transpose(0, 1)[None]


def _tokens_first(x: torch.Tensor) -> torch.Tensor:
    return x[0].transpose(0, 1)


def merge_into(
    merged: Merged,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pairing: Pairing,
    scoring: Scoring,
    fresh: bool = False,
) -> None:
    """With `fresh`, the causal blocks cover every token, and overwrite whatever is there."""
    for rows, seen, causal in pairing.blocks():
        inputs = _heads_first(query, rows), _heads_first(key, seen), _heads_first(value, seen)
        part, part_lse = map(_tokens_first, _flash(*inputs, 0.0, causal, scale=scoring.scale))
        if causal and fresh:
            merged.output[rows], merged.lse[rows] = part, part_lse
        else:
            merged.add(rows, part, part_lse)


def add_gradients(
    totals: tuple[torch.Tensor, ...],
    grad: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    lse: torch.Tensor,
    pairing: Pairing,
    scoring: Scoring,
    fresh: bool = False,
) -> None:
    for rows, seen, causal in pairing.blocks():
        inputs = (grad, rows), (query, rows), (key, seen), (value, seen), (output, rows), (lse, rows)
        parts = _flash_backward(*(_heads_first(*pair) for pair in inputs), 0.0, causal, scale=scoring.scale)
        for total, where, part in zip(totals, (rows, seen, seen), map(_tokens_first, parts), strict=True):
            if causal and fresh:
                total[where] = part
            else:
                total[where].add_(part)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
        pairing: Pairing,
        scoring: Scoring,
    ) -> torch.Tensor:
        merged = Merged(*(query.new_empty(shape, dtype=torch.float32) for shape in (query.shape, query.shape[:2])))
        merge_into(merged, query, key, value, pairing, scoring, fresh=True)
        output, lse = merged.finished(sinks, query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.pairing, ctx.scoring = pairing, scoring
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        grad = grad.contiguous()
        totals = tuple(torch.empty_like(x, dtype=torch.float32) for x in (query, key, value))
        add_gradients(totals, grad, query, key, value, output, lse, ctx.pairing, ctx.scoring, fresh=True)
        return *(x.to(query.dtype) for x in totals), stripes.sink_gradient(sinks, grad, output, lse), None, None
