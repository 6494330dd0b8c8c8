"""Ascend's kernels for MoE layers: the grouped matmul, and the permutation of tokens by expert.

The limits are from torch_npu-npu_grouped_matmul.md and codegen/templates/_op_plugin_docs.py in Ascend/op-plugin. The
grouped matmul has no backward there; the one below is how Ascend/MindSpeed calls it.
"""

from typing import Any

import torch

from skylift.devices import npu

_BY_ROWS, _BY_INNER = 0, 2  # values of group_type


def accepts_weights(shape: torch.Size) -> bool:
    """`shape` is that of the down projections, [experts, hidden, width] or its transpose."""
    return shape[0] <= 1024 and 2 * max(shape[1:]) < 65536


def accepts_routing(top_k_index: torch.Tensor) -> bool:
    return top_k_index.shape[1] <= 512 and 0 < top_k_index.numel() < 2**24 - 1


def sort_by_expert(rows: torch.Tensor, top_k_index: torch.Tensor) -> tuple[Any, torch.Tensor, list[torch.Tensor]]:
    rows, order = npu.library().npu_moe_token_permute(rows, top_k_index)
    return rows, top_k_index.flatten().float().sort().values.long(), [order]  # Integers would sort on the slow AI CPU.


def combine(results: torch.Tensor, order: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return npu.library().npu_moe_token_unpermute(results, order, probs=weights.to(results.dtype))


def _call(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor, group_type: int) -> torch.Tensor:
    options = {"group_list": ends, "split_item": 3, "group_type": group_type, "group_list_type": 0}
    return npu.library().npu_grouped_matmul([left], [right], **options)[0]


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows, weights, ends)
        return _call(rows, weights, ends, _BY_ROWS)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (rows, weights, ends), grad = ctx.saved_tensors, grad.contiguous()
        weights_grad = _call(rows.T, grad, ends, _BY_INNER) if ctx.needs_input_grad[1] else None
        return _call(grad, weights.mT, ends, _BY_ROWS), weights_grad, None


grouped_matmul = _GroupedMatmul.apply
