"""Causal attention over packed sequences with shared prefixes (a `Forest`), on the fastest backend that is usable.

The cost is the sum of the sequences' squared lengths, never the square of the whole pack. A backend is a module with:
its `NAME`, `FEATURES` and `DTYPES`; `runs_on(device)` and `accepts(q)`; `attend`, like the one here; and, if it lists
the feature "blockwise merging", a `BLOCK_KERNEL` for ring attention.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from skylift.ops import (
    attention_cpu,
    attention_cpu_bf16,
    attention_cuda,
    attention_flex,
    attention_npu,
    attention_reference,
)
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.blockwise_attention import REFERENCE, BlockKernel, partial_schedule
from skylift.ops.forest import Forest, Segment
from skylift.ops.kernels import Case, Kernel, Randn
from skylift.ops.precision import compute_dtype, no_autocast

# In order of preference.
_BACKENDS: tuple[Any, ...] = (attention_npu, attention_cpu_bf16, attention_cpu, attention_cuda, attention_flex)


def attend(q: Tensor, k: Tensor, v: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
    """`q` is [tokens, heads, dim], `k` [tokens, KV heads, dim] and `v` [tokens, KV heads, value dim].

    The result is [tokens, heads, value dim].
    """
    dtype = compute_dtype(q)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    params = params.for_length(forest.longest_path)
    with no_autocast(q):
        if forest.bidirectional and not params.dropout:  # Only a GPU's block kernel has sliding windows.
            kernel = select_block_kernel(q, params, ring=not q.is_cuda)
            padded_q, padded_k, padded_v = pad_head_dims(q.contiguous(), k.contiguous(), v.contiguous())
            return kernel.attend(padded_q, padded_k, padded_v, forest, params)[..., : v.shape[-1]]
        if backend := _select_backend(q, params, _features(params)):
            output = backend.attend(*pad_head_dims(q, k, v), forest, params)
            return output[..., : v.shape[-1]] if v.shape[-1] < output.shape[-1] else output
        return attention_reference.attend(q, k, v, forest, params)


def attend_from(
    has_queries: tuple[bool, ...], q: Tensor, k: Tensor, v: Tensor, forest: Forest, params: AttentionParams
) -> Tensor:
    """`attend` without gradients, where `q` and the result have only the tokens of the segments that have queries."""
    dtype, params, value_dim = compute_dtype(q), params.for_length(forest.longest_path), v.shape[-1]
    q, k, v = pad_head_dims(*(x.to(dtype).contiguous() for x in (q, k, v)))
    with no_autocast(q):
        schedule = partial_schedule(forest, has_queries)
        return select_block_kernel(q, params).output_and_lse(q, k, v, schedule, params)[0][..., :value_dim]


def pad_head_dims(*tensors: Tensor) -> list[Tensor]:
    """Flash kernels need one head dim, and latent attention (MLA) has two. Padding with zeros changes no product."""
    size = max(x.shape[-1] for x in tensors)
    return [F.pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x for x in tensors]


def select_block_kernel(q: Tensor, params: AttentionParams, ring: bool = True) -> BlockKernel:
    """The fastest usable kernel for blockwise attention. In a ring, only the reference has windows and soft caps."""
    if ring and (params.window or params.softcap):
        return REFERENCE
    backend = _select_backend(q, params, ["blockwise merging", *([] if ring else _features(params))])
    return backend.BLOCK_KERNEL if backend else REFERENCE


def _features(params: AttentionParams) -> list[str]:
    needs = {"a window": params.window, "a soft cap": params.softcap, "sinks": params.sinks is not None}
    return [feature for feature, needed in needs.items() if needed] or [""]


def _select_backend(q: Tensor, params: AttentionParams, features: list[str]) -> Any:
    for backend in () if params.dropout else _BACKENDS:
        kernels = [_KERNELS.get((backend, feature)) for feature in features]
        if all(kernels) and backend.accepts(q) and all(kernel and kernel.usable_for(q) for kernel in kernels):
            return backend
    return None


def _case(backend: Any, feature: str, randn: Randn, size: int) -> Case:
    """The forest has a prefix with two branches, and a second root."""
    a, b, c, d = (size * end for end in (70, 101, 150, 192))
    forest = Forest([Segment(0, a), Segment(a, b, 0, a), Segment(b, c, 0, a), Segment(c, d)])
    params = AttentionParams(0.2, 40 if feature == "a window" else None, 3.0 if feature == "a soft cap" else None)

    def run(function: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return function(q, k, v, forest, replace(params, sinks=sinks))

    inputs = [randn(d, 8, 64), randn(d, 2, 64), randn(d, 2, 64), *([randn(8)] if feature == "sinks" else [])]
    fast = backend.BLOCK_KERNEL.attend if feature == "blockwise merging" else backend.attend
    return partial(run, fast), partial(run, attention_reference.attend), inputs


# Each feature is checked and disabled by itself. The feature "" is plain causal attention.
_KERNELS = {
    (x, feature): Kernel(x.NAME + (feature and f" with {feature}"), x.runs_on, partial(_case, x, feature), x.DTYPES)
    for x in _BACKENDS
    for feature in x.FEATURES
}
