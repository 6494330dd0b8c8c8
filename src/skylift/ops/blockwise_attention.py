"""Blockwise attention: the score matrix is computed in blocks, which are merged by their log-sum-exp (online softmax).

A forest's mask splits into square causal blocks and unmasked ones. So does the mask between two ranks of a ring that
each hold every N-th token. Given the merged output and log-sum-exp, a flash kernel's backward returns each block's
exact part of the gradient.

A bidirectional span adds the triangle above the diagonal. With its tokens in reverse order that is a causal block too,
so no kernel needs a mask of another kind.

Shapes: `q`, `output` and `grad` are [queries, heads, dim], `k` and `v` [keys, KV heads, dim], `lse` [queries, heads].
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skylift.ops.attention_reference import QUERY_CHUNK, AttentionParams, scores
from skylift.ops.forest import Forest, Segment

MAX_BLOCKS = 1024  # in one call of Ascend's kernel
_MASKED = -1e30  # Finite, so that a query that sees no key of a block gets no weight from it, and no NaN.


@dataclass(frozen=True)
class Block:
    """The work of one kernel call."""

    rows: slice | Tensor  # its queries
    columns: slice | Tensor  # its keys
    mask: Any  # in the form that the kernel takes
    is_first: bool = False  # no earlier block has these queries or keys, so results may be written and not added

    def covers(self, q: Tensor, k: Tensor) -> bool:
        """Whether it has every query and every key, each once and in order."""
        sides = (self.rows, q), (self.columns, k)
        return all(isinstance(span, slice) and span.stop - span.start == len(x) for span, x in sides)


@dataclass(frozen=True)
class VarlenMask:
    """The sequences of one call of a varlen kernel."""

    cu_seqlens_q: Tensor  # [sequences + 1] int32 running totals, from 0
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    causal: bool
    keys_per_query: float  # on average, without those that are masked

    @property
    def lengths(self) -> tuple[Tensor, Tensor, int, int]:
        return self.cu_seqlens_q, self.cu_seqlens_k, self.max_seqlen_q, self.max_seqlen_k


@dataclass(frozen=True, eq=False)
class BlockGroup:
    """(queries, keys) blocks that share no query and no key, so that one varlen call can compute them all."""

    blocks: list[tuple[slice, slice]]
    causal: bool
    _cache: dict[torch.device, Block] = field(default_factory=dict)

    def varlen(self, device: torch.device) -> Block:
        """The group as one call, whose mask is a `VarlenMask`."""
        if device not in self._cache:
            sides = list(zip(*self.blocks, strict=True))
            queries, keys = ([span.stop - span.start for span in side] for side in sides)
            ends = torch.tensor([[0, *accumulate(queries)], [0, *accumulate(keys)]], dtype=torch.int32)
            ends = ends.to(device, non_blocking=True)
            scores = sum(rows * columns for rows, columns in zip(queries, keys, strict=True)) / (1 + self.causal)
            mask = VarlenMask(ends[0], ends[1], max(queries), max(keys), self.causal, scores / sum(queries))
            self._cache[device] = Block(_joined(sides[0], device), _joined(sides[1], device), mask)
        return self._cache[device]


def _joined(spans: Sequence[slice], device: torch.device) -> slice | Tensor:
    """One slice if the spans adjoin, since that copies nothing. Otherwise their indices."""
    if all(before.stop == after.start for before, after in pairwise(spans)):
        return slice(spans[0].start, spans[-1].stop)
    return torch.cat([torch.arange(x.start, x.stop) for x in spans]).to(device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class BlockSchedule:
    """The blocks in which one rank's queries see one rank's keys. The causal blocks come first."""

    forest: Forest
    groups: list[BlockGroup]
    query_positions: Tensor
    key_positions: Tensor
    is_whole: bool  # whether one rank has all the tokens, so that the causal blocks cover each exactly once
    lookahead: "Lookahead | None" = None

    def blocks(self) -> Iterator[tuple[slice, slice, bool]]:
        return ((rows, columns, group.causal) for group in self.groups for rows, columns in group.blocks)


@dataclass(frozen=True, eq=False)
class Lookahead:
    """What queries in bidirectional spans see after themselves: plain causal attention of `rows` on `columns`."""

    rows: Tensor
    columns: Tensor
    schedule: BlockSchedule
    _cache: dict[torch.device, Block] = field(default_factory=dict)

    @classmethod
    def of(cls, forest: Forest, queries: np.ndarray, keys: np.ndarray) -> "Lookahead | None":
        """`queries` and `keys` list tokens of the forest in ascending order, and with one stride inside a span."""
        rows, columns = [], []
        for span in forest.bidirectional:
            first_key, key_end = np.searchsorted(keys, span)
            if key_end > first_key:
                first_query, query_end = np.searchsorted(queries, [span[0], keys[key_end - 1]])
                if query_end > first_query:
                    rows.append(torch.arange(query_end - 1, first_query - 1, -1))
                    columns.append(key_end - 1 - torch.arange(query_end - first_query))
        if not rows:
            return None
        packed = Forest([Segment(*bounds) for bounds in pairwise([0, *accumulate(map(len, rows))])])
        return cls(torch.cat(rows), torch.cat(columns), block_schedule(packed))

    def block(self, device: torch.device) -> Block:
        if device not in self._cache:
            rows, columns = (x.to(device, non_blocking=True) for x in (self.rows, self.columns))
            self._cache[device] = Block(rows, columns, None)
        return self._cache[device]


@lru_cache(maxsize=256)
def block_schedule(forest: Forest, ranks: int = 1, query_rank: int = 0, key_rank: int = 0) -> BlockSchedule:
    """Token t of the forest is on rank t mod `ranks`. The blocks index each rank's own tokens."""

    def tokens_before(token: int, rank: int) -> int:
        return (token - rank + ranks - 1) // ranks

    # Level 0 has each segment's causal block. Level d has the blocks in which a segment at depth d is seen by its
    # descendants. Blocks of one level never overlap.
    levels: dict[int, list[tuple[slice, slice]]] = defaultdict(list)
    depths: list[int] = []
    for segment, subtree_end in zip(forest.segments, forest.subtree_ends, strict=True):
        depths.append(1 if segment.parent < 0 else depths[segment.parent] + 1)
        key_start, key_end = tokens_before(segment.start, key_rank), tokens_before(segment.end, key_rank)
        query_end, descendants_end = tokens_before(segment.end, query_rank), tokens_before(subtree_end, query_rank)
        query_start = key_start + (key_rank > query_rank)  # the first query that sees the first key
        if query_end > query_start:
            levels[0].append((slice(query_start, query_end), slice(key_start, key_start + query_end - query_start)))
        if descendants_end > query_end and key_end > key_start:
            levels[depths[-1]].append((slice(query_end, descendants_end), slice(key_start, key_end)))
    positions = torch.from_numpy(forest.positions())
    of_queries, of_keys = positions[query_rank::ranks], positions[key_rank::ranks].contiguous()
    lookahead = Lookahead.of(forest, *(np.arange(rank, forest.tokens, ranks) for rank in (query_rank, key_rank)))
    return BlockSchedule(forest, _in_groups(levels), of_queries, of_keys, ranks == 1, lookahead)


