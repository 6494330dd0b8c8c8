"""Linear attention over a `Forest`, in chunks and in plain torch, so that it runs on any device.

Each head has a state S [key dim, value dim], which a token decays, writes to and then reads:

    S <- exp(log_decay) S;    S <- S + strength k (v - S^T k)^T;    output = S^T q

That is the gated delta rule (arXiv:2412.06464). Kimi-Linear decays each key dim by itself (arXiv:2510.26692), and
Mamba-2 leaves out the term S^T k (arXiv:2405.21060).

Segments are cut into chunks, which again form a forest: a chunk starts from the final state of the one before it, or
of its segment's parent. What needs no state is computed for all chunks at once. The loop that is left has one step
for each depth, in which all the chunks of that depth run together.

Shapes: N chunks, H heads, C tokens in a chunk, K key dim, V value dim.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skylift.ops.forest import Forest

CPU_CHUNKS, DEVICE_CHUNKS = (32,), (64, 32)  # tokens. Larger chunks are more arithmetic in fewer kernels.
_MOST_PADDING = 1.25  # A smaller chunk is taken if a larger one would pad the tokens beyond this.


class Inputs(NamedTuple):
    query: Tensor  # [tokens, H, K], already scaled
    key: Tensor  # [tokens, H, K]
    value: Tensor  # [tokens, H, V]
    log_decay: Tensor  # [tokens, H, 1 or K], in fp32
    strength: Tensor  # [tokens, H]


@dataclass(frozen=True)
class _Chunks:
    """The chunks of a forest, ordered by depth."""

    rows: Tensor  # [N, C] the tokens of each. Padding repeats the last one.
    is_real: Tensor  # [N, C]
    places: Tensor  # [tokens] where each token is in `rows`
    counts: list[int]  # of the chunks at each depth
    parents: list[Tensor | None]  # for each depth, indices into the one before. None if they are 0, 1, 2...
    last: list[tuple[int, int]]  # each segment's last chunk: its depth, and its index within that


@lru_cache(maxsize=64)
def _chunks(forest: Forest, device: torch.device) -> _Chunks:
    lengths = np.array([len(segment) for segment in forest.segments])
    sizes = CPU_CHUNKS if device.type == "cpu" else DEVICE_CHUNKS
    size = next((x for x in sizes if (-lengths % x + lengths).sum() <= _MOST_PADDING * forest.tokens), 16)
    depths: list[list[tuple[int, int, int]]] = []  # each chunk's start, its segment's end, and its parent
    last: list[tuple[int, int]] = []
    for segment in forest.segments:
        depth, index = last[segment.parent] if segment.parent >= 0 else (-1, 0)
        for start in range(segment.start, segment.end, size):
            depth += 1
            if depth == len(depths):
                depths.append([])
            depths[depth].append((start, segment.end, index))
            index = len(depths[depth]) - 1
        last.append((depth, index))
    starts, ends, _ = np.array([chunk for chunks in depths for chunk in chunks]).T
    rows = starts[:, None] + np.arange(size)
    is_real = rows < ends[:, None]
    places = np.empty(forest.tokens, dtype=np.int64)
    places[rows[is_real]] = np.flatnonzero(is_real)

    def put(array: Any) -> Tensor:
        return torch.from_numpy(np.asarray(array)).to(device, non_blocking=True)

    counts, parents = list(map(len, depths)), [[chunk[2] for chunk in chunks] for chunks in depths[1:]]
    moved = [None if x == list(range(count)) else put(x) for x, count in zip(parents, counts, strict=False)]
    return _Chunks(put(np.minimum(rows, ends[:, None] - 1)), put(is_real), put(places), counts, [None, *moved], last)


def attend(
    inputs: Inputs, forest: Forest, delta: bool, with_states: bool = False, initial: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The outputs [tokens, H, V] and, on request, each segment's final state [segments, H, K, V]. Both are fp32.

    The roots start from the states `initial` [roots, H, K, V], or from zero.
    """
    chunks = _chunks(forest, inputs.key.device)

    def in_chunks(x: Tensor) -> Tensor:
        rows = x.index_select(0, chunks.rows.flatten()).unflatten(0, chunks.rows.shape)
        return rows.transpose(1, 2).float().contiguous()

    query, key, value, log_decay, strength = map(in_chunks, (*inputs[:4], inputs.strength[..., None]))
    is_real = chunks.is_real[:, None, :, None]  # Padding neither decays the state nor writes to it.
    log_decay, strength = (log_decay * is_real).cumsum(dim=2), strength * is_real
    scores, *overlaps = _decayed_products([query, key] if delta else [query], key, log_decay)
    written, readers = value * strength, query * log_decay.exp()
    if delta:  # Each token's write depends on the earlier ones of its chunk, which is a triangular system.
        solver = _UnitTriangularInverse.apply(overlaps[0].tril(-1) * strength)
        written = solver @ written
        readers = torch.cat([readers, solver @ (key * (log_decay.exp() * strength))], dim=2)
    total_decay = log_decay[:, :, -1:]
    writers = (key * (total_decay - log_decay).exp()).mT

    state = key.new_zeros(chunks.counts[0], key.shape[1], key.shape[3], value.shape[3]) if initial is None else initial
    from_state, writes, states = [], [], {}
    by_depth = (x.split(chunks.counts) for x in (readers, writers, written, total_decay.exp().mT))
    ending = {depth for depth, _ in chunks.last} if with_states else ()
    for depth, (parents, reader, writer, write, decay) in enumerate(zip(chunks.parents, *by_depth, strict=True)):
        state = state if parents is None else state.index_select(0, parents)
        read, *recalled = (reader @ state).split(chunks.rows.shape[1], dim=2)
        write = write - recalled[0] if delta else write
        state = torch.addcmul(writer @ write, state, decay)
        from_state.append(read)
        writes.append(write)
        if depth in ending:
            states[depth] = state
    output = torch.cat(from_state) + scores @ (torch.cat(writes) if delta else written)
    final = torch.stack([states[depth][index] for depth, index in chunks.last]) if with_states else None
    return output.transpose(1, 2).flatten(0, 1).index_select(0, chunks.places), final


