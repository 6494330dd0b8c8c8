"""The attention backend for GPUs, on torch's varlen flash kernel, whose causal mask is aligned at the bottom right."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from skylift import torch_compat
from skylift.console import warn
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.blockwise_attention import BlockKernel
from skylift.ops.forest import Forest
from skylift.ops.kernels import HALF_DTYPES

NAME, FEATURES, DTYPES = "varlen flash attention", ("", "a window", "blockwise merging"), HALF_DTYPES


@cache
def _varlen_attn() -> Any:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        pass
    else:
        if _has_parameter(varlen_attn, "window_size") and _has_parameter(varlen_attn, "scale"):
            return varlen_attn
    warn(f"torch {torch.__version__} has no usable varlen flash attention, so a slower kernel runs. Upgrade to 2.11.")
    return None


@cache
def _has_parameter(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) and _varlen_attn() is not None


def accepts(q: Tensor) -> bool:
    return q.shape[-1] <= 256 and q.shape[-1] % 8 == 0


def attend(q: Tensor, k: Tensor, v: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
    kernel, layout = _varlen_attn(), forest.varlen(q.device)
    if layout.key_index is not None:
        k, v = k.index_select(0, layout.key_index), v.index_select(0, layout.key_index)
    options = {"scale": params.scale, "window_size": (params.window - 1 if params.window else -1, 0)}
    if (group := q.shape[1] // k.shape[1]) > 1:
        if _has_parameter(kernel, "enable_gqa"):
            options["enable_gqa"] = True
        else:
            k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    lengths = layout.cu_seqlens_q, layout.cu_seqlens_k, layout.max_seqlen_q, layout.max_seqlen_k
    return kernel(q.contiguous(), k.contiguous(), v.contiguous(), *lengths, **options)


def _forward(q: Tensor, k: Tensor, v: Tensor, mask: Any, params: AttentionParams) -> Sequence[Tensor]:
    *lengths, causal = mask
    output, lse, *_ = torch_compat.varlen_flash_attention(q, k, v, *lengths, 0.0, causal, False, scale=params.scale)
    return output, lse.T


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor, mask: Any, params: AttentionParams
) -> Sequence[Tensor]:
    *lengths, causal = mask
    tensors = grad, q, k, v, output, lse.T.contiguous()
    rng_state = q.new_zeros(2, dtype=torch.uint64), q.new_empty(0)  # unused, since there is no dropout
    return torch_compat.varlen_flash_attention_backward(*tensors, *lengths, 0.0, causal, *rng_state, scale=params.scale)


BLOCK_KERNEL = BlockKernel(lambda schedule, _, device: (x.varlen(device) for x in schedule.groups), _forward, _backward)
