"""Attention without a causal mask, over a picture whose tokens are split between ranks, and text that every rank has.

Ulysses (arXiv:2309.14509) trades the picture's tokens for heads. Ring attention (arXiv:2310.01889) passes its keys and
values from rank to rank. With both, Ulysses runs inside each position of the ring. Shares may differ in length.

Between the entry and the kernels, tensors are [tokens, batch, heads, head_dim].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from skylift.distributed.collectives import Axis
from skylift.distributed.mesh import Mesh
from skylift.ops import attention
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.blockwise_attention import BlockGroup, BlockSchedule, OnlineSoftmax
from skylift.ops.precision import compute_dtype, no_autocast


@dataclass(frozen=True)
class SplitAttention:
    mesh: Mesh
    lengths: list[int]  # the picture's tokens on each rank, with the ring outermost
    text_first: bool
    has_queries: bool  # whether the picture's tokens are among the queries

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """As torch's `scaled_dot_product_attention`. A mask may hide only text, and from all of the picture alike."""
        assert not (dropout_p or is_causal or enable_gqa)
        ulysses, heads, dtype = self.mesh.ulysses, query.shape[1], compute_dtype(query)
        own = self.lengths[self.mesh.context.index]
        spare = (0, 0, 0, -heads % ulysses.size)  # heads of zeros, so that each rank gets as many
        query, key, value = (F.pad(x.to(dtype).permute(2, 0, 1, 3), spare) for x in (query, key, value))
        (q, text_q), (k, text_k), (v, text_v) = (
            self._apart(x, count) for x, count in ((query, own * self.has_queries), (key, own), (value, own))
        )
        visible = None  # [batch, text]
        if attn_mask is not None:
            row = attn_mask[:, 0, -1 if self.text_first else 0].expand(key.shape[1], -1)
            visible = self._apart(row.T, own)[1].T
        q, k, v = map(self._to_heads, (q, k, v))
        text_q, text_k, text_v = (ulysses.local_chunk(x, dim=2) for x in (text_q, text_k, text_v))
        attend = self._attend if self.mesh.ring.size == 1 else self._attend_in_ring
        output = attend(torch.cat([q, text_q]), k, v, text_k, text_v, visible, scale or q.shape[-1] ** -0.5)
        picture, text = output.split([len(q), len(text_q)])
        parts = [self._to_tokens(picture)] if len(picture) else []
        parts += [ulysses.all_gather(text, dim=2)] if len(text) else []
        return torch.cat(parts[::-1] if self.text_first else parts)[:, :, :heads].permute(1, 2, 0, 3)

    def _apart(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The picture's `count` tokens, and the text's."""
        text = len(x) - count
        return (x[text:], x[:text]) if self.text_first else (x[:count], x[count:])

    def _shares(self, position: int) -> list[int]:
        """The lengths on the Ulysses ranks at one position of the ring."""
        size = self.mesh.ulysses.size
        return self.lengths[position * size :][:size]

    def _to_heads(self, x: Tensor) -> Tensor:
        """From all heads of this rank's tokens to this rank's heads of the tokens at its position of the ring."""
        axis = self.mesh.ulysses
        if not len(x):
            return axis.local_chunk(x, dim=2)
        by_rank = x.unflatten(2, (axis.size, -1)).movedim(2, 0).flatten(0, 1)
        return axis.all_to_all(by_rank, [len(x)] * axis.size, self._shares(self.mesh.ring.index))

    def _to_tokens(self, x: Tensor) -> Tensor:
        axis, shares = self.mesh.ulysses, self._shares(self.mesh.ring.index)
        by_rank = axis.all_to_all(x, shares, [shares[axis.index]] * axis.size)
        return by_rank.unflatten(0, (axis.size, -1)).movedim(0, 2).flatten(2, 3)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, text_k: Tensor, text_v: Tensor, visible: Tensor | None, scale: float
    ) -> Tensor:
        mask = None if visible is None else F.pad(visible, (len(k), 0), value=True)[:, None, None]
        q, k, v = (x.permute(1, 2, 0, 3) for x in (q, torch.cat([k, text_k]), torch.cat([v, text_v])))
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).permute(2, 0, 1, 3)

    def _attend_in_ring(
        self, q: Tensor, k: Tensor, v: Tensor, text_k: Tensor, text_v: Tensor, visible: Tensor | None, scale: float
    ) -> Tensor:
        """The kernels take no mask, so hidden text is left out. To count it, the host waits for the device."""
        batch, lengths = q.shape[1], [sum(self._shares(position)) for position in range(self.mesh.ring.size)]
        kv = F.pad(torch.stack([k, v]).transpose(1, 2), (0, 0, 0, 0, 0, max(lengths) - len(k))).flatten(1, 2)
        text = torch.stack([text_k, text_v]).transpose(1, 2)
        counts = [len(text_k)] * batch if visible is None else visible.sum(dim=1).tolist()
        ring = _Ring(self.mesh.ring, len(q), lengths, tuple(pairwise([0, *accumulate(counts)])), AttentionParams(scale))
        text = text.flatten(1, 2) if visible is None else text[:, visible]
        output = _RingAttention.apply(q.transpose(0, 1).flatten(0, 1).contiguous(), kv.contiguous(), text, ring)
        return output.unflatten(0, (batch, -1)).transpose(0, 1)


@lru_cache(maxsize=256)
def _unmasked(queries: int, keys: tuple[tuple[int, int], ...]) -> BlockSchedule:
    """Each sample's `queries` see all of its span of `keys`."""
    blocks = [(slice(n * queries, (n + 1) * queries), slice(*span)) for n, span in enumerate(keys) if span[1] > span[0]]
    positions = (torch.zeros(count, dtype=torch.long) for count in (queries * len(keys), keys[-1][1]))
    groups = [BlockGroup(blocks, causal=False)] if blocks else []
    return BlockSchedule(cast(Any, None), groups, next(positions), next(positions), is_whole=False)


@dataclass(frozen=True)
class _Ring:
    axis: Axis
    queries: int  # of one sample, on this rank
    lengths: list[int]  # of one sample's keys at each position. They travel padded to the longest
    text: tuple[tuple[int, int], ...]  # each sample's span of the text's keys
    params: AttentionParams

    def steps(self, kv: Tensor) -> Iterator[tuple[Tensor, BlockSchedule]]:
        """Yield each rank's keys and values, this rank's first, while the next ones arrive."""
        axis, stride = self.axis, max(self.lengths)
        for step in range(axis.size):
            upcoming = axis.ring_shift(kv) if step + 1 < axis.size else None
            length = self.lengths[(axis.index - step) % axis.size]
            yield kv, _unmasked(self.queries, tuple((n * stride, n * stride + length) for n in range(len(self.text))))
            kv = upcoming() if upcoming else kv


class _RingAttention(torch.autograd.Function):
    """`q` is [batch * queries, heads, head_dim]. `kv` and `text` stack keys and values of that form."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, text: Tensor, ring: _Ring) -> Tensor:
        kernel, merged = attention.select_block_kernel(q, ring.params), OnlineSoftmax.empty(q)
        with no_autocast(q):
            for block, schedule in ring.steps(kv):
                kernel.merge_into(merged, q, block[0], block[1], schedule, ring.params)
            kernel.merge_into(merged, q, text[0], text[1], _unmasked(ring.queries, ring.text), ring.params)
        output, lse = merged.finished(None, q.dtype)
        ctx.save_for_backward(q, kv, text, output, lse)
        ctx.kernel, ctx.ring = kernel, ring
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient of a rank's keys and values follows them round the ring, and is back after the last step."""
        q, kv, text, output, lse = ctx.saved_tensors
        ring, grad, q_grad = ctx.ring, grad.contiguous(), torch.zeros_like(q, dtype=torch.float32)

        def gradient_of(block: Tensor, schedule: BlockSchedule) -> Tensor:
            total = torch.zeros_like(block, dtype=torch.float32)
            ctx.kernel.add_gradients((q_grad, *total), grad, q, *block, output, lse, schedule, ring.params)
            return total

        incoming: Any = None
        for block, schedule in ring.steps(kv):
            kv_grad = gradient_of(block, schedule)
            incoming = ring.axis.ring_shift(kv_grad.add_(incoming()) if incoming else kv_grad)
        text_grad = gradient_of(text, _unmasked(ring.queries, ring.text))
        return q_grad.to(q.dtype), incoming().to(kv.dtype), text_grad.to(text.dtype), None
