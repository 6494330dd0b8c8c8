"""Attention in plain torch: the reference, and the fallback for what no flash kernel does (soft caps, dropout).

Queries are taken in chunks, each under activation checkpointing, so memory is linear in the sequence length.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from skylift.ops.forest import Forest

QUERY_CHUNK = 256


@dataclass(frozen=True)
class AttentionParams:
    scale: float
    window: int | None = None  # sliding window: a query sees this many keys, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads] attention sinks: logits that take part in the softmax but have no value
    dropout: float = 0.0

    def for_length(self, length: int) -> "AttentionParams":
        """Drop a window that would mask nothing in sequences of up to `length` tokens, so that more kernels apply."""
        return replace(self, window=None) if self.window is not None and self.window >= length else self


def attend(q: Tensor, k: Tensor, v: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
    lengths = [len(segment) for segment in forest.segments]
    keys, values = (dict(zip(forest.segments, x.split(lengths), strict=True)) for x in (k, v))
    outputs = []
    for index, (segment, queries) in enumerate(zip(forest.segments, q.split(lengths), strict=True)):
        lineage = forest.lineage(index)
        path_k, path_v = (torch.cat([x[member] for member in lineage]) for x in (keys, values))
        for number, chunk in enumerate(queries.split(QUERY_CHUNK)):
            position = segment.position + number * QUERY_CHUNK
            visible = slice(max(0, position + 1 - params.window) if params.window else 0, position + len(chunk))
            start = segment.start + number * QUERY_CHUNK
            reach = _last_visible(forest, start, start + len(chunk)) if forest.bidirectional else None
            chunk_k, chunk_v = path_k[visible], path_v[visible]
            if reach is not None:
                later = slice(start + len(chunk), start + int(reach.max()) + 1)
                chunk_k, chunk_v = torch.cat([chunk_k, k[later]]), torch.cat([chunk_v, v[later]])
            outputs.append(checkpoint(_attend_chunk, chunk, chunk_k, chunk_v, params, reach, use_reentrant=False))
    return torch.cat(outputs)


def _last_visible(forest: Forest, start: int, end: int) -> Tensor:
    """For each of the tokens `start:end`, the last token that it sees, counted from `start`."""
    last = torch.arange(end - start)
    for low, high in forest.bidirectional:
        last[max(low - start, 0) : max(high - start, 0)] = high - 1 - start
    return last


def scores(q: Tensor, k: Tensor, params: AttentionParams) -> Tensor:
    """The unmasked attention logits in fp32: [KV heads, query heads for each, queries, keys]."""
    logits = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k).float() * params.scale
    return torch.tanh(logits / params.softcap) * params.softcap if params.softcap else logits


def _attend_chunk(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, reach: Tensor | None) -> Tensor:
    """`reach` is the result of `_last_visible`, or None if the mask is causal. The last query sees the last key."""
    first = len(k) - (len(q) if reach is None else int(reach[-1]) + 1)  # the key of the first query
    keys, own = torch.arange(len(k), device=q.device) - first, torch.arange(len(q), device=q.device)[:, None]
    is_later = keys > (own if reach is None else reach.to(q.device)[:, None])
    logits = scores(q, k, params).masked_fill(is_later | (own - keys >= (params.window or len(k))), -torch.inf)
    if params.sinks is not None:
        sinks = params.sinks.float().view(k.shape[1], -1, 1, 1).expand(-1, -1, len(q), 1)
        logits = torch.cat([logits, sinks], dim=-1)
    weights = F.dropout(logits.softmax(dim=-1)[..., : len(k)], params.dropout)
    return torch.einsum("hgqk,khd->qhgd", weights.to(v.dtype), v).flatten(1, 2)