def step_(state: Tensor, inputs: Inputs, delta: bool) -> Tensor:
    """Advance each fp32 `state` [samples, H, K, V] by one token, in place. Returns the outputs [samples, H, V]."""
    query, key, value, log_decay, strength = (x.float() for x in inputs)
    state.mul_(log_decay.exp()[..., None])
    read, recalled = (torch.stack([query, key], dim=2) @ state).unbind(2)
    write = (value - recalled if delta else value) * strength[..., None]
    state.addcmul_(key[..., None], write[:, :, None])
    return read + (query * key).sum(dim=-1, keepdim=True) * write


def _decayed_products(rows: list[Tensor], key: Tensor, log_decay: Tensor) -> list[Tensor]:
    """For each of `rows` [N, H, C, K], its products [N, H, C, C] with the keys up to its own, decayed on the way.

    `log_decay` is summed from the start of the chunk. No exponent is positive, so nothing overflows.
    """
    size = key.shape[2]
    if log_decay.shape[3] == 1:
        decay = (log_decay - log_decay.mT).tril().exp().tril()
        return [x @ key.mT * decay for x in rows]
    # A decay for each dim goes into the factors. Blocks on the diagonal are joined in pairs, and for the corner
    # between two of them, both factors are decayed to the token where they meet.
    stacked = torch.stack(rows)
    blocks = (stacked * key).sum(dim=-1)[..., None, None]
    while (half := blocks.shape[-1]) < size:
        (_, later), (earlier, _), (before, after) = (
            x.unflatten(-2, (-1, 2, half)).unbind(-3) for x in (stacked, key, log_decay)
        )
        middle = before[..., -1:, :]
        corner = (later * (after - middle).exp()) @ (earlier * (middle - before).exp()).mT
        first, second = blocks.unflatten(-3, (-1, 2)).unbind(-3)
        top, bottom = torch.cat([first, torch.zeros_like(first)], dim=-1), torch.cat([corner, second], dim=-1)
        blocks = torch.cat([top, bottom], dim=-2)
    return list(blocks.squeeze(-3))


class _UnitTriangularInverse(torch.autograd.Function):
    """The inverse of I + L, for strictly lower triangular L, in matmuls alone. Not every device has a solver."""

    @staticmethod
    def forward(ctx: Any, lower: Tensor) -> Tensor:
        index = torch.arange(lower.shape[-1], device=lower.device)
        # The inverse of [[A, 0], [B, D]] has -D^-1 B A^-1 in its corner. Each round doubles the inverted blocks.
        inverse = (index[:, None] == index).to(lower.dtype) - lower * (index[:, None] // 2 == index // 2)
        for half in (2**power for power in range(1, len(index).bit_length() - 1)):
            block = index // half
            corners = (block[:, None] == block + 1) & (block % 2 == 0)
            inverse = inverse - inverse @ (lower * corners) @ inverse
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        transposed = ctx.saved_tensors[0].mT
        return -transposed @ grad @ transposed
