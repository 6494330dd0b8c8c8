"""Context parallelism: the ranks that share a micro-batch each have some of its tokens, and meet in attention.

Ulysses (arXiv:2309.14509) trades tokens for heads by all-to-all. The ring passes keys and values round. With both,
Ulysses runs inside each stripe of the ring (arXiv:2405.07719).
"""

from dataclasses import dataclass, replace
from math import gcd

import torch

from skylift.distributed import ring_attention
from skylift.distributed.collectives import Axis
from skylift.ops.attention import attend
from skylift.ops.attention_plain import Scoring
from skylift.ops.forest import Forest
from skylift.ops.precision import compute_dtype


@dataclass(frozen=True)
class ContextAttention:
    ring: Axis
    ulysses: Axis

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, forest: Forest, scoring: Scoring
    ) -> torch.Tensor:
        """As `ops.attention.attend`, on this rank's tokens of `forest`."""
        if self.ulysses.size == 1:
            return self._on_stripe(query, key, value, forest, scoring)
        ranks, (tokens, heads, _) = self.ulysses.size, query.shape
        # Where the heads do not divide, the last one is repeated as filler. A key head goes to each rank that needs it.
        each, group = -(-heads // ranks), heads // key.shape[1]
        queries = torch.arange(each * ranks, device=query.device).clamp(max=heads - 1)
        keys = queries[:: gcd(each, group)] // group
        parts = [
            (x if len(index) == x.shape[1] else x.index_select(1, index)).unflatten(1, (ranks, -1)).transpose(0, 1)
            for x, index in ((query, queries), (key, keys), (value, keys))
        ]
        joined = torch.cat([x.flatten(2).to(compute_dtype(query)) for x in parts], dim=2)
        columns = self.ulysses.all_to_all(joined).flatten(0, 1).split([x.shape[2] * x.shape[3] for x in parts], dim=1)
        query, key, value = (column.unflatten(1, x.shape[2:]) for column, x in zip(columns, parts, strict=True))
        if scoring.sinks is not None:
            scoring = replace(scoring, sinks=self.ulysses.own(scoring.sinks[queries]))
        output = self._on_stripe(query, key, value, forest, scoring)
        return self.ulysses.all_to_all(output).unflatten(0, (ranks, tokens)).transpose(0, 1).flatten(1, 2)[:, :heads]

    def _on_stripe(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, forest: Forest, scoring: Scoring
    ) -> torch.Tensor:
        if self.ring.size == 1:
            return attend(query, key, value, forest, scoring)
        return ring_attention.attend(query, key, value, forest, scoring, self.ring)
