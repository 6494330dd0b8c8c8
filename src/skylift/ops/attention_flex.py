"""Forest attention from FlexAttention, for what the varlen kernel lacks on a GPU: soft caps, sinks and fp32.

In depth-first order, a key is seen from its own place to the end of its segment's descendants.
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from skylift.ops.attention_plain import Scoring
from skylift.ops.forest import Forest
from skylift.ops.kernels import ANY

NAME, FEATURES, DTYPES = "FlexAttention", ("", "a window", "a soft cap", "sinks"), ANY
_BLOCK = 128


def fits(device: torch.device) -> bool:
    return device.type == "cuda"


def takes(query: torch.Tensor) -> bool:
    return 16 <= query.shape[-1] <= 256


@cache
def _compiled(function: Any) -> Any:
    """Uncompiled, both the mask and the attention build the whole square."""
    return torch.compile(function, dynamic=True)


@lru_cache(maxsize=16)
def _mask(forest: Forest, window: int | None, device: torch.device) -> Any:
    extra = -forest.tokens % _BLOCK  # the kernel may ask about the rest of the last block
    reach = np.repeat(forest.subtree_ends, [len(segment) for segment in forest.segments])
    ends, positions = (torch.from_numpy(np.pad(x, (0, extra))).to(device) for x in (reach, forest.positions()))
    oldest = positions - (window or 2**30)

    def sees(_batch: Any, _head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < ends[key]) & (positions[key] > oldest[query])

    return _compiled(create_block_mask)(sees, None, None, forest.tokens, forest.tokens, device)


@cache
def _capping(cap: float) -> Any:
    return lambda score, _batch, _head, _query, _key: torch.tanh(score / cap) * cap


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, forest: Forest, scoring: Scoring
) -> torch.Tensor:
    output, lse = _compiled(flex_attention)(
        *(x.transpose(0, 1)[None] for x in (query, key, value)),
        score_mod=_capping(scoring.softcap) if scoring.softcap else None,
        block_mask=_mask(forest, scoring.window, query.device),
        scale=scoring.scale,
        enable_gqa=True,
        return_lse=True,
    )
    if scoring.sinks is not None:
        output = (output * torch.sigmoid(lse - scoring.sinks[:, None])[..., None]).to(query.dtype)
    return output[0].transpose(0, 1)
