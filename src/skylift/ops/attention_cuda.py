"""Forest attention from torch's varlen flash kernel, whose causal mask is aligned at the bottom right."""

import inspect
from collections.abc import Callable
from functools import cache

import torch

from skylift.console import warn
from skylift.ops.attention_plain import Scoring
from skylift.ops.forest import Forest

Kernel = Callable[..., torch.Tensor]


@cache
def _kernel() -> Kernel | None:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        pass
    else:
        if {"window_size", "scale"} <= inspect.signature(varlen_attn).parameters.keys():
            return varlen_attn  # type: ignore[return-value]
    warn(f"torch {torch.__version__} has no usable varlen flash attention, so a slower form runs. Upgrade to 2.11.")
    return None


def supports(query: torch.Tensor, scoring: Scoring) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and query.shape[-1] <= 256
        and query.shape[-1] % 8 == 0
        and not (scoring.softcap or scoring.dropout or scoring.sinks is not None)
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and _kernel() is not None
    )


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    forest: Forest,
    scoring: Scoring,
    kernel: Kernel | None = None,
) -> torch.Tensor:
    kernel = kernel or _kernel()
    assert kernel is not None
    layout = forest.varlen(query.device)
    if layout.key_index is not None:
        key, value = key.index_select(0, layout.key_index), value.index_select(0, layout.key_index)
    options = {}
    if (group := query.shape[1] // key.shape[1]) > 1:
        if _takes_grouped_heads(kernel):
            options["enable_gqa"] = True
        else:
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    return kernel(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        layout.query_ends,
        layout.key_ends,
        layout.longest_query,
        layout.longest_key,
        scale=scoring.scale,
        window_size=(scoring.window - 1 if scoring.window else -1, 0),
        **options,
    )


@cache
def _takes_grouped_heads(kernel: Kernel) -> bool:
    return "enable_gqa" in inspect.signature(kernel).parameters
