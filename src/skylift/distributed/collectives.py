"""Differentiable collectives along one axis of the mesh. Each is a linear map, and its backward is its adjoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

Linear = Callable[[torch.Tensor], torch.Tensor]
# Renamed in torch 2.13.
_all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, function: Linear, adjoint: Linear) -> torch.Tensor:
        ctx.adjoint = adjoint
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.adjoint(grad), None, None


@dataclass(frozen=True)
class Axis:
    """The process group of one mesh axis, and this rank's index in it. With one rank, collectives do nothing."""

    group: Any = None
    size: int = 1
    index: int = 0

    @torch.compiler.disable
    def _apply(self, x: torch.Tensor, function: Linear, adjoint: Linear) -> torch.Tensor:
        return x if self.size == 1 else _Linear.apply(x, function, adjoint)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Sum over the ranks, forward and backward."""
        return self._apply(x, self._all_reduce, self._all_reduce)

    def all_gather(self, x: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """All-gather forward, reduce-scatter backward."""
        return self._apply(x, partial(self._all_gather, dim=dim), partial(self._reduce_scatter, dim=dim))

    def reduce_scatter(self, x: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """Reduce-scatter forward, all-gather backward."""
        return self._apply(x, partial(self._reduce_scatter, dim=dim), partial(self._all_gather, dim=dim))

    def all_to_all(self, x: torch.Tensor, send: list[int] | None = None, recv: list[int] | None = None) -> torch.Tensor:
        """Exchange rows: `send[i]` go to rank i and `recv[i]` come from it. By default the splits are equal."""
        return self._apply(x, partial(self._all_to_all, send, recv), partial(self._all_to_all, recv, send))

    def local_chunk(self, x: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """This rank's slice of a tensor that is replicated on all ranks. Nothing is communicated."""
        length = x.shape[dim] // self.size
        return x.narrow(dim, self.index * length, length)

    def ring_shift(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Start sending `x` to the next rank. Returns a function that waits for the previous rank's tensor."""
        x = x.contiguous()
        after, before = (dist.get_global_rank(self.group, (self.index + step) % self.size) for step in (1, -1))
        send = dist.P2POp(dist.isend, x, after, self.group)
        operations = [send, dist.P2POp(dist.irecv, torch.empty_like(x), before, self.group)]
        requests = dist.batch_isend_irecv(operations)

        def wait() -> torch.Tensor:
            for request in requests:
                request.wait()
            return operations[1].tensor

        return wait

    def _all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=self.group)
        return x

    def _all_gather(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        x = x.movedim(dim, 0).contiguous()
        result = x.new_empty(self.size * len(x), *x.shape[1:])
        _all_gather_single(result, x, group=self.group)
        return result.movedim(0, dim).contiguous()

    def _reduce_scatter(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        x = x.movedim(dim, 0).contiguous()
        result = x.new_empty(len(x) // self.size, *x.shape[1:])
        _reduce_scatter_single(result, x, group=self.group)
        return result.movedim(0, dim).contiguous()

    def _all_to_all(self, send: list[int] | None, recv: list[int] | None, x: torch.Tensor) -> torch.Tensor:
        result = x.new_empty(len(x) if recv is None else sum(recv), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), recv, send, group=self.group)
        return result
