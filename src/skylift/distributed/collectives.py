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


@dataclass
class _Exchange:
    """An all-to-all that is under way: of a tensor in the forward pass, and of its gradient in the backward pass."""

    group: Any
    send: list[int]
    recv: list[int]
    pending: Any = None

    def start(self, x: torch.Tensor, send: list[int], recv: list[int]) -> torch.Tensor:
        result = x.new_empty(sum(recv), *x.shape[1:])
        self.pending = dist.all_to_all_single(result, x.contiguous(), recv, send, self.group, async_op=True), result
        return result.view_as(result)  # Autograd attaches itself to this, which must not then refer back to itself.

    def wait(self) -> torch.Tensor:
        (work, result), self.pending = self.pending, None
        work.wait()
        return result


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, exchange: _Exchange) -> torch.Tensor:
        ctx.exchange = exchange
        return exchange.start(x, exchange.send, exchange.recv)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.exchange.wait(), None


class _Wait(torch.autograd.Function):
    """Autograd runs nodes in the reverse order, so what ran between `_Start` and this runs between their gradients."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, exchange: _Exchange) -> torch.Tensor:
        ctx.exchange = exchange
        return exchange.wait()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.exchange.start(grad, ctx.exchange.recv, ctx.exchange.send)
        return grad, None


@dataclass(frozen=True)
class Axis:
    """The process group of one mesh axis, and this rank's index in it. With one rank, collectives do nothing."""

    group: Any = None
    size: int = 1
    index: int = 0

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

    def start_all_to_all(self, x: torch.Tensor, send: list[int], recv: list[int]) -> Callable[[], torch.Tensor]:
        """`all_to_all`, beside whatever runs until the returned function is called. That waits for the result."""
        exchange = _Exchange(self.group, send, recv)
        return partial(_Wait.apply, _Start.apply(x, exchange), exchange)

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
        return self._along(dim, x, _all_gather_single, x.shape[dim] * self.size)

    def _reduce_scatter(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        return self._along(dim, x, _reduce_scatter_single, x.shape[dim] // self.size)

    def _along(self, dim: int, x: torch.Tensor, collective: Any, length: int) -> torch.Tensor:
        """For a batch of one there are only views around the collective, so Inductor can fuse it with a matmul."""
        is_single = x.ndim == 3 and dim % 3 == 1 and x.shape[0] == 1
        rows = (x.flatten(0, 1) if is_single else x.movedim(dim, 0)).contiguous()
        result = rows.new_empty(length, *rows.shape[1:])
        collective(result, rows, group=self.group)
        return result.view(1, *result.shape) if is_single else result.movedim(0, dim).contiguous()

    def _all_to_all(self, send: list[int] | None, recv: list[int] | None, x: torch.Tensor) -> torch.Tensor:
        result = x.new_empty(len(x) if recv is None else sum(recv), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), recv, send, group=self.group)
        return result
