"""DeepSeek's sparse attention (DSA, arXiv:2512.02556) over a `Forest`: a token attends to `top_k` of its ancestors.

A small indexer scores every ancestor and picks the best. Attention then runs in MLA's absorbed form, where all heads
share one key for each token and the value is the start of that key. So a token gathers its `top_k` keys once.

Both work through the tokens in chunks, and the backward pass gathers the keys again. Memory is linear in the tokens,
and so is the time of attention. The indexer's time is quadratic, by design.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skylift.ops import sparse_attention_npu as ascend
from skylift.ops.forest import Forest, Segment
from skylift.ops.kernels import HALF_DTYPES, Case, Kernel, Randn
from skylift.ops.precision import compute_dtype, no_autocast

# Numbers in a chunk's largest temporary: few enough for a CPU's cache, or enough to keep an accelerator busy.
CPU_CHUNK, DEVICE_CHUNK = 2**20, 2**27


class Index(NamedTuple):
    """The indexer's score of token s for token t is the sum over h of weight[t, h] relu(query[t, h] . key[s])."""

    query: Tensor  # [tokens, index heads, index dim]
    key: Tensor  # [tokens, index dim]
    weight: Tensor  # [tokens, index heads]


class SparseParams(NamedTuple):
    scale: float
    top_k: int
    value_dim: int
    dropout: float = 0.0
    # From (query, keys, index, chosen, params) to the keys, with the indexer's loss tied to them.
    add_loss: Callable[..., Tensor] | None = None


def attend(
    query: Tensor, keys: Tensor, index: Index | Tensor, forest: Forest, params: SparseParams, rows: Any = None
) -> tuple[Tensor, Tensor]:
    """Returns the output [queries, heads, value dim], and each query's chosen tokens [queries, top k].

    `query` is [queries, heads, dim], and `keys` [tokens, dim]. `index` may be an earlier layer's choice. If the queries
    are only some of the tokens, `rows` is the range of those. A query with too few ancestors has -1 for the rest.
    """
    query, keys = (x.to(compute_dtype(query)) for x in (query, keys))
    with no_autocast(query):  # Ascend's kernels take only whole sequences.
        if not isinstance(index, Index):
            chosen = index
        elif not rows and ascend.accepts_index(index.query, params.top_k) and _ASCEND_INDEXER.usable_for(query):
            chosen = ascend.select([x.detach().to(query.dtype) for x in index], forest, params.top_k)
        else:
            chosen = select(index, forest, params.top_k, rows or range(forest.tokens))
        if params.add_loss and isinstance(index, Index):
            keys = params.add_loss(query, keys, index, chosen, params)
        fits = not (rows or params.dropout) and ascend.accepts_attention(query, params.value_dim)
        if fits and _ASCEND_ATTENTION.usable_for(query):
            output = ascend.attend(query, keys, chosen, forest, params.scale)
        else:
            output = _SparseAttention.apply(query, keys, chosen, params)
    return output, chosen