@lru_cache(maxsize=8)
def partial_schedule(forest: Forest, has_queries: tuple[bool, ...]) -> BlockSchedule:
    """Every token has a key, and only those of some segments have a query, as in a prefill after a cached prefix."""
    asks = np.repeat(has_queries, [len(segment) for segment in forest.segments])
    before = [0, *asks.cumsum().tolist()]  # how many queries come before each token
    levels: dict[int, list[tuple[slice, slice]]] = defaultdict(list)  # as in `block_schedule`
    depths: list[int] = []
    for segment, subtree_end in zip(forest.segments, forest.subtree_ends, strict=True):
        depths.append(1 if segment.parent < 0 else depths[segment.parent] + 1)
        for level, (start, end) in ((0, (segment.start, segment.end)), (depths[-1], (segment.end, subtree_end))):
            if before[end] > before[start]:
                levels[level].append((slice(before[start], before[end]), slice(segment.start, segment.end)))
    positions = torch.from_numpy(forest.positions())
    lookahead = Lookahead.of(forest, np.flatnonzero(asks), np.arange(forest.tokens))
    return BlockSchedule(forest, _in_groups(levels), positions[asks], positions, False, lookahead)


def _in_groups(levels: dict[int, list[tuple[slice, slice]]]) -> list[BlockGroup]:
    return [
        BlockGroup(blocks[start : start + MAX_BLOCKS], causal=level == 0)
        for level, blocks in sorted(levels.items())
        for start in range(0, len(blocks), MAX_BLOCKS)
    ]


