"""The attention backend for Ascend, on `npu_fusion_attention` in its TND (tokens, heads, dim) layout.

Limits and conventions are those of docs/zh/custom_APIs/torch_npu/torch_npu-npu_fusion_attention.md in Ascend/op-plugin.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from skylift.devices import npu
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.blockwise_attention import MAX_BLOCKS, Block, BlockKernel, BlockSchedule
from skylift.ops.forest import Forest
from skylift.ops.kernels import ALL_DTYPES

NAME, FEATURES, DTYPES = "Ascend attention", ("", "a window", "sinks", "blockwise merging"), ALL_DTYPES
runs_on = npu.is_npu
_MAX_TOKENS = 10**6  # in one call
_BOTTOM_RIGHT, _BAND = 3, 4  # values of sparse_mode


def accepts(q: Tensor) -> bool:
    return q.shape[1] <= 256 and q.shape[2] <= 768


@cache
def _causal_options(device: torch.device) -> dict[str, Any]:
    """This fixed pattern stands for a causal mask of any length. Without it the kernel silently masks nothing."""
    return {"atten_mask": torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1), "sparse_mode": _BOTTOM_RIGHT}


def _length_options(query_lengths: list[int], key_lengths: list[int]) -> dict[str, Any]:
    return {"actual_seq_qlen": list(accumulate(query_lengths)), "actual_seq_kvlen": list(accumulate(key_lengths))}


def _calls(forest: Forest) -> Iterator[tuple[list[int], list[int]]]:
    """Split the segments into calls within the kernel's limits. Yield each call's query lengths and key lengths."""
    queries: list[int] = []
    keys: list[int] = []
    total = 0
    for segment in forest.segments:
        if keys and (len(keys) == MAX_BLOCKS or total + segment.position + len(segment) > _MAX_TOKENS):
            yield queries, keys
            queries, keys, total = [], [], 0
        queries.append(len(segment))
        keys.append(segment.position + len(segment))
        total += keys[-1]
    yield queries, keys


def attend(q: Tensor, k: Tensor, v: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
    if (index := forest.varlen(q.device).key_index) is not None:
        k, v = k.index_select(0, index), v.index_select(0, index)
    options = _causal_options(q.device) | {"scale": params.scale}
    if params.window:
        options |= {"sparse_mode": _BAND, "pre_tockens": params.window - 1, "next_tockens": 0}
    if params.sinks is not None:
        options["sink"] = params.sinks.float()
    calls, outputs = list(_calls(forest)), []
    parts = (x.split([sum(call[side]) for call in calls]) for x, side in ((q, 0), (k, 1), (v, 1)))
    for lengths, *qkv in zip(calls, *parts, strict=True):
        options |= _length_options(*lengths)
        outputs.append(npu.library().npu_fusion_attention(*qkv, q.shape[1], "TND", **options)[0])
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _split(schedule: BlockSchedule, _: AttentionParams, device: torch.device) -> Iterator[Block]:
    """One call for each group of blocks. The mask is the call's keyword arguments."""
    for group in schedule.groups:
        lengths = ([span.stop - span.start for span in side] for side in zip(*group.blocks, strict=True))
        # Without softmax_layout, the softmax statistics are stored head by head, whatever their shape says.
        options = _length_options(*lengths) | {"softmax_layout": "TND"}
        yield replace(group.varlen(device), mask=options | (_causal_options(device) if group.causal else {}))


def _forward(q: Tensor, k: Tensor, v: Tensor, mask: Any, params: AttentionParams) -> Sequence[Tensor]:
    results = npu.library().npu_fusion_attention(q, k, v, q.shape[1], "TND", scale=params.scale, **mask)
    output, softmax_max, softmax_sum = results[:3]
    return output, softmax_max[..., 0] + softmax_sum[..., 0].log()


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor, mask: Any, params: AttentionParams
) -> Sequence[Tensor]:
    lse = lse[..., None].repeat(1, 1, 8)  # The kernel computes exp(score - max) / sum, so max = lse and sum = 1 serve.
    options = mask | {"softmax_max": lse, "softmax_sum": torch.ones_like(lse), "attention_in": output}
    kernel = npu.library().npu_fusion_attention_grad
    return kernel(q, k, v, grad, q.shape[1], "TND", scale_value=params.scale, **options)[:3]


BLOCK_KERNEL = BlockKernel(_split, _forward, _backward)
