"""The attention backend for CPUs, on torch's CPU flash kernel.

Each segment is one causal call. A segment with children takes one more call, unmasked, in which all its descendants
read its keys at once, so no key is ever copied.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from skylift.ops.attention_reference import AttentionParams
from skylift.ops.blockwise_attention import Block, BlockKernel, BlockSchedule
from skylift.ops.forest import Forest
from skylift.ops.kernels import ALL_DTYPES, is_cpu
from skylift.torch_compat import cpu_flash_attention, cpu_flash_attention_backward, is_older_than

NAME, FEATURES, DTYPES = "attention", ("", "sinks", "blockwise merging"), ALL_DTYPES
runs_on = is_cpu
_REPEATS_KV = is_older_than(2, 9)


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


def _repeated(q: Tensor, *kv: Tensor) -> list[Tensor]:
    """A KV head for each query head. Before torch 2.9 the kernels read out of bounds if they get fewer."""
    return [x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) if _REPEATS_KV else x for x in kv]


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    return _call(cpu_flash_attention, q, *_repeated(q, k, v), *rest)


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    q_grad, *kv_grads = _call(cpu_flash_attention_backward, grad, q, *_repeated(q, k, v), *rest)
    return [q_grad, *(x.unflatten(1, (k.shape[1], -1)).sum(dim=2) if _REPEATS_KV else x for x in kv_grads)]


BLOCK_KERNEL = BlockKernel(_split, _forward, _backward)
