"""Forest attention from torch's CPU flash kernel.

Each segment is one causal call. A segment with children is one more call, unmasked, in which all its descendants
read its keys at once, so no key is ever copied.
"""

import sys

import torch

from skylift.devices import npu
from skylift.ops import blockwise_attention
from skylift.ops.attention_plain import Scoring
from skylift.ops.blockwise_attention import Merged, Pairing
from skylift.ops.forest import Forest
from skylift.ops.kernels import ANY

NAME, FEATURES, DTYPES = "attention", ("", "sinks", "stripes"), ANY
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def fits(device: torch.device) -> bool:
    return device.type == "cpu" and not npu.holds(device)


def takes(query: torch.Tensor) -> bool:
    return True


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, forest: Forest, scoring: Scoring
) -> torch.Tensor:
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    return blockwise_attention.attend(sys.modules[__name__], query, key, value, forest, scoring)


def _heads_first(x: torch.Tensor, rows: slice) -> torch.Tensor:
    return x[rows].transpose(0, 1)[None]


def _tokens_first(x: torch.Tensor) -> torch.Tensor:
    return x[0].transpose(0, 1)


def merge_into(
    merged: Merged,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pairing: Pairing,
    scoring: Scoring,
) -> None:
    for rows, seen, causal in pairing.blocks():
        inputs = _heads_first(query, rows), _heads_first(key, seen), _heads_first(value, seen)
        part, part_lse = map(_tokens_first, _flash(*inputs, 0.0, causal, scale=scoring.scale))
        if causal and pairing.is_whole:
            merged.output[rows], merged.lse[rows] = part, part_lse
        else:
            merged.add(rows, part, part_lse)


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
    for rows, seen, causal in pairing.blocks():
        inputs = (grad, rows), (query, rows), (key, seen), (value, seen), (output, rows), (lse, rows)
        parts = _flash_backward(*(_heads_first(*pair) for pair in inputs), 0.0, causal, scale=scoring.scale)
        for total, where, part in zip(totals, (rows, seen, seen), map(_tokens_first, parts), strict=True):
            if causal and pairing.is_whole:
                total[where] = part
            else:
                total[where].add_(part)