@dataclass(frozen=True)
class OnlineSoftmax:
    """The attention output and log-sum-exp over the blocks so far, in fp32."""

    output: Tensor
    lse: Tensor

    @classmethod
    def empty(cls, q: Tensor) -> "OnlineSoftmax":
        output = q.new_zeros(q.shape, dtype=torch.float32)
        return cls(output, output.new_full(q.shape[:2], -torch.inf))

    def add(self, block: Block, block_output: Tensor, block_lse: Tensor) -> None:
        if block.is_first:
            self.output[block.rows], self.lse[block.rows] = block_output, block_lse
            return
        output, lse = self.output[block.rows], self.lse[block.rows]
        output.lerp_(block_output.float(), torch.sigmoid(block_lse - lse)[..., None])
        if not isinstance(block.rows, slice):  # Indexing by a tensor has made a copy.
            self.output[block.rows] = output
        self.lse[block.rows] = torch.logaddexp(lse, block_lse)

    def finished(self, sinks: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The final (output, lse). Attention sinks count as one more block, whose value is zero."""
        if sinks is None:
            return self.output.to(dtype), self.lse
        output = self.output.mul_(torch.sigmoid(self.lse - sinks)[..., None])
        return output.to(dtype), torch.logaddexp(self.lse, sinks.float())


def sink_gradient(sinks: Tensor | None, grad: Tensor, output: Tensor, lse: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    return -(torch.exp(sinks - lse) * (grad.float() * output).sum(-1)).sum(0).to(sinks.dtype)


@dataclass(frozen=True)
class BlockKernel:
    """Blockwise attention, from a device's kernels for a single block."""

    split: Callable[[BlockSchedule, AttentionParams, torch.device], Iterable[Block]]
    forward: Callable[..., Sequence[Tensor]]  # (q, k, v, mask, params) -> (output, lse)
    backward: Callable[..., Sequence[Tensor]]  # (grad, q, k, v, merged output, merged lse, mask, params) -> dq, dk, dv

    def attend(self, q: Tensor, k: Tensor, v: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
        """Attention over a whole forest on one rank, with autograd."""
        return _Attention.apply(q, k, v, params.sinks, self, block_schedule(forest), params)

    def output_and_lse(
        self, q: Tensor, k: Tensor, v: Tensor, schedule: BlockSchedule, params: AttentionParams
    ) -> Sequence[Tensor]:
        """The forward pass of `attend`."""
        if params.sinks is None and (block := self._only_block(q, k, schedule, params)):
            return self.forward(q, k, v, block.mask, params)
        softmax = OnlineSoftmax.empty(q)
        self.merge_into(softmax, q, k, v, schedule, params)
        return softmax.finished(params.sinks, q.dtype)

    def gradients(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        lse: Tensor,
        schedule: BlockSchedule,
        params: AttentionParams,
    ) -> Sequence[Tensor]:
        """The backward pass of `attend`: the gradients of q, k and v."""
        if block := self._only_block(q, k, schedule, params):
            return self.backward(grad, q, k, v, output, lse, block.mask, params)
        totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v)]
        self.add_gradients(totals, grad, q, k, v, output, lse, schedule, params)
        return [x.to(output.dtype) for x in totals]

    def _only_block(self, q: Tensor, k: Tensor, schedule: BlockSchedule, params: AttentionParams) -> Block | None:
        """The block, if one call does all the work, so that there is nothing to merge."""
        if schedule.lookahead:
            return None
        blocks = iter(self.split(schedule, params, q.device))
        return first if (first := next(blocks)).covers(q, k) and next(blocks, None) is None else None

    def merge_into(
        self, softmax: OnlineSoftmax, q: Tensor, k: Tensor, v: Tensor, schedule: BlockSchedule, params: AttentionParams
    ) -> None:
        for block in self.split(schedule, params, q.device):
            softmax.add(block, *self.forward(q[block.rows], k[block.columns], v[block.columns], block.mask, params))
        if ahead := schedule.lookahead:
            block, unlimited = ahead.block(q.device), replace(params, window=None, sinks=None)
            inputs = q[block.rows], k[block.columns], v[block.columns], ahead.schedule, unlimited
            softmax.add(block, *self.output_and_lse(*inputs))

    def add_gradients(
        self,
        totals: Sequence[Tensor],  # the fp32 gradients of q, k and v, to which this adds
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        lse: Tensor,
        schedule: BlockSchedule,
        params: AttentionParams,
    ) -> None:
        for block in self.split(schedule, params, q.device):
            rows, columns = block.rows, block.columns
            inputs = grad[rows], q[rows], k[columns], v[columns], output[rows], lse[rows], block.mask, params
            for total, index, part in zip(totals, (rows, columns, columns), self.backward(*inputs), strict=True):
                if block.is_first:
                    total[index] = part
                elif isinstance(index, slice):
                    total[index].add_(part)
                else:
                    total.index_add_(0, index, part.float())
        if ahead := schedule.lookahead:
            block, unlimited = ahead.block(q.device), replace(params, window=None)
            rows, columns = block.rows, block.columns
            assert isinstance(rows, Tensor) and isinstance(columns, Tensor)
            inputs = grad[rows], q[rows], k[columns], v[columns], output[rows], lse[rows], ahead.schedule, unlimited
            for total, tokens, part in zip(totals, (rows, columns, columns), self.gradients(*inputs), strict=True):
                total.index_add_(0, tokens, part.float())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, kernel: BlockKernel, *options: Any) -> Tensor:
        output, lse = kernel.output_and_lse(q, k, v, *options)
        ctx.save_for_backward(q, k, v, output, lse, sinks)
        ctx.kernel, ctx.options = kernel, options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, output, lse, sinks = ctx.saved_tensors
        grads = ctx.kernel.gradients(grad.contiguous(), *qkv, output, lse, *ctx.options)
        return *grads, sink_gradient(sinks, grad, output, lse), None, None, None


