"""Ascend's kernels for sparse attention: `npu_lightning_indexer` and `npu_sparse_flash_attention`, in TND layout.

Each segment is a sequence whose keys begin with its ancestors', so a token's index there is its position. The limits
are those of docs/zh/custom_APIs/torch_npu/ in Ascend/op-plugin. torch_npu 2.7.1 has neither kernel.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skylift.devices import npu
from skylift.ops.forest import Forest

INDEX_DIM, VALUE_DIM, ROPE_DIM = 128, 512, 64
_ABSORBED = 2  # the attention_mode in which the keys are the values too


def runs_on(device: torch.device) -> bool:
    return npu.is_npu(device) and hasattr(npu.library(), "npu_sparse_flash_attention")


def accepts_index(query: Tensor, top_k: int) -> bool:
    return query.shape[1] in (8, 16, 24, 32, 64) and query.shape[2] == INDEX_DIM and top_k <= 2048


def accepts_attention(query: Tensor, value_dim: int) -> bool:
    sizes_fit = (value_dim, query.shape[2] - value_dim) == (VALUE_DIM, ROPE_DIM)
    return sizes_fit and query.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128)


@lru_cache(maxsize=64)
def _places(forest: Forest, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each token: its position, and where its segment's keys start among those of all segments."""
    keys = np.cumsum([0, *(x.position + len(x) for x in forest.segments[:-1])])
    positions, starts = forest.positions(), np.repeat(keys, list(map(len, forest.segments)))
    both = torch.from_numpy(np.stack([positions, starts]).astype(np.int32)).to(device, non_blocking=True)
    return both[0], both[1]


def _along_paths(keys: Tensor, forest: Forest) -> Tensor:
    index = forest.varlen(keys.device).key_index
    return (keys if index is None else keys.index_select(0, index))[:, None]


def select(index: Sequence[Tensor], forest: Forest, top_k: int) -> Tensor:
    """Like `sparse_attention.select`."""
    query, key, weight = index
    layout, (positions, starts) = forest.varlen(query.device), _places(forest, query.device)
    picks = npu.library().npu_lightning_indexer(
        *(x.contiguous() for x in (query, _along_paths(key, forest), weight)),
        actual_seq_lengths_query=layout.cu_seqlens_q[1:],
        actual_seq_lengths_key=layout.cu_seqlens_k[1:],
        layout_query="TND",
        layout_key="TND",
        sparse_count=top_k,
    )[0][:, 0]
    missing = (picks < 0) | (picks > positions[:, None])
    rows = (picks + starts[:, None]).masked_fill(missing, 0)
    return (rows if layout.key_index is None else layout.key_index.int()[rows]).masked_fill(missing, -1)


def attend(query: Tensor, keys: Tensor, chosen: Tensor, forest: Forest, scale: float) -> Tensor:
    layout, positions = forest.varlen(query.device), _places(forest, query.device)[0]
    # The kernel stops at the first -1. Integers would sort on the slow AI CPU.
    picks = positions[chosen].masked_fill(chosen < 0, -1).float().sort(descending=True).values.int()
    (query, query_rope), (key, key_rope) = (
        [part.contiguous() for part in x.split([VALUE_DIM, ROPE_DIM], dim=-1)]
        for x in (query, _along_paths(keys, forest))
    )
    options: dict[str, Any] = {
        "query_rope": query_rope,
        "key_rope": key_rope,
        "layout_query": "TND",
        "layout_kv": "TND",
    }
    options |= {"actual_seq_lengths_query": layout.cu_seqlens_q[1:], "actual_seq_lengths_kv": layout.cu_seqlens_k[1:]}
    options |= {"attention_mode": _ABSORBED, "return_softmax_lse": torch.is_grad_enabled()}
    return npu.library().npu_sparse_flash_attention(query, key, key, picks[:, None], scale, **options)[0]
