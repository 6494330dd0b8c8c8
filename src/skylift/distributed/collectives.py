"""Collectives along one axis of the mesh. Each is linear, and its backward is its adjoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

Linear = Callable[[torch.Tensor], torch.Tensor]
# Renamed in torch 2.13.
_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_scatter_from = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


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
    """This rank and those that differ from it on one axis. With one rank, every collective returns its input."""

    group: Any = None
    size: int = 1
    index: int = 0

    @torch.compiler.disable
    def _apply(self, x: torch.Tensor, function: Linear, adjoint: Linear) -> torch.Tensor:
        return x if self.size == 1 else _Linear.apply(x, function, adjoint)

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """All-reduce, forward and backward."""
        return self._apply(x, self._sum, self._sum)

    def gather(self, x: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """All-gather forward, reduce-scatter backward."""
        return self._apply(x, partial(self._gather, dim=dim), partial(self._scatter, dim=dim))

    def scatter(self, x: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """Reduce-scatter forward, all-gather backward."""
        return self._apply(x, partial(self._scatter, dim=dim), partial(self._gather, dim=dim))

    def all_to_all(self, x: torch.Tensor, sent: list[int] | None = None, got: list[int] | None = None) -> torch.Tensor:
        """All-to-all of rows: equally many with each rank, or `sent` to each and `got` from each."""
        return self._apply(x, partial(self._all_to_all, sent, got), partial(self._all_to_all, got, sent))

    def own(self, x: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """This rank's part of what all ranks have."""
        length = x.shape[dim] // self.size
        return x.narrow(dim, self.index * length, length)

    def pass_on(self, x: torch.Tensor, step: int = 1) -> Callable[[], torch.Tensor]:
        """Start sending `x` to the rank `step` ahead. Returns a call that waits for that of the rank `step` behind."""
        x = x.contiguous()
        incoming = torch.empty_like(x)
        ahead, behind = (dist.get_global_rank(self.group, (self.index + way) % self.size) for way in (step, -step))
        operations = [
            dist.P2POp(dist.isend, x, ahead, self.group),
            dist.P2POp(dist.irecv, incoming, behind, self.group),
        ]
        requests = dist.batch_isend_irecv(operations)

        def wait() -> torch.Tensor:
            for request in requests:
                request.wait()
            return operations[1].tensor

        return wait

    def _sum(self, x: torch.Tensor) -> torch.Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=self.group)
        return x

    def _gather(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        x = x.movedim(dim, 0).contiguous()
        result = x.new_empty(self.size * len(x), *x.shape[1:])
        _gather_into(result, x, group=self.group)
        return result.movedim(0, dim).contiguous()

    def _scatter(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        x = x.movedim(dim, 0).contiguous()
        result = x.new_empty(len(x) // self.size, *x.shape[1:])
        _scatter_from(result, x, group=self.group)
        return result.movedim(0, dim).contiguous()

    def _all_to_all(self, sent: list[int] | None, got: list[int] | None, x: torch.Tensor) -> torch.Tensor:
        result = x.new_empty(len(x) if got is None else sum(got), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), got, sent, group=self.group)
        return result
