"""Causal attention over a forest. Its cost is the sum of the segments' squares, never the square of the pack."""

from typing import Any

import torch
import torch.nn.functional as F

from skylift.ops import attention_cpu, attention_cuda, attention_plain, stripes
from skylift.ops.attention_plain import Scoring
from skylift.ops.forest import Forest
from skylift.ops.precision import compute_dtype, exact

_FORMS: tuple[Any, ...] = (attention_cpu, attention_cuda)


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
    with exact(query):
        for form in _FORMS:
            if form.supports(query, scoring):
                output = form.attend(*of_one_size(query, key, value), forest, scoring)
                return output[..., : value.shape[-1]] if value.shape[-1] < output.shape[-1] else output
        return attention_plain.attend(query, key, value, forest, scoring)


def of_one_size(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Flash kernels want one head size; latent attention has two. Zeros change no dot product."""
    size = max(x.shape[-1] for x in tensors)
    return [F.pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x for x in tensors]


def striped_form(query: torch.Tensor, scoring: Scoring) -> Any:
    """The module with this device's fastest `merge_into` and `add_gradients`."""
    return next((form for form in _FORMS if form.supports_stripes(query, scoring)), stripes)
