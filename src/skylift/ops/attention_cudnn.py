"""cuDNN's varlen attention, which unlike FlashAttention-2 uses the matmul instructions of Hopper and Blackwell.

torch builds a cuDNN plan for each new shape, in about 40 ms, and before 2.14 builds it for every call (PyTorch pull
request 191576). So sizes are rounded up until only a few occur. The padding is a copy, which only long sequences repay.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from skylift import torch_compat
from skylift.ops import attention_reference
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.blockwise_attention import BlockKernel, VarlenMask
from skylift.ops.forest import Forest, Segment
from skylift.ops.kernels import HALF_DTYPES, Case, Kernel, Randn

_MIN_KEYS_PER_QUERY = 1024


def is_faster(q: Tensor, mask: VarlenMask) -> bool:
    if mask.keys_per_query < _MIN_KEYS_PER_QUERY or mask.max_seqlen_q <= 128 or q.shape[-1] > 128:
        return False
    # Its backward pass adds up with atomics, whatever torch is told.
    return not torch.are_deterministic_algorithms_enabled() and _KERNEL.usable_for(q)


def forward(q: Tensor, k: Tensor, v: Tensor, mask: VarlenMask, params: AttentionParams) -> Sequence[Tensor]:
    inputs = *map(_padded, (q, k, v)), None, *_lengths(mask)
    output, lse, *_ = torch_compat.cudnn_attention(*inputs, True, 0.0, mask.causal, False, scale=params.scale)
    return output[: len(q)], lse.T[: len(q)]


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    lse: Tensor,
    mask: VarlenMask,
    params: AttentionParams,
) -> Sequence[Tensor]:
    seed = q.new_empty((), dtype=torch.int64)  # unused, since there is no dropout
    inputs = *map(_padded, (grad, q, k, v, output)), _padded(lse).T.contiguous(), seed, seed, None, *_lengths(mask)
    grads = torch_compat.cudnn_attention_backward(*inputs, 0.0, mask.causal, scale=params.scale)
    return [padded[: len(x)] for padded, x in zip(grads, (q, k, v), strict=True)]


def _padded(x: Tensor) -> Tensor:
    """To one of four lengths between each two powers of two. No sequence includes the new rows."""
    extra = -len(x) % (1 << max(len(x).bit_length() - 3, 0))
    return F.pad(x, (0, 0) * (x.ndim - 1) + (0, extra)) if extra else x


def _lengths(mask: VarlenMask) -> tuple[Any, ...]:
    return mask.cu_seqlens_q, mask.cu_seqlens_k, *(1 << (longest - 1).bit_length() for longest in mask.lengths[2:])


def _runs_on(device: torch.device) -> bool:
    if device.type != "cuda" or torch_compat.is_older_than(2, 14):
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10) and (torch.backends.cudnn.version() or 0) >= 91800


def _case(randn: Randn, size: int) -> Case:
    """A prefix with two branches, and a second root. No call has a length that needs no padding."""
    a, b, c, d = (size * end for end in (270, 431, 650, 803))
    forest = Forest([Segment(0, a), Segment(a, b, 0, a), Segment(b, c, 0, a), Segment(c, d)])
    kernel = BlockKernel(lambda schedule, _, device: (x.varlen(device) for x in schedule.groups), forward, backward)
    fast, reference = (
        partial(x, forest=forest, params=AttentionParams(0.1)) for x in (kernel.attend, attention_reference.attend)
    )
    return fast, reference, [randn(d, 8, 128), randn(d, 2, 128), randn(d, 2, 128)]


_KERNEL = Kernel("cuDNN attention", _runs_on, _case, HALF_DTYPES)
