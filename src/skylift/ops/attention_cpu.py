"""The attention backend for CPUs, on torch's CPU flash kernel.

Each segment is one causal call. A segment with children takes one more call, unmasked, in which all its descendants
read its keys at once, so no key is ever copied.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from skylift.ops.attention_reference import AttentionParams
from skylift.ops.blockwise_attention import Block, BlockKernel, BlockSchedule
from skylift.ops.forest import Forest
from skylift.ops.kernels import ALL_DTYPES, is_cpu
from skylift.torch_compat import cpu_flash_attention, cpu_flash_attention_backward

NAME, FEATURES, DTYPES = "attention", ("", "sinks", "blockwise merging"), ALL_DTYPES
runs_on = is_cpu


def accepts(q: Tensor) -> bool:
    return True


def attend(q: Tensor, k: Tensor, v: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    return BLOCK_KERNEL.attend(q, k, v, forest, params)


def _split(schedule: BlockSchedule, *_: object) -> Iterator[Block]:
    return (Block(rows, columns, causal, causal and schedule.is_whole) for rows, columns, causal in schedule.blocks())


def _call(kernel: Any, *arguments: Any) -> list[Tensor]:
    """Both kernels take and return [1, heads, tokens, ...], where we have [tokens, heads, ...]."""
    *tensors, causal, params = arguments
    results = kernel(*(x.transpose(0, 1)[None] for x in tensors), 0.0, causal, scale=params.scale)
    return [x[0].transpose(0, 1) for x in results]


BLOCK_KERNEL = BlockKernel(_split, partial(_call, cpu_flash_attention), partial(_call, cpu_flash_attention_backward))
