"""The attention backend for bf16 on CPUs with AVX512-BF16 and no AMX, on oneDNN's batched matmuls.

There torch's flash kernel is no faster in bf16 than in fp32, and it computes the masked half of a short sequence too.
Here each tile of queries meets just the keys on its path, and all the query heads of a KV head share one matmul.

A matmul rounds its result to bf16, which for a score of 50 is an error of 13% in its probability. But it adds its bias
first. So each row's maximum is found by a first matmul and is the bias of a second, and the scores that matter come out
near zero, where bf16 is precise.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from skylift.devices import cpu_matmuls
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest, Segment
from skylift.ops.kernels import is_cpu
from skylift.torch_compat import is_real_tensor

NAME, FEATURES, DTYPES = "bf16 attention", ("",), (torch.bfloat16,)
_TILE = 128  # queries
_MOST_TOKENS = 8192  # Beyond that a tile's scores may outgrow the cache, and the flash kernel's never do.


def runs_on(device: torch.device) -> bool:
    return is_cpu(device) and cpu_matmuls.has_bf16() and not cpu_matmuls.has_amx()


def accepts(q: Tensor) -> bool:
    return len(q) <= _MOST_TOKENS and is_real_tensor(q)


def attend(q: Tensor, k: Tensor, v: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
    return _Attention.apply(q, k, v, forest, params.scale)


def _by_kv_head(x: Tensor, heads: int) -> Tensor:
    """[tokens, heads * group, dim] to [heads, tokens * group, dim]."""
    return x.unflatten(1, (heads, -1)).transpose(0, 1).flatten(1, 2)


def _by_token(tiles: list[Tensor], group: int) -> Tensor:
    """The inverse of `_by_kv_head`, from its parts."""
    return torch.cat([x.unflatten(1, (-1, group)).transpose(0, 1) for x in tiles]).flatten(1, 2)


def _on_path(x: Tensor, lineage: list[Segment]) -> Tensor:
    """[heads, tokens of the path, dim]"""
    return torch.cat([x[each.start : each.end].transpose(0, 1) for each in lineage], dim=1)


def _tiles(lineage: list[Segment], group: int) -> Iterator[tuple[slice, int]]:
    """The last segment's rows, and how many keys each tile has. Cuts at fixed positions make the same shapes recur."""
    own, before = lineage[-1], sum(map(len, lineage[:-1]))
    cuts = [before, *range(before - before % _TILE + _TILE, before + len(own), _TILE), before + len(own)]
    for start, end in pairwise(cuts):
        yield slice((own.start + start - before) * group, (own.start + end - before) * group), end


@cache
def _causal_bias(group: int) -> Tensor:
    return torch.full((_TILE, _TILE), -torch.inf, dtype=torch.bfloat16).triu(1).repeat_interleave(group, dim=0)


def _masked(scores: Tensor, group: int) -> Tensor:
    """The tile's own tokens are its last keys."""
    rows = scores.shape[1]
    scores[..., -(rows // group) :].add_(_causal_bias(group)[:rows, : rows // group])
    return scores


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, forest: Forest, scale: float) -> Tensor:
        group, q, outputs, shifts = q.shape[1] // k.shape[1], _by_kv_head(q, k.shape[1]), [], []
        for lineage in map(forest.lineage, range(len(forest.segments))):
            keys, values = _on_path(k, lineage), _on_path(v, lineage)
            for rows, end in _tiles(lineage, group):
                operands = q[:, rows].contiguous(), keys[:, :end].contiguous().mT
                shifts.append(_masked(torch.bmm(*operands), group).amax(dim=-1, keepdim=True).mul_(-scale))
                probs = _masked(torch.baddbmm(shifts[-1], *operands, alpha=scale), group).softmax(dim=-1)
                outputs.append(torch.bmm(probs, values[:, :end]))
        output = _by_token(outputs, group)
        ctx.save_for_backward(q, k, v, output, torch.cat(shifts, dim=1))
        ctx.forest, ctx.scale = forest, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, output, shifts), forest, scale = ctx.saved_tensors, ctx.forest, ctx.scale
        heads, group, q_grads = k.shape[1], grad.shape[1] // k.shape[1], []
        deltas = _by_kv_head((grad.float() * output).sum(dim=-1, keepdim=True).mul_(-scale).to(q.dtype), heads)
        grad, totals = _by_kv_head(grad, heads), k.new_zeros((2, heads, len(k), k.shape[2]), dtype=torch.float32)
        for lineage in map(forest.lineage, range(len(forest.segments))):
            keys, values = _on_path(k, lineage), _on_path(v, lineage)
            k_grad, v_grad = own = totals.new_zeros(2, *keys.shape)
            for rows, end in _tiles(lineage, group):
                queries, own_grad, seen = (x.contiguous() for x in (q[:, rows], grad[:, rows], keys[:, :end]))
                probs = _masked(torch.baddbmm(shifts[:, rows], queries, seen.mT, alpha=scale), group).softmax(dim=-1)
                products = torch.baddbmm(deltas[:, rows], own_grad, values[:, :end].mT, alpha=scale).mul_(probs)
                q_grads.append(torch.bmm(products, seen))
                k_grad[:, :end].add_(torch.bmm(products.mT, queries))
                v_grad[:, :end].add_(torch.bmm(probs.mT, own_grad))
            for segment, part in zip(lineage, own.split(list(map(len, lineage)), dim=2), strict=True):
                totals[:, :, segment.start : segment.end].add_(part)
        return _by_token(q_grads, group), *totals.transpose(1, 2).to(q.dtype), None, None
