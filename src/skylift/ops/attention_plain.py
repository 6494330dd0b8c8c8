"""Attention in plain torch: the reference, and the form for what no flash kernel does (soft caps, dropout).

Queries go in blocks, and each block is recomputed in the backward pass, so memory is linear in the length.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from skylift.ops.forest import Forest

BLOCK = 256


@dataclass(frozen=True)
class Scoring:
    """How dot products become attention weights."""

    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [heads] logits that take weight and give no value
    dropout: float = 0.0

    def within(self, length: int) -> "Scoring":
        """The same rule for paths of at most `length` tokens, without a window that would hide nothing."""
        return replace(self, window=None) if self.window is not None and self.window >= length else self


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, forest: Forest, scoring: Scoring
) -> torch.Tensor:
    lengths = [len(segment) for segment in forest.segments]
    starts = [segment.start for segment in forest.segments]
    keys, values = (dict(zip(starts, x.split(lengths), strict=True)) for x in (key, value))
    blocks = []
    for index, (segment, queries) in enumerate(zip(forest.segments, query.split(lengths), strict=True)):
        lineage = forest.lineage(index)
        path_keys, path_values = (torch.cat([x[member.start] for member in lineage]) for x in (keys, values))
        for number, block in enumerate(queries.split(BLOCK)):
            position = segment.position + number * BLOCK
            seen = slice(max(0, position + 1 - scoring.window) if scoring.window else 0, position + len(block))
            blocks.append(checkpoint(_block, block, path_keys[seen], path_values[seen], scoring, use_reentrant=False))
    return torch.cat(blocks)


def scores(query: torch.Tensor, key: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """[key heads, queries of each, queries, keys] in fp32, unmasked."""
    logits = torch.einsum("qhgd,khd->hgqk", query.unflatten(1, (key.shape[1], -1)), key).float() * scoring.scale
    return torch.tanh(logits / scoring.softcap) * scoring.softcap if scoring.softcap else logits


def _block(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """The last query sits at the last key."""
    queries, keys, key_heads = len(query), len(key), key.shape[1]
    places = torch.arange(keys, device=query.device)
    distance = places[keys - queries :, None] - places
    logits = scores(query, key, scoring).masked_fill(
        (distance < 0) | (distance >= (scoring.window or keys)), -torch.inf
    )
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(key_heads, -1, 1, 1).expand(-1, -1, queries, 1)
        logits = torch.cat([logits, sinks], dim=-1)
    weights = F.dropout(logits.softmax(dim=-1)[..., :keys], scoring.dropout)
    return torch.einsum("hgqk,khd->qhgd", weights.to(value.dtype), value).flatten(1, 2)
