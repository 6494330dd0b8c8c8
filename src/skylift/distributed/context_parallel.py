"""Context parallelism: each rank holds some of a micro-batch's tokens, and the ranks communicate in attention.

Ulysses (arXiv:2309.14509) trades tokens for heads by all-to-all. Ring attention (arXiv:2310.01889) passes keys and
values from rank to rank while it computes. With both, Ulysses runs inside each position of the ring (arXiv:2405.07719).

The ring takes tokens round-robin, as in striped attention (arXiv:2311.09431): token t is on rank t mod N. Each rank
then has an even share of every document's causal work, no document needs padding, and a shared prefix stays shared.

A recurrent layer trades tokens for heads over all the ranks, in every mode. Sparse attention all-gathers its keys, of
which a token has one for all heads.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

import torch
from torch import Tensor

from skylift.distributed.collectives import Axis
from skylift.ops import attention, blockwise_attention, recurrent, sparse_attention
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest
from skylift.ops.precision import compute_dtype, no_autocast
from skylift.ops.recurrent import Mixer, Recurrence
from skylift.ops.sparse_attention import Index, SparseParams


@dataclass(frozen=True)
class ContextAttention:
    ring: Axis
    ulysses: Axis
    both: Axis  # all of their ranks, with the ring outermost

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
        """Like `ops.attention.attend`, but the tensors [tokens, heads, head_dim] hold only this rank's tokens."""
        if self.ulysses.size == 1:
            return self._attend(query, key, value, forest, params)
        ranks, (tokens, heads, _) = self.ulysses.size, query.shape
        query_heads, kv_heads = _deal_heads(heads, key.shape[1], ranks, query.device)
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

    def mix(self, x: Tensor, mixer: Mixer, forest: Forest) -> Tensor:
        """Like `ops.recurrent.mix`. Each rank runs every token through its share of the heads, or of the channels."""
        ranks, own, recurrence = self.both.size, self.both.index, mixer.recurrence
        if recurrence is None:
            heads, channels = x.shape[1], _deal_heads(x.shape[1], 1, ranks, x.device)[0].view(ranks, -1)
        else:
            heads = recurrence.strength.shape[1]
            channels, recurrence = self._own_heads(recurrence, x.shape[1])
        bias = None if mixer.bias is None else mixer.bias[channels[own]]
        mixer = Mixer(mixer.weight[channels[own]], bias, recurrence)
        output = recurrent.mix(self._to_heads(x.to(compute_dtype(x)), channels), mixer, forest)
        by_rank = output.unflatten(0, (-1, self.ring.size)).transpose(0, 1).flatten(0, 1)
        output = self.both.all_to_all(by_rank).unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1)
        return output.unflatten(1, (-(-heads // ranks) * ranks, -1))[:, :heads].flatten(1)

    def _own_heads(self, recurrence: Recurrence, width: int) -> tuple[Tensor, Recurrence]:
        """Which of the `width` channels each rank takes, and the recurrence of this rank's heads over every token."""
        ranks, device = self.both.size, recurrence.strength.device
        dealt = _deal_heads(recurrence.strength.shape[1], recurrence.key_heads, ranks, device)
        heads, key_heads = (x.view(ranks, -1) for x in dealt)
        queries, keys, values = recurrence.split(torch.arange(width, device=device))
        gates = self._to_heads(torch.cat([recurrence.log_decay, recurrence.strength[..., None].float()], dim=2), heads)
        skip = None if recurrence.skip is None else recurrence.skip[heads[self.both.index]]
        own = Recurrence(gates[..., :-1], gates[..., -1], key_heads.shape[1], recurrence.key_dim, skip)
        return recurrence.join([queries[key_heads], keys[key_heads], values[heads]]), own

    def attend_sparsely(
        self, query: Tensor, keys: Tensor, index: Index | Tensor, forest: Forest, params: SparseParams
    ) -> tuple[Tensor, Tensor]:
        """Like `ops.sparse_attention.attend`, for this rank's queries."""
        keys, count = self._in_order(self.both.all_gather(keys.to(compute_dtype(keys)))), len(query)
        if isinstance(index, Index):
            index = index._replace(key=self._in_order(self.both.all_gather(index.key)))
        rows = range(self.ring.index, forest.tokens, self.ring.size)[self.ulysses.index * count :][:count]
        return sparse_attention.attend(query, keys, index, forest, params, rows)

    def _to_heads(self, x: Tensor, columns: Tensor) -> Tensor:
        """From all the columns of this rank's tokens to every token's `columns[rank]`."""
        by_rank = x.index_select(1, columns.flatten()).unflatten(1, columns.shape).transpose(0, 1)
        return self._in_order(self.both.all_to_all(by_rank.flatten(0, 1)))

    def _in_order(self, x: Tensor) -> Tensor:
        """From the tokens of one rank after another to the order of the forest."""
        return x.unflatten(0, (self.ring.size, -1)).transpose(0, 1).flatten(0, 1)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
        if self.ring.size == 1:
            return attention.attend(query, key, value, forest, params)
        dtype, head_dim = compute_dtype(query), value.shape[-1]
        query, key, value = attention.pad_head_dims(query.to(dtype), key.to(dtype), value.to(dtype))
        kv, params = torch.stack([key, value]), params.for_length(forest.longest_path)
        return _RingAttention.apply(query.contiguous(), kv, params.sinks, forest, params, self.ring)[..., :head_dim]


def _deal_heads(heads: int, kv_heads: int, ranks: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The heads of one rank after another, and likewise their KV heads.

    If the heads do not divide, the last is repeated as padding. A KV head goes to each rank that uses it.
    """
    heads_per_rank, group = -(-heads // ranks), heads // kv_heads
    dealt = torch.arange(heads_per_rank * ranks, device=device).clamp(max=heads - 1)
    return dealt, dealt[:: gcd(heads_per_rank, group)] // group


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
