"""The attention backend for GPUs, on the varlen kernels of FlashAttention and cuDNN.

Packed sequences take one call. Shared prefixes take one more for each level of the tree, in which all the descendants
of a prefix read its keys at once, so those are not copied for each branch.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from skylift import torch_compat
from skylift.ops import attention_cudnn
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.blockwise_attention import Block, BlockKernel, BlockSchedule, VarlenMask
from skylift.ops.kernels import HALF_DTYPES

NAME, FEATURES, DTYPES = "varlen flash attention", ("", "a window", "sinks", "blockwise merging"), HALF_DTYPES


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def accepts(q: Tensor) -> bool:
    return q.shape[-1] <= 256 and q.shape[-1] % 8 == 0


def _split(schedule: BlockSchedule, params: AttentionParams, device: torch.device) -> Iterator[Block]:
    """A window cuts across the blocks, so then each segment gets a copy of the ancestors' keys that it can reach."""
    if not params.window:
        yield from (group.varlen(device) for group in schedule.groups)
        return
    assert schedule.is_whole
    layout, everything = schedule.forest.varlen(device, params.window), slice(0, schedule.forest.tokens)
    mask = VarlenMask(layout.cu_seqlens_q, layout.cu_seqlens_k, layout.max_seqlen_q, layout.max_seqlen_k, True, 0.0)
    yield Block(everything, everything if layout.key_index is None else layout.key_index, mask)


def _flash_options(params: AttentionParams) -> dict[str, Any]:
    """The kernel aligns its causal mask and its window at the bottom right."""
    window = {"window_size_left": params.window - 1, "window_size_right": 0} if params.window else {}
    return {"scale": params.scale, **window}


def _forward(q: Tensor, k: Tensor, v: Tensor, mask: VarlenMask, params: AttentionParams) -> Sequence[Tensor]:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if attention_cudnn.is_faster(q, mask):
        return attention_cudnn.forward(q, k, v, mask, params)
    kernel = partial(torch_compat.varlen_flash_attention, **_flash_options(params))
    output, lse, *_ = kernel(q, k, v, *mask.lengths, 0.0, mask.causal, False)
    return output, lse.T


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    lse: Tensor,
    mask: VarlenMask,
    params: AttentionParams,
) -> Sequence[Tensor]:
    grad, q, k, v, output = (x.contiguous() for x in (grad, q, k, v, output))
    if attention_cudnn.is_faster(q, mask):
        return attention_cudnn.backward(grad, q, k, v, output, lse, mask, params)
    rng_state = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)  # unused, since there is no dropout
    kernel = partial(torch_compat.varlen_flash_attention_backward, **_flash_options(params))
    return kernel(grad, q, k, v, output, lse.T.contiguous(), *mask.lengths, 0.0, mask.causal, *rng_state)


BLOCK_KERNEL = BlockKernel(_split, _forward, _backward)
attend = BLOCK_KERNEL.attend
