"""Causal attention over a forest. Its cost is the sum of the segments' squares, never the square of the pack."""

import torch
import torch.nn.functional as F

from skylift.ops import attention_cpu, attention_cuda, attention_plain
from skylift.ops.attention_plain import Scoring
from skylift.ops.forest import Forest
from skylift.ops.precision import compute_dtype, exact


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
        for form in (attention_cpu, attention_cuda):
            if form.supports(query, scoring):
                # Flash kernels want one head size; latent attention has two. Zeros change no dot product.
                size = max(query.shape[-1], value.shape[-1])
                padded = [F.pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x for x in (query, key, value)]
                output = form.attend(*padded, forest, scoring)
                return output[..., : value.shape[-1]] if value.shape[-1] < size else output
        return attention_plain.attend(query, key, value, forest, scoring)
