"""Ring attention (arXiv:2310.01889) over stripes (arXiv:2311.09431): token t of the run is on rank t mod N.

Each rank then has an even share of every document's causal work, with no padding inside the run, and a shared prefix
stays shared. Keys and values travel to the next rank while the present ones are in use.
"""

from collections.abc import Iterator
from typing import Any

import torch

from skylift.distributed.collectives import Axis
from skylift.ops import attention, blockwise_attention
from skylift.ops.attention_plain import Scoring
from skylift.ops.blockwise_attention import Pairing
from skylift.ops.forest import Forest
from skylift.ops.precision import compute_dtype, exact


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, forest: Forest, scoring: Scoring, axis: Axis
) -> torch.Tensor:
    dtype, size = compute_dtype(query), value.shape[-1]
    query, key, value = attention.of_one_size(query.to(dtype), key.to(dtype), value.to(dtype))
    scoring = scoring.within(forest.longest_path)
    return _Ring.apply(query.contiguous(), torch.stack([key, value]), scoring.sinks, forest, scoring, axis)[..., :size]


def _visits(pairs: torch.Tensor, forest: Forest, axis: Axis) -> Iterator[tuple[torch.Tensor, Pairing]]:
    """Each rank's keys and values in turn, this rank's own first."""
    for step in range(axis.size):
        coming = axis.pass_on(pairs) if step + 1 < axis.size else None
        yield pairs, blockwise_attention.pairing(forest, axis.size, axis.index, (axis.index - step) % axis.size)
        pairs = coming() if coming else pairs


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        pairs: torch.Tensor,
        sinks: torch.Tensor | None,
        forest: Forest,
        scoring: Scoring,
        axis: Axis,
    ) -> torch.Tensor:
        form = attention.striped_form(query, scoring)
        merged = blockwise_attention.Merged.empty(query)
        with exact(query):
            for visiting, pairing in _visits(pairs, forest, axis):
                form.merge_into(merged, query, *visiting, pairing, scoring)
        output, lse = merged.finished(sinks, query.dtype)
        ctx.save_for_backward(query, pairs, sinks, output, lse)
        ctx.facts = form, forest, scoring, axis
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """The gradient of a rank's keys and values follows them round the ring, and is home after the last step."""
        query, pairs, sinks, output, lse = ctx.saved_tensors
        form, forest, scoring, axis = ctx.facts
        grad, query_grad = grad.contiguous(), torch.zeros_like(query, dtype=torch.float32)
        coming: Any = None
        for visiting, pairing in _visits(pairs, forest, axis):
            grads = torch.zeros_like(pairs, dtype=torch.float32)
            form.add_gradients((query_grad, *grads), grad, query, *visiting, output, lse, pairing, scoring)
            coming = axis.pass_on(grads.add_(coming()) if coming else grads)
        sink_grad = blockwise_attention.sink_gradient(sinks, grad, output, lse)
        return query_grad.to(query.dtype), coming().to(pairs.dtype), sink_grad, None, None, None
