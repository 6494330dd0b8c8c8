"""Context parallelism: each rank holds some of a micro-batch's tokens, and the ranks communicate in attention.

Ulysses (arXiv:2309.14509) trades tokens for heads by all-to-all. Ring attention (arXiv:2310.01889) passes keys and
values from rank to rank while it computes. With both, Ulysses runs inside each position of the ring (arXiv:2405.07719).

The ring takes tokens round-robin, as in striped attention (arXiv:2311.09431): token t is on rank t mod N. Each rank
then has an even share of every document's causal work, no document needs padding, and a shared prefix stays shared.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

import torch
from torch import Tensor

from skylift.distributed.collectives import Axis
from skylift.ops import attention, blockwise_attention
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest
from skylift.ops.precision import compute_dtype, no_autocast


@dataclass(frozen=True)
class ContextAttention:
    ring: Axis
    ulysses: Axis

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
        """Like `ops.attention.attend`, but the tensors [tokens, heads, head_dim] hold only this rank's tokens."""
        if self.ulysses.size == 1:
            return self._attend(query, key, value, forest, params)
        ranks, (tokens, heads, _) = self.ulysses.size, query.shape
        # If the heads do not divide, the last is repeated as padding. A KV head goes to each rank that uses it.
        heads_per_rank, group = -(-heads // ranks), heads // key.shape[1]
        query_heads = torch.arange(heads_per_rank * ranks, device=query.device).clamp(max=heads - 1)
        kv_heads = query_heads[:: gcd(heads_per_rank, group)] // group
        parts = [  # each [ranks, tokens, heads of that rank, head_dim]
            (x if len(index) == x.shape[1] else x.index_select(1, index)).unflatten(1, (ranks, -1)).transpose(0, 1)
            for x, index in ((query, query_heads), (key, kv_heads), (value, kv_heads))
        ]
        joined = torch.cat([x.flatten(2).to(compute_dtype(query)) for x in parts], dim=2)
        columns = self.ulysses.all_to_all(joined).flatten(0, 1).split([x.shape[2] * x.shape[3] for x in parts], dim=1)
        query, key, value = (column.unflatten(1, x.shape[2:]) for column, x in zip(columns, parts, strict=True))
        if params.sinks is not None:
            params = replace(params, sinks=self.ulysses.local_chunk(params.sinks[query_heads]))
        output = self._attend(query, key, value, forest, params)
        return self.ulysses.all_to_all(output).unflatten(0, (ranks, tokens)).transpose(0, 1).flatten(1, 2)[:, :heads]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
        if self.ring.size == 1:
            return attention.attend(query, key, value, forest, params)
        dtype, head_dim = compute_dtype(query), value.shape[-1]
        query, key, value = attention.pad_head_dims(query.to(dtype), key.to(dtype), value.to(dtype))
        kv, params = torch.stack([key, value]), params.for_length(forest.longest_path)
        return _RingAttention.apply(query.contiguous(), kv, params.sinks, forest, params, self.ring)[..., :head_dim]


def _ring_steps(kv: Tensor, forest: Forest, axis: Axis) -> Iterator[tuple[Tensor, blockwise_attention.BlockSchedule]]:
    """Yield each rank's keys and values [2, tokens, heads, head_dim], this rank's first, while the next ones arrive."""
    for step in range(axis.size):
        next_kv = axis.ring_shift(kv) if step + 1 < axis.size else None
        yield kv, blockwise_attention.block_schedule(forest, axis.size, axis.index, (axis.index - step) % axis.size)
        kv = next_kv() if next_kv else kv


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, kv: Tensor, sinks: Tensor | None, forest: Forest, params: AttentionParams, axis: Axis
    ) -> Tensor:
        kernel = attention.select_block_kernel(query, params)
        merged = blockwise_attention.OnlineSoftmax.empty(query)
        with no_autocast(query):
            for block, pairing in _ring_steps(kv, forest, axis):
                kernel.merge_into(merged, query, block[0], block[1], pairing, params)
        output, lse = merged.finished(sinks, query.dtype)
        ctx.save_for_backward(query, kv, sinks, output, lse)
        ctx.arguments = kernel, forest, params, axis
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient of a rank's keys and values follows them round the ring, and is back after the last step."""
        query, kv, sinks, output, lse = ctx.saved_tensors
        kernel, forest, params, axis = ctx.arguments
        grad, query_grad = grad.contiguous(), torch.zeros_like(query, dtype=torch.float32)
        incoming: Any = None
        for block, pairing in _ring_steps(kv, forest, axis):
            kv_grad = torch.zeros_like(kv, dtype=torch.float32)
            kernel.add_gradients((query_grad, *kv_grad), grad, query, block[0], block[1], output, lse, pairing, params)
            incoming = axis.ring_shift(kv_grad.add_(incoming()) if incoming else kv_grad)
        sink_grad = blockwise_attention.sink_gradient(sinks, grad, output, lse)
        return query_grad.to(query.dtype), incoming().to(kv.dtype), sink_grad, None, None, None
