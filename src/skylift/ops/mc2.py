"""Ascend's MC2 kernels, which fuse a matmul with the all-gather before it or the reduce-scatter after it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from skylift.devices import npu
from skylift.errors import first_line
from skylift.ops.kernels import HALF_DTYPES, warn_of_fault
from skylift.ops.precision import compute_dtype
from skylift.torch_compat import group_backend

DTYPES: tuple[torch.dtype, ...] = HALF_DTYPES
INNER_SIZES = range(256, 65535)  # of a matmul, by the kernels' documents
runs_on = npu.is_npu


def _communicator(group: Any, device: torch.device) -> str:
    return group_backend(group, device).get_hccl_comm_name(dist.get_rank())


class Mc2:
    """The kernels on one process group. Each one's backward pass is the other."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device, self._size = group, device, group.size()

    def gather_linear(self, x: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        """[tokens, in] on each rank to [all tokens, the weights' outputs side by side], and the gathered `x`."""
        return _GatherLinear.apply(self, x.to(compute_dtype(x)), *weights)

    def linear_scatter(self, x: Tensor, weight: Tensor) -> Tensor:
        """[all tokens, in] to this rank's [tokens, out] of the sum over the ranks."""
        return _LinearScatter.apply(self, x.to(compute_dtype(x)), weight)

    def gather_matmul(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        name = _communicator(self._group, self._device)
        return npu.library().npu_all_gather_base_mm(x.contiguous(), y.to(x.dtype), name, self._size, gather_output=True)

    def matmul_scatter(self, x: Tensor, y: Tensor) -> Tensor:
        name = _communicator(self._group, self._device)
        return npu.library().npu_mm_reduce_scatter_base(x.contiguous(), y.to(x.dtype), name, self._size)

    def passes_check(self, dtype: torch.dtype) -> bool:
        """Every rank of the group calls this together, and all get the same answer."""
        try:
            problem = self._find_fault(dtype)
        except Exception as error:  # A vendor's kernel may raise anything.
            problem = f"fails with {type(error).__name__}: {first_line(error)}"
        if problem:
            warn_of_fault("MC2 matmul", self._device, problem)
        faults = torch.tensor([float(bool(problem))], device=self._device)
        dist.all_reduce(faults, group=self._group)
        return not faults.item()

    def _find_fault(self, dtype: torch.dtype) -> str | None:
        """Each rank draws all ranks' inputs, so the reference needs no collective."""
        generator, rank, size = torch.Generator().manual_seed(0), self._group.rank(), self._size
        xs = torch.randn(size, 16 * size, 256, generator=generator).to(self._device, dtype)
        ys = torch.randn(size, 256, 256, generator=generator).to(self._device, dtype)
        got = [*self.gather_matmul(xs[rank], ys[rank].T), self.matmul_scatter(xs[rank], ys[rank])]
        gathered = xs.flatten(0, 1).float()
        want = [gathered @ ys[rank].T.float(), gathered, (xs.float() @ ys.float()).sum(0).chunk(size)[rank]]
        error = torch.stack([(x.float() - y).norm() / y.norm() for x, y in zip(got, want, strict=True)]).max().item()
        return None if error <= 3e-2 else f"is wrong: its output is off by {error:.1%}"


class _GatherLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Mc2, x: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        output, gathered = kernels.gather_matmul(x, torch.cat(weights).T)
        ctx.kernels = kernels
        ctx.save_for_backward(gathered, *weights)  # and not their joined copy, which FSDP could not free
        ctx.mark_non_differentiable(gathered)
        ctx.set_materialize_grads(False)
        return output, gathered

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        gathered, *weights = ctx.saved_tensors
        parts = zip(grad.split([len(x) for x in weights], dim=1), ctx.needs_input_grad[2:], strict=True)
        weight_grads = [part.T @ gathered if is_needed else None for part, is_needed in parts]
        return None, ctx.kernels.matmul_scatter(grad, torch.cat(weights)), *weight_grads


class _LinearScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Mc2, x: Tensor, weight: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(x, weight)
        return kernels.matmul_scatter(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_grad, gathered = ctx.kernels.gather_matmul(grad, weight)
        return None, x_grad, gathered.T @ x if ctx.needs_input_grad[2] else None
