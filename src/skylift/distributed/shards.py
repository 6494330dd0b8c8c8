"""The weight shards that one rank stores, and operations across ranks: gradient sums, the norm, and gathers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from skylift.distributed.layout import ShardSpec
from skylift.distributed.mesh import Mesh
from skylift.region import Region, TensorShard


def _local(tensor: Any) -> torch.Tensor:
    with torch.no_grad():
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@dataclass(frozen=True)
class Shard:
    parameter: nn.Parameter
    key: str  # its name, or that of the weight on another stage to which it is tied
    spec: ShardSpec
    region: Region
    primary: bool  # true on exactly one of the ranks that store the same values
    stored_grad: list[torch.Tensor] = field(default_factory=list)  # its gradient, if that is kept in bf16

    @property
    def tensor(self) -> torch.Tensor:
        return _local(self.parameter)

    @property
    def grad(self) -> torch.Tensor | None:
        return self.stored_grad[0] if self.stored_grad else _local(self.parameter.grad)


class Shards:
    def __init__(self, model: nn.Module, mesh: Mesh, specs: dict[str, ShardSpec], ties: dict[str, str]) -> None:
        """`specs` covers every weight of the model. `ties` maps a head that a pipeline untied to its embedding."""
        self.mesh, self.specs, self.ties = mesh, specs, ties
        layout, rank = mesh.layout, mesh.world.rank
        self.local: dict[str, Shard] = {}
        for name, parameter in model.named_parameters():
            if (spec := specs[name]).pp_rank == mesh.pp.index:
                primary = name not in ties and layout.is_distinct(spec, rank) and not layout.index(rank, ("replicas",))
                self.local[name] = Shard(parameter, ties.get(name, name), spec, layout.region(spec, rank), primary)
        self.trainable = {name: shard for name, shard in self.local.items() if shard.parameter.requires_grad}

    @classmethod
    def unsharded(cls, model: nn.Module, mesh: Mesh) -> "Shards":
        return cls(model, mesh, {name: ShardSpec(tuple(x.shape)) for name, x in model.named_parameters()}, {})

    def tensor_shard(self, name: str, tensor: torch.Tensor, pattern: str) -> TensorShard:
        """Describe a scalar, or a tensor sharded like the weight `name`, for a checkpoint. `pattern` makes its key."""
        shard = self.local[name]
        if tensor.ndim or not shard.spec.shape:
            return TensorShard(pattern.format(shard.key), tensor, shard.region, shard.primary)
        first = shard.primary and self.mesh.replica.index == 0
        return TensorShard(pattern.format(shard.key), tensor, Region.whole(()), first)

    @torch.no_grad()
    def sum_gradients(self) -> None:
        """All-reduce what FSDP does not: weights replicated over tp, and a tied embedding and head on two stages."""
        shards = self.trainable.values()
        replicated = [x.grad for x in shards if not (x.spec.parts or x.spec.expert or x.grad is None)]
        if self.mesh.tp.size > 1 and replicated:
            totals = self.mesh.tp.all_reduce(torch.cat([grad.flatten() for grad in replicated]))
            for grad, total in zip(replicated, totals.split([grad.numel() for grad in replicated]), strict=True):
                grad.copy_(total.view_as(grad))
        for key in self.ties.values():
            grads: list[Any] = [shard.grad for shard in shards if shard.key == key]
            if grads:
                total = grads[0] + grads[1] if len(grads) == 2 else self.mesh.embedding.all_reduce(grads[0])
                for grad in grads:
                    grad.copy_(total)

    def gradient_norm(self) -> torch.Tensor:
        """The L2 norm of the whole model's gradient, with each weight counted once."""
        grads = [x.grad for x in self.trainable.values() if x.primary and x.grad is not None and x.region.numel()]
        grads = [x if x.dtype == torch.float32 else torch.linalg.vector_norm(x, dtype=torch.float32) for x in grads]
        norm = torch.nn.utils.get_total_norm(grads).to(self.mesh.device)
        return norm if self.mesh.world.size == 1 else self.mesh.all_ranks.all_reduce(norm.square()).sqrt()

    def gather(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        """Gather a full weight into rank 0's host memory. Every rank must call this; the others get an empty tensor."""
        world, layout = self.mesh.world, self.mesh.layout
        key = self.ties.get(key, key)
        if world.size == 1:
            return self.local[key].tensor.detach().to("cpu", dtype)
        spec = self.specs[key]
        world.barrier()  # rank 0 may still be writing a file, and a send would time out where a barrier does not
        if world.rank:
            if key in self.local and (shard := self.local[key]).primary and shard.region.numel():
                world.send(shard.tensor.detach().to(dtype), 0)
            return torch.empty(0)
        result = torch.empty(spec.shape, dtype=dtype)
        for rank in layout.owners(spec):
            if (region := layout.region(spec, rank)).numel():
                part = world.receive(region.size, dtype, rank) if rank else self.local[key].tensor.detach()
                region.put(result, part)
        return result

    @torch.no_grad()
    def all_gather(self, key: str) -> torch.Tensor:
        """The full weight, on every rank's device."""
        key = self.ties.get(key, key)
        if self.mesh.world.size == 1:
            return self.local[key].tensor
        result = torch.zeros(self.specs[key].shape, device=self.mesh.device)
        if key in self.local and (shard := self.local[key]).primary:
            shard.region.put(result, shard.tensor)
        return self.mesh.all_ranks.all_reduce(result)

    def map_matrices(self, function: Callable[[torch.Tensor], torch.Tensor], tensors: dict[str, torch.Tensor]) -> None:
        """Apply `function` to full matrices, and write each result back into its shard in `tensors`. Muon needs this.

        Each tensor is sharded like the weight of its name. Rank i of the replica assembles the i-th sharded matrix, so
        no work is repeated, and there may be at most as many such matrices as ranks.
        """
        layout, axis, rank = self.mesh.layout, self.mesh.replica, self.mesh.world.rank
        sharded = []
        for name, tensor in tensors.items():
            spec = self.specs[name]
            if axis.size > 1 and (len(spec.shape) == 2 or layout.shard_dim(spec)):
                sharded.append((spec, tensor))
            elif tensor.numel():
                tensor.copy_(function(tensor))
        if not sharded:
            return
        idle = [0] * (axis.size - len(sharded))  # split sizes for the ranks that assemble nothing
        outgoing = [tensor.flatten()[: None if layout.is_distinct(spec, rank) else 0] for spec, tensor in sharded]
        results, ranks = [outgoing[0][:0]], range(rank - axis.index, rank - axis.index + axis.size)
        recv = send_back = [0] * axis.size
        if assigned := sharded[axis.index][0] if axis.index < len(sharded) else None:
            regions = [layout.region(assigned, other) for other in ranks]
            send_back = [region.numel() for region in regions]
            recv = [size * layout.is_distinct(assigned, other) for size, other in zip(send_back, ranks, strict=True)]
        parts = axis.all_to_all(torch.cat(outgoing), [*map(len, outgoing), *idle], recv).split(recv)
        if assigned:
            matrix = parts[0].new_empty(assigned.shape)
            for region, part in zip(regions, parts, strict=True):
                if len(part):
                    region.put(matrix, part.view(region.size))
            matrix = function(matrix)
            results = [region.take(matrix).flatten() for region in regions]
        sizes = [tensor.numel() for _, tensor in sharded] + idle
        returned = axis.all_to_all(torch.cat(results), send_back, sizes).split(sizes)
        for (_, tensor), part in zip(sharded, returned, strict=False):
            tensor.copy_(part.view_as(tensor))