def chunks(rows: int, row_size: int, device: torch.device, least: int = 1, most: int = 2**16) -> Iterator[slice]:
    step = min(max((CPU_CHUNK if device.type == "cpu" else DEVICE_CHUNK) // row_size, least), most)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def gather(keys: Tensor, chosen: Tensor) -> Tensor:
    """[queries, top k, dim]. Where nothing is chosen, it is the first key."""
    return keys.index_select(0, chosen.clamp(min=0).flatten()).unflatten(0, chosen.shape)


def probabilities(query: Tensor, gathered: Tensor, chosen: Tensor, scale: float) -> Tensor:
    """[queries, heads, top k] in fp32."""
    return ((query @ gathered.mT).float() * scale).masked_fill_(chosen[:, None] < 0, -torch.inf).softmax(dim=-1)


def best(scores: Tensor, top_k: int) -> Tensor:
    """The indices of each row's `top_k` highest `scores`, with -1 in place of any that is minus infinity."""
    values, indices = scores.topk(min(top_k, scores.shape[1]), sorted=False)
    return indices.masked_fill(values == -torch.inf, -1)


@lru_cache(maxsize=64)
def _visible_until(forest: Forest, device: torch.device) -> Tensor:
    """[tokens] Each token is visible from itself up to the end of its segment's last descendant."""
    ends = np.repeat(forest.subtree_ends, [len(segment) for segment in forest.segments])
    return torch.from_numpy(ends).to(device, non_blocking=True)


@torch.no_grad()
def select(index: Index, forest: Forest, top_k: int, rows: range) -> Tensor:
    """Depth-first order puts the ancestors of a run of tokens within that run, or among those of its first token."""
    device, keys = index.key.device, index.key.float()
    until, starts = _visible_until(forest, device), [segment.start for segment in forest.segments]
    chosen = torch.full((len(rows), top_k), -1, dtype=torch.int32, device=device)
    for chunk in chunks(len(rows), forest.longest_path * index.query.shape[1], device, least=16, most=1024):
        own = rows[chunk]
        *above, segment = forest.lineage(int(np.searchsorted(starts, own[0], side="right")) - 1)
        spans = [*((x.start, x.end) for x in above), (segment.start, own[-1] + 1)]
        candidates = torch.cat([torch.arange(*span, device=device) for span in spans])
        if len(candidates) > top_k:
            matches = (index.query[chunk].float() @ torch.cat([keys[start:end] for start, end in spans]).T).relu_()
            scores = (index.weight[chunk, None].float() @ matches)[:, 0]
        else:
            scores = keys.new_zeros(len(own), len(candidates))
        tokens = torch.arange(own.start, own.stop, own.step, device=device)[:, None]
        picks = best(scores.masked_fill_((tokens < candidates) | (tokens >= until[candidates]), -torch.inf), top_k)
        chosen[chunk, : picks.shape[1]] = candidates[picks].masked_fill(picks < 0, -1)
    return chosen


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, keys: Tensor, chosen: Tensor, params: SparseParams) -> Tensor:
        ctx.save_for_backward(query, keys, chosen)
        ctx.params, ctx.seed = params, int(torch.randint(2**62, ())) if params.dropout else 0
        output = query.new_empty(*query.shape[:2], params.value_dim)
        for rows, gathered, weights, kept in _weights(query, keys, chosen, params, ctx.seed):
            output[rows] = (weights * kept).to(query.dtype) @ gathered[..., : params.value_dim]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, keys, chosen), params = ctx.saved_tensors, ctx.params
        query_grad, keys_grad = torch.empty_like(query), torch.zeros_like(keys, dtype=torch.float32)
        for rows, gathered, weights, kept in _weights(query, keys, chosen, params, ctx.seed):
            padded = torch.nn.functional.pad(grad[rows], (0, keys.shape[1] - params.value_dim))
            weighted = (padded @ gathered.mT) * kept * weights
            scores_grad = ((weighted - weights * weighted.sum(dim=-1, keepdim=True)) * params.scale).to(query.dtype)
            query_grad[rows] = scores_grad @ gathered
            # A key gets one gradient as a key and one as a value, which a single matmul adds up.
            factors = torch.cat([scores_grad, (weights * kept).to(query.dtype)], dim=1)
            each = factors.mT @ torch.cat([query[rows], padded], dim=1)
            keys_grad.index_add_(0, chosen[rows].clamp(min=0).flatten().long(), each.flatten(0, 1).float())
        return query_grad, keys_grad.to(keys.dtype), None, None


def _weights(query: Tensor, keys: Tensor, chosen: Tensor, params: SparseParams, seed: int) -> Iterator[Any]:
    """For each chunk: its rows, its gathered keys, their probabilities, and what dropout multiplies those by."""
    generator = torch.Generator(query.device).manual_seed(seed) if params.dropout else None
    for rows in chunks(len(query), chosen.shape[1] * keys.shape[1], query.device):
        gathered = gather(keys, chosen[rows])
        weights = probabilities(query[rows], gathered, chosen[rows], params.scale)
        kept: Tensor | float = 1.0
        if generator:
            kept = torch.empty_like(weights).bernoulli_(1 - params.dropout, generator=generator) / (1 - params.dropout)
        yield rows, gathered, weights, kept


def _case(of_indexer: bool, randn: Randn, size: int) -> Case:
    """The forest has a prefix with two branches, and a second root. Some tokens have fewer ancestors than they pick."""
    a, b, c, d = (size * end for end in (70, 101, 150, 192))
    forest = Forest([Segment(0, a), Segment(a, b, 0, a), Segment(b, c, 0, a), Segment(c, d)])
    params, width = SparseParams(0.05, 32 * size, ascend.VALUE_DIM), ascend.VALUE_DIM + ascend.ROPE_DIM
    index = Index(*(randn(d, *shape).detach() for shape in ((32, ascend.INDEX_DIM), (ascend.INDEX_DIM,), (32,))))
    plain_select = partial(select, index, forest, params.top_k, range(d))
    if of_indexer:  # Rounding may flip a near tie, so the sums of the chosen tokens are compared.
        return (
            lambda: ascend.select(index, forest, params.top_k).float().sum(1),
            lambda: plain_select().float().sum(1),
            [],
        )
    chosen = plain_select()
    return (
        lambda query, keys: ascend.attend(query, keys, chosen, forest, params.scale),
        lambda query, keys: _SparseAttention.apply(query, keys, chosen, params),
        [randn(d, 16, width), randn(d, width)],
    )


_ASCEND_INDEXER = Kernel("Ascend lightning indexer", ascend.runs_on, partial(_case, True), HALF_DTYPES)
_ASCEND_ATTENTION = Kernel("Ascend sparse attention", ascend.runs_on, partial(_case, False), HALF_DTYPES)
