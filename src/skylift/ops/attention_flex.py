"""The FlexAttention backend, for what the varlen flash kernel lacks on a GPU: soft caps and fp32.

The mask and the attention are always compiled. Otherwise each would materialise the whole [tokens, tokens] matrix.
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from skylift.ops.attention_reference import AttentionParams
from skylift.ops.compiling import compiled
from skylift.ops.forest import Forest
from skylift.ops.kernels import ALL_DTYPES
from skylift.torch_compat import is_older_than

NAME, FEATURES, DTYPES = "FlexAttention", ("", "a window", "a soft cap", "sinks"), ALL_DTYPES
_BLOCK = 128


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and not is_older_than(2, 9)


def accepts(q: Tensor) -> bool:
    return 16 <= q.shape[-1] <= 256


@lru_cache(maxsize=16)
def _block_mask(forest: Forest, window: int | None, device: torch.device) -> Any:
    """In depth-first order, a key is visible from its own index to the end of its segment's subtree."""
    padding = -forest.tokens % _BLOCK  # The kernel may evaluate the mask up to the end of the last block.
    subtree_ends = np.repeat(forest.subtree_ends, [len(segment) for segment in forest.segments])
    padded = (torch.from_numpy(np.pad(x, (0, padding))) for x in (subtree_ends, forest.positions()))
    ends, positions = (x.to(device, non_blocking=True) for x in padded)
    oldest = positions - (window or 2**30)

    def mask_mod(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[key] > oldest[query])

    return compiled(flex.create_block_mask)(mask_mod, None, None, forest.tokens, forest.tokens, device)


@cache
def _softcap_mod(cap: float, device: torch.device) -> Any:
    """The cap is a tensor. With dynamic shapes a float would become a symbol, which the backward pass cannot take."""
    held = torch.full((), cap, dtype=torch.float32, device=device)
    return lambda score, _batch, _head, _query, _key: torch.tanh(score / held) * held


def attend(q: Tensor, k: Tensor, v: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
    output, extras = compiled(flex.flex_attention)(
        *(x.transpose(0, 1)[None] for x in (q, k, v)),
        score_mod=_softcap_mod(params.softcap, q.device) if params.softcap else None,
        block_mask=_block_mask(forest, params.window, q.device),
        scale=params.scale,
        enable_gqa=True,
        return_aux=flex.AuxRequest(lse=True),
    )
    if params.sinks is not None:
        output = (output * torch.sigmoid(extras.lse - params.sinks[:, None])[..., None]).to(q.dtype)
    return output[0].transpose(0, 1)