def _split(schedule: BlockSchedule, params: AttentionParams, device: torch.device) -> Iterator[Block]:
    """Chunks of queries, each with only the keys in its window. The mask is [queries, keys], and True hides a key."""
    window = params.window or 2**62
    for queries, keys, _ in schedule.blocks():
        for start in range(queries.start, queries.stop, QUERY_CHUNK):
            rows = slice(start, min(start + QUERY_CHUNK, queries.stop))
            q_positions, k_positions = schedule.query_positions[rows], schedule.key_positions[keys]
            bounds = torch.stack([q_positions.min() - window, q_positions.max()])
            low, high = torch.searchsorted(k_positions, bounds, right=True).tolist()
            if high > low:
                distance = q_positions.to(device)[:, None] - k_positions[low:high].to(device)
                yield Block(rows, slice(keys.start + low, keys.start + high), (distance < 0) | (distance >= window))


def _forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, params: AttentionParams) -> Sequence[Tensor]:
    logits = scores(q, k, params).masked_fill(mask, _MASKED)
    output = torch.einsum("hgqk,khd->qhgd", logits.softmax(dim=-1).to(v.dtype), v)
    return output.flatten(1, 2), logits.logsumexp(dim=-1).flatten(0, 1).T


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor, mask: Tensor, params: AttentionParams
) -> Sequence[Tensor]:
    """FlashAttention's backward pass (arXiv:2205.14135, appendix B), written out."""
    heads = k.shape[1], q.shape[1] // k.shape[1]
    lse, delta = (x.T.unflatten(0, heads)[..., None] for x in (lse, (grad.float() * output).sum(-1)))
    logits, grad = scores(q, k, params), grad.unflatten(1, heads)
    probs = (logits.masked_fill(mask, _MASKED) - lse).exp()
    to_logits = probs * (torch.einsum("qhgd,khd->hgqk", grad, v) - delta)
    slope = params.scale * (1 - (logits / params.softcap).square()) if params.softcap else params.scale
    to_products = (to_logits * slope).to(q.dtype)
    return (
        torch.einsum("hgqk,khd->qhgd", to_products, k).flatten(1, 2),
        torch.einsum("hgqk,qhgd->khd", to_products, q.unflatten(1, heads)),
        torch.einsum("hgqk,qhgd->khd", probs.to(v.dtype), grad),
    )


REFERENCE = BlockKernel(_split, _forward, _backward)
