"""Attention as a custom op, so that torch.compile makes one graph of a whole block.

The forest differs in every micro-batch. It enters the graph as a table on the host, which only the op looks into, so
no new forest recompiles the block. The op picks its backend when it runs.
"""

from typing import Any

import torch
from torch import Tensor

from skylift.ops import attention, attention_cuda
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.blockwise_attention import BlockKernel, BlockSchedule, block_schedule, sink_gradient
from skylift.ops.forest import Forest
from skylift.ops.precision import compute_dtype, no_autocast


def supports(q: Tensor, params: AttentionParams) -> bool:
    """FlexAttention, which a GPU uses for the rest, is compiled by itself."""
    has_kernel = compute_dtype(q) in attention_cuda.DTYPES and attention_cuda.accepts(q) and not params.softcap
    return not params.dropout and (q.is_cpu or has_kernel)


def attend(q: Tensor, k: Tensor, v: Tensor, forest: Forest, params: AttentionParams) -> Tensor:
    """The same as `attention.attend`."""
    padded = attention.pad_head_dims(*(x.to(compute_dtype(q)).contiguous() for x in (q, k, v)))
    output, _ = _forward(*padded, params.sinks, forest.table, params.scale, params.window, params.softcap)
    return output[..., : v.shape[-1]]


def _plan(q: Tensor, table: Tensor, params: AttentionParams) -> tuple[BlockKernel, BlockSchedule, AttentionParams]:
    forest = Forest.from_table(table)
    params = params.for_length(forest.longest_path)
    return attention.select_block_kernel(q, params, ring=False), block_schedule(forest), params


@torch.library.custom_op("skylift::attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp as [heads, tokens], which is how the GPU's kernels store it."""
    kernel, schedule, params = _plan(q, table, AttentionParams(scale, window, softcap, sinks))
    with no_autocast(q):
        output, lse = kernel.output_and_lse(q, k, v, schedule, params)
    return output.contiguous(), lse.T.contiguous()


@torch.library.custom_op("skylift::attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    lse: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> list[Tensor]:
    kernel, schedule, params = _plan(q, table, AttentionParams(scale, window, softcap, sinks))
    with no_autocast(q):
        return [x.contiguous() for x in kernel.gradients(grad, q, k, v, output, lse.T, schedule, params)]


@_forward.register_fake
def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.options = inputs[5:]


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *_, output, lse, sinks, _ = saved = ctx.saved_tensors
    grads = _backward(grad.contiguous(), *saved, *ctx.options)
    return *grads, sink_gradient(sinks, grad, output, lse.T), None, None, None, None


_forward.register_autograd(_gradients, setup_context=_save)
