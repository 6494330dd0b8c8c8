"""Blockwise attention: the score matrix is computed in blocks, which are merged by their log-sum-exp (online softmax).

A forest's mask splits into square causal blocks and unmasked ones. So does the mask between two ranks of a ring that
each hold every N-th token. Given the merged output and log-sum-exp, a flash kernel's backward returns each block's
exact part of the gradient.

Shapes: `q`, `output` and `grad` are [queries, heads, dim], `k` and `v` [keys, KV heads, dim], `lse` [queries, heads].
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from skylift.ops.attention_reference import QUERY_CHUNK, AttentionParams, scores
from skylift.ops.forest import Forest

MAX_BLOCKS = 1024  # in one call of Ascend's kernel
_MASKED = -1e30  # Finite, so that a query that sees no key of a block gets no weight from it, and no NaN.


@dataclass(frozen=True)
class Block:
    """The work of one kernel call."""

    rows: slice | Tensor  # its queries
    columns: slice | Tensor  # its keys
    mask: Any  # in the form that the kernel takes
    is_first: bool = False  # no earlier block has these queries or keys, so results may be written and not added


@dataclass(frozen=True, eq=False)
class BlockGroup:
    """(queries, keys) blocks that share no query and no key, so that one varlen call can compute them all."""

    blocks: list[tuple[slice, slice]]
    causal: bool
    _cache: dict[torch.device, Block] = field(default_factory=dict)

    def varlen(self, device: torch.device) -> Block:
        """The group as one call. Its mask is (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal)."""
        if device not in self._cache:
            sides = [[torch.arange(x.start, x.stop) for x in side] for side in zip(*self.blocks, strict=True)]
            rows, columns = (torch.cat(side).to(device, non_blocking=True) for side in sides)
            cu_seqlens = torch.tensor([[0, *accumulate(map(len, side))] for side in sides], dtype=torch.int32)
            mask = *cu_seqlens.to(device, non_blocking=True), *(max(map(len, side)) for side in sides), self.causal
            self._cache[device] = Block(rows, columns, mask)
        return self._cache[device]


@dataclass(frozen=True, eq=False)
class BlockSchedule:
    """The blocks in which one rank's queries see one rank's keys. The causal blocks come first."""

    groups: list[BlockGroup]
    query_positions: Tensor
    key_positions: Tensor
    is_whole: bool  # whether one rank has all the tokens, so that the causal blocks cover each exactly once

    def blocks(self) -> Iterator[tuple[slice, slice, bool]]:
        return ((rows, columns, group.causal) for group in self.groups for rows, columns in group.blocks)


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
    groups = [
        BlockGroup(blocks[start : start + MAX_BLOCKS], causal=level == 0)
        for level, blocks in sorted(levels.items())
        for start in range(0, len(blocks), MAX_BLOCKS)
    ]
    positions = torch.from_numpy(forest.positions())
    return BlockSchedule(groups, positions[query_rank::ranks], positions[key_rank::ranks].contiguous(), ranks == 1)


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

    split: Callable[[BlockSchedule, AttentionParams, torch.device], Iterator[Block]]
    forward: Callable[..., Sequence[Tensor]]  # (q, k, v, mask, params) -> (output, lse)
    backward: Callable[..., Sequence[Tensor]]  # (grad, q, k, v, merged output, merged lse, mask, params) -> dq, dk, dv

    def attend(self, q: Tensor, k: Tensor, v: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
        """Attention over a whole forest on one rank, with autograd."""
        return _Attention.apply(q, k, v, params.sinks, self, block_schedule(forest), params)

    def merge_into(
        self, softmax: OnlineSoftmax, q: Tensor, k: Tensor, v: Tensor, schedule: BlockSchedule, params: AttentionParams
    ) -> None:
        for block in self.split(schedule, params, q.device):
            softmax.add(block, *self.forward(q[block.rows], k[block.columns], v[block.columns], block.mask, params))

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


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, kernel: BlockKernel, *options: Any) -> Tensor:
        softmax = OnlineSoftmax.empty(q)
        kernel.merge_into(softmax, q, k, v, *options)
        output, lse = softmax.finished(sinks, q.dtype)
        ctx.save_for_backward(q, k, v, output, lse, sinks)
        ctx.kernel, ctx.options = kernel, options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, output, lse, sinks = ctx.saved_tensors
        totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in qkv]
        ctx.kernel.add_gradients(totals, grad.contiguous(), *qkv, output, lse, *ctx.options)
        return *(x.to(output.dtype) for x in totals), sink_gradient(sinks, grad, output, lse), None, None, None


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
    """FlashAttention's backward, by autograd on a surrogate loss that has the gradient of the merged softmax."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    heads = k.shape[1], q.shape[1] // k.shape[1]
    lse, delta = (x.T.unflatten(0, heads)[..., None] for x in (lse, (grad.float() * output).sum(-1)))
    with torch.enable_grad():
        probs = (scores(q, k, params).masked_fill(mask, _MASKED) - lse).exp()
        grad_probs = torch.einsum("qhgd,khd->hgqk", grad.unflatten(1, heads), v)
        return torch.autograd.grad((probs * (grad_probs - delta)).sum(), (q, k, v))


REFERENCE = BlockKernel(_split, _forward, _backward)
