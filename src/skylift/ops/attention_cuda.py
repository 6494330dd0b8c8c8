"""Forest attention from torch's varlen flash kernel, whose causal mask is aligned at the bottom right."""

import inspect
from collections.abc import Callable
from functools import cache

import torch

from skylift.console import warn
from skylift.ops.attention_plain import Scoring
from skylift.ops.blockwise_attention import Merged, Pairing
from skylift.ops.forest import Forest
from skylift.ops.kernels import HALF

NAME, FEATURES, DTYPES = "varlen flash attention", ("", "a window", "stripes"), HALF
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


def fits(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) and _kernel() is not None


def takes(query: torch.Tensor) -> bool:
    return query.shape[-1] <= 256 and query.shape[-1] % 8 == 0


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


# Stripes call the kernel under varlen_attn, since its backward must be given the merged output and log-sum-exp.
_flash = torch.ops.aten._flash_attention_forward
_flash_backward = torch.ops.aten._flash_attention_backward


def merge_into(
    merged: Merged, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pairing: Pairing, scoring: Scoring
) -> None:
    for wave in pairing.waves:
        rows, seen, sizes = wave.packed(query.device)
        part, lse, *_ = _flash(
            query[rows], key[seen], value[seen], *sizes, 0.0, wave.causal, False, scale=scoring.scale
        )
        merged.add(rows, part, lse.T)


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
    no_dropout = query.new_zeros(2, dtype=torch.uint64), query.new_empty(0)
    for wave in pairing.waves:
        rows, seen, sizes = wave.packed(query.device)
        inputs = grad[rows], query[rows], key[seen], value[seen], output[rows], lse[rows].T.contiguous()
        parts = _flash_backward(*inputs, *sizes, 0.0, wave.causal, *no_dropout, scale=scoring.scale)
        for total, where, part in zip(totals, (rows, seen, seen), parts, strict=True):
            total.index_add_(0, where, part.float())
