"""Attention in parts that are merged by their log-sum-exp, and the plain form of such a part.

A forest, or two stripes of one (every N-th token), comes apart into square causal blocks and unmasked ones. Given the
merged output and log-sum-exp, a flash kernel's backward returns each block's exact share of the gradient.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch

from skylift.ops.attention_plain import BLOCK, Scoring, scores
from skylift.ops.forest import Forest

MOST_BLOCKS = 1024  # in one call of Ascend's kernel
Rows = slice | torch.Tensor
_HIDDEN = -1e30  # finite, so that a query that sees nothing of a block gets no weight from it, and no NaN


@dataclass(frozen=True, eq=False)
class Wave:
    """Blocks of (queries, keys) in which no query and no key comes twice."""

    blocks: list[tuple[slice, slice]]
    causal: bool
    _packed: dict[torch.device, Any] = field(default_factory=dict)

    def packed(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, tuple[Any, ...]]:
        """For a varlen kernel: the queries' rows, the keys' rows, and (query ends, key ends, longest of each)."""
        if device not in self._packed:
            sides = [[torch.arange(x.start, x.stop) for x in side] for side in zip(*self.blocks, strict=True)]
            rows = [torch.cat(side).to(device, non_blocking=True) for side in sides]
            ends = torch.tensor([[0, *accumulate(map(len, side))] for side in sides], dtype=torch.int32)
            sizes = *ends.to(device, non_blocking=True), *(max(map(len, side)) for side in sides)
            self._packed[device] = *rows, sizes
        return self._packed[device]


@dataclass(frozen=True, eq=False)
class Pairing:
    """What the queries of one stripe see of the keys of another. The causal wave comes first."""

    waves: list[Wave]
    query_positions: torch.Tensor
    key_positions: torch.Tensor
    is_whole: bool  # if so the causal blocks cover every token once, and may be written in place of being added

    def blocks(self) -> Iterator[tuple[slice, slice, bool]]:
        return ((queries, keys, wave.causal) for wave in self.waves for queries, keys in wave.blocks)


@lru_cache(maxsize=256)
def pairing(forest: Forest, stripes: int = 1, asking: int = 0, asked: int = 0) -> Pairing:
    def before(place: int, stripe: int) -> int:
        return (place - stripe + stripes - 1) // stripes

    waves: dict[int, list[tuple[slice, slice]]] = defaultdict(list)
    depths: list[int] = []
    for segment, end in zip(forest.segments, forest.subtree_ends, strict=True):
        depths.append(1 if segment.parent < 0 else depths[segment.parent] + 1)
        first, last = before(segment.start, asked), before(segment.end, asking)
        seeing = first + (asked > asking)  # the first query that comes after that key
        if last > seeing:
            waves[0].append((slice(seeing, last), slice(first, first + last - seeing)))
        if before(end, asking) > last and before(segment.end, asked) > first:
            waves[depths[-1]].append((slice(last, before(end, asking)), slice(first, before(segment.end, asked))))
    positions = torch.from_numpy(forest.positions())
    ordered = [
        Wave(blocks[start : start + MOST_BLOCKS], depth == 0)
        for depth, blocks in sorted(waves.items())
        for start in range(0, len(blocks), MOST_BLOCKS)
    ]
    return Pairing(ordered, positions[asking::stripes], positions[asked::stripes].contiguous(), stripes == 1)


@dataclass(frozen=True)
class Merged:
    output: torch.Tensor  # [tokens, heads, dim] fp32
    lse: torch.Tensor  # [tokens, heads] fp32

    @classmethod
    def empty(cls, query: torch.Tensor) -> "Merged":
        output = query.new_zeros(query.shape, dtype=torch.float32)
        return cls(output, output.new_full(query.shape[:2], -torch.inf))

    def add(self, rows: Rows, part: torch.Tensor, part_lse: torch.Tensor) -> None:
        output, lse = self.output[rows], self.lse[rows]
        output.lerp_(part.float(), torch.sigmoid(part_lse - lse)[..., None])
        if not isinstance(rows, slice):
            self.output[rows] = output
        self.lse[rows] = torch.logaddexp(lse, part_lse)

    def finished(self, sinks: torch.Tensor | None, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """(output, lse). A sink is one more part, with no value."""
        if sinks is None:
            return self.output.to(dtype), self.lse
        output = self.output.mul_(torch.sigmoid(self.lse - sinks)[..., None])
        return output.to(dtype), torch.logaddexp(self.lse, sinks.float())


def sink_gradient(
    sinks: torch.Tensor | None, grad: torch.Tensor, output: torch.Tensor, lse: torch.Tensor
) -> torch.Tensor | None:
    if sinks is None:
        return None
    return -(torch.exp(sinks - lse) * (grad.float() * output).sum(-1)).sum(0).to(sinks.dtype)


def attend(form: Any, query: Any, key: Any, value: Any, forest: Forest, scoring: Scoring) -> torch.Tensor:
    """On all of `forest`, from the `merge_into` and `add_gradients` of the module `form`."""
    return _Attention.apply(query, key, value, scoring.sinks, form, pairing(forest), scoring)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, sinks: Any, form: Any, *rule: Any) -> torch.Tensor:
        merged = Merged.empty(query)
        form.merge_into(merged, query, key, value, *rule)
        output, lse = merged.finished(sinks, query.dtype)
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        ctx.form, ctx.rule = form, rule
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *inputs, output, lse, sinks = ctx.saved_tensors
        totals = tuple(x.new_zeros(x.shape, dtype=torch.float32) for x in inputs)
        ctx.form.add_gradients(totals, grad.contiguous(), *inputs, output, lse, *ctx.rule)
        return *(x.to(output.dtype) for x in totals), sink_gradient(sinks, grad, output, lse), None, None, None


def _small_blocks(pairing: Pairing, scoring: Scoring, device: torch.device) -> Iterator[tuple[slice, slice, Any]]:
    """(queries, keys, which keys each query does not see), for at most BLOCK queries at a time."""
    for queries, keys, _ in pairing.blocks():
        for start in range(queries.start, queries.stop, BLOCK):
            rows = slice(start, min(start + BLOCK, queries.stop))
            asking, asked = pairing.query_positions[rows], pairing.key_positions[keys]
            window = scoring.window or 2**62
            low, high = torch.searchsorted(asked, torch.stack([asking.min() - window, asking.max()]), right=True)
            if high > low:
                distance = asking.to(device)[:, None] - asked[low:high].to(device)
                yield rows, slice(keys.start + int(low), keys.start + int(high)), (distance < 0) | (distance >= window)


def merge_into(
    merged: Merged, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pairing: Pairing, scoring: Scoring
) -> None:
    for rows, seen, hidden in _small_blocks(pairing, scoring, query.device):
        logits = scores(query[rows], key[seen], scoring).masked_fill(hidden, _HIDDEN)
        part = torch.einsum("hgqk,khd->qhgd", logits.softmax(dim=-1).to(value.dtype), value[seen])
        merged.add(rows, part.flatten(1, 2), logits.logsumexp(dim=-1).flatten(0, 1).T)


def add_gradients(
    totals: tuple[torch.Tensor, ...],  # of the queries, keys and values, in fp32
    grad: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    lse: torch.Tensor,
    pairing: Pairing,
    scoring: Scoring,
) -> None:
    """Through autograd, on a stand-in for the loss whose gradient is that of the merged softmax."""
    groups = key.shape[1], query.shape[1] // key.shape[1]
    along = (grad.float() * output).sum(-1)
    for rows, seen, hidden in _small_blocks(pairing, scoring, query.device):
        inputs = [x.detach().requires_grad_() for x in (query[rows], key[seen], value[seen])]
        offset, shift = (x[rows].T.unflatten(0, groups)[..., None] for x in (lse, along))
        with torch.enable_grad():
            logits = scores(inputs[0], inputs[1], scoring).masked_fill(hidden, _HIDDEN)
            gains = torch.einsum("qhgd,khd->hgqk", grad[rows].unflatten(1, groups), inputs[2])
            parts = torch.autograd.grad(((logits - offset).exp() * (gains - shift)).sum(), inputs)
        for total, where, part in zip(totals, (rows, seen, seen), parts, strict=True):
            total[where].add_(part)
