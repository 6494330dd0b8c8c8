"""Causal attention over a forest. Its cost is the sum of the segments' squares, never the square of the pack."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from skylift.ops import (
    attention_cpu,
    attention_cuda,
    attention_flex,
    attention_npu,
    attention_plain,
    blockwise_attention,
)
from skylift.ops.attention_plain import Scoring
from skylift.ops.forest import Forest, Segment
from skylift.ops.kernels import Kernel, Make
from skylift.ops.precision import compute_dtype, exact

_FORMS: tuple[Any, ...] = (attention_npu, attention_cpu, attention_cuda, attention_flex)  # best first
OP_NAMES = ("flash_attention", "varlen_attn", "npu_fusion_attention", "flex_attention")  # within those that torch gives
_FEATURES = {
    "": Scoring(0.2),
    "a window": Scoring(0.2, window=40),
    "a soft cap": Scoring(0.2, softcap=3.0),
    "sinks": Scoring(0.2),
    "stripes": Scoring(0.2),
}


def attend(
    query: torch.Tensor,  # [tokens, heads, dim]
    key: torch.Tensor,  # [tokens, key heads, dim]
    value: torch.Tensor,  # [tokens, key heads, value dim]
    forest: Forest,
    scoring: Scoring,
) -> torch.Tensor:  # [tokens, heads, value dim]
    """Run the fastest form that this device has for `scoring`."""
    dtype = compute_dtype(query)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    scoring = scoring.within(forest.longest_path)
    needs = {"a window": scoring.window, "a soft cap": scoring.softcap, "sinks": scoring.sinks is not None}
    with exact(query):
        if form := _form(query, scoring, [feature for feature, needed in needs.items() if needed] or [""]):
            output = form.attend(*of_one_size(query, key, value), forest, scoring)
            return output[..., : value.shape[-1]] if value.shape[-1] < output.shape[-1] else output
        return attention_plain.attend(query, key, value, forest, scoring)


def of_one_size(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Flash kernels want one head size; latent attention has two. Zeros change no dot product."""
    size = max(x.shape[-1] for x in tensors)
    return [F.pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x for x in tensors]


def striped_form(query: torch.Tensor, scoring: Scoring) -> Any:
    """The module with this device's fastest `merge_into` and `add_gradients`."""
    return (not scoring.window and not scoring.softcap and _form(query, scoring, ["stripes"])) or blockwise_attention


def _form(query: torch.Tensor, scoring: Scoring, features: list[str]) -> Any:
    for form in () if scoring.dropout else _FORMS:
        kernels = [_KERNELS.get((form, feature)) for feature in features]
        if all(kernels) and form.takes(query) and all(kernel and kernel.takes(query) for kernel in kernels):
            return form
    return None


def _case(form: Any, feature: str, make: Make, size: int) -> tuple[Callable[..., Any], Callable[..., Any], list[Any]]:
    """A prefix with two branches, and a second root."""
    a, b, c, d = (size * end for end in (70, 101, 150, 192))
    forest = Forest([Segment(0, a), Segment(a, b, 0, a), Segment(b, c, 0, a), Segment(c, d)])

    def run(function: Any, query: Any, key: Any, value: Any, sinks: Any = None) -> torch.Tensor:
        return function(query, key, value, forest, replace(_FEATURES[feature], sinks=sinks))

    inputs = [make(d, 8, 64), make(d, 2, 64), make(d, 2, 64), *([make(8)] if feature == "sinks" else [])]
    fast = partial(blockwise_attention.attend, form) if feature == "stripes" else form.attend
    return partial(run, fast), partial(run, attention_plain.attend), inputs


_KERNELS = {
    (form, feature): Kernel(
        form.NAME + (feature and f" with {feature}"), form.fits, partial(_case, form, feature), form.DTYPES
    )
    for form in _FORMS
    for feature in form.FEATURES
}
