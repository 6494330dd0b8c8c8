"""Forest attention from Ascend's `npu_fusion_attention`, in its TND layout.

Limits and conventions are those of docs/zh/custom_APIs/torch_npu/torch_npu-npu_fusion_attention.md in Ascend/op-plugin.
"""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import Any

import torch

from skylift.devices import npu
from skylift.ops.attention_plain import Scoring
from skylift.ops.blockwise_attention import MOST_BLOCKS, Merged, Pairing, Wave
from skylift.ops.forest import Forest
from skylift.ops.kernels import ANY

NAME, FEATURES, DTYPES = "Ascend attention", ("", "a window", "sinks", "stripes"), ANY
MOST_TOKENS = 10**6
_BOTTOM_RIGHT, _BAND = 3, 4  # values of sparse_mode


def fits(device: torch.device) -> bool:
    return npu.holds(device)


def takes(query: torch.Tensor) -> bool:
    return query.shape[1] <= 256 and query.shape[2] <= 768


@cache
def _mask(device: torch.device) -> torch.Tensor:
    """The kernel's fixed pattern for a causal mask of any length. Without it, it attends to everything."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def _calls(forest: Forest) -> Iterator[tuple[list[int], list[int]]]:
    """The lengths of the queries and of the keys, for as many segments as one call takes."""
    queries: list[int] = []
    keys: list[int] = []
    total = 0
    for segment in forest.segments:
        if keys and (len(keys) == MOST_BLOCKS or total + segment.position + len(segment) > MOST_TOKENS):
            yield queries, keys
            queries, keys, total = [], [], 0
        queries.append(len(segment))
        keys.append(segment.position + len(segment))
        total += keys[-1]
    yield queries, keys


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, forest: Forest, scoring: Scoring
) -> torch.Tensor:
    if (index := forest.varlen(query.device).key_index) is not None:
        key, value = key.index_select(0, index), value.index_select(0, index)
    options: dict[str, Any] = {"atten_mask": _mask(query.device), "scale": scoring.scale, "sparse_mode": _BOTTOM_RIGHT}
    if scoring.window:
        options |= {"sparse_mode": _BAND, "pre_tockens": scoring.window - 1, "next_tockens": 0}
    if scoring.sinks is not None:
        options["sink"] = scoring.sinks.float()
    calls, outputs = list(_calls(forest)), []
    parts = (x.split([sum(call[side]) for call in calls]) for x, side in ((query, 0), (key, 1), (value, 1)))
    for (queries, keys), *inputs in zip(calls, *parts, strict=True):
        ends = {"actual_seq_qlen": list(accumulate(queries)), "actual_seq_kvlen": list(accumulate(keys))}
        outputs.append(npu.library().npu_fusion_attention(*inputs, query.shape[1], "TND", **ends, **options)[0])
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _options(wave: Wave, device: torch.device) -> dict[str, Any]:
    ends = [list(accumulate(span.stop - span.start for span in side)) for side in zip(*wave.blocks, strict=True)]
    # Without softmax_layout, the statistics come head by head within each block, whatever their shape says.
    options = {"actual_seq_qlen": ends[0], "actual_seq_kvlen": ends[1], "softmax_layout": "TND"}
    return options | ({"atten_mask": _mask(device), "sparse_mode": _BOTTOM_RIGHT} if wave.causal else {})


def merge_into(
    merged: Merged, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pairing: Pairing, scoring: Scoring
) -> None:
    for wave in pairing.waves:
        rows, seen, _ = wave.packed(query.device)
        inputs = query[rows], key[seen], value[seen], query.shape[1], "TND"
        part, largest, total, *_ = npu.library().npu_fusion_attention(
            *inputs, scale=scoring.scale, **_options(wave, query.device)
        )
        merged.add(rows, part, largest[..., 0] + total[..., 0].log())


def add_gradients(
    totals: tuple[torch.Tensor, ...],
    grad: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    lse: torch.Tensor,
    pairing: Pairing,
    scoring: Scoring,
) -> None:
    for wave in pairing.waves:
        rows, seen, _ = wave.packed(query.device)
        inputs = query[rows], key[seen], value[seen], grad[rows], query.shape[1], "TND"
        largest = lse[rows, :, None].repeat(1, 1, 8)  # the weights are exp(score - max) / sum
        merged = {"softmax_max": largest, "softmax_sum": torch.ones_like(largest), "attention_in": output[rows]}
        parts = npu.library().npu_fusion_attention_grad(
            *inputs, scale_value=scoring.scale, **merged, **_options(wave, query.device)
        )
        for total, where, part in zip(totals, (rows, seen, seen), parts[:3], strict=True):
            total.index_add_(0, where, part.float())
