"""The weights that one rank stores, and what involves other ranks' too: sums, the norm, and whole matrices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from skylift.distributed.layout import COPY, ShardSpec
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
    primary: bool  # of the ranks that store the same values, exactly one is

    @property
    def tensor(self) -> torch.Tensor:
        return _local(self.parameter)

    @property
    def grad(self) -> torch.Tensor | None:
        return _local(self.parameter.grad)


class Shards:
    def __init__(self, model: nn.Module, mesh: Mesh, specs: dict[str, ShardSpec], ties: dict[str, str]) -> None:
        """`cuts` has every weight of the model. `ties` leads from a head that was untied to its embedding."""
        self.mesh, self.specs, self._ties = mesh, specs, ties
        layout, rank = mesh.layout, mesh.world.rank
        self.local: dict[str, Shard] = {}
        for name, parameter in model.named_parameters():
            if (spec := specs[name]).home == mesh.pp.index:
                primary = name not in ties and layout.is_distinct(spec, rank) and not layout.index(rank, ("replicas",))
                self.local[name] = Shard(parameter, ties.get(name, name), spec, layout.region(spec, rank), primary)
        self.trainable = {name: shard for name, shard in self.local.items() if shard.parameter.requires_grad}

    @classmethod
    def unsharded(cls, model: nn.Module, mesh: Mesh) -> "Shards":
        return cls(model, mesh, {name: ShardSpec(tuple(x.shape)) for name, x in model.named_parameters()}, {})

    def tensor_shard(self, name: str, tensor: torch.Tensor, pattern: str) -> TensorShard:
        """`tensor` is laid out as the weight `name` is, or is one number. `pattern` makes the key from the weight's."""
        shard = self.local[name]
        if tensor.ndim or not shard.spec.shape:
            return TensorShard(pattern.format(shard.key), tensor, shard.region, shard.primary)
        first = shard.primary and self.mesh.copy.index == 0
        return TensorShard(pattern.format(shard.key), tensor, Region.whole(()), first)

    @torch.no_grad()
    def sum_gradients(self) -> None:
        """The sums that FSDP does not make: over tp for what it leaves whole, and between the two ends of a tie."""
        shards = self.trainable.values()
        whole = [x.grad for x in shards if not (x.spec.parts or x.spec.expert or x.grad is None)]
        if self.mesh.tp.size > 1 and whole:
            totals = self.mesh.tp.sum(torch.cat([grad.flatten() for grad in whole]))
            for grad, total in zip(whole, totals.split([grad.numel() for grad in whole]), strict=True):
                grad.copy_(total.view_as(grad))
        for key in self._ties.values():
            grads: list[Any] = [shard.grad for shard in shards if shard.key == key]
            if grads:
                total = grads[0] + grads[1] if len(grads) == 2 else self.mesh.ends.sum(grads[0])
                for grad in grads:
                    grad.copy_(total)

    def gradient_norm(self) -> torch.Tensor:
        """Of the whole model, with each weight counted once."""
        grads = [x.grad for x in self.trainable.values() if x.primary and x.grad is not None and x.region.numel()]
        norm = torch.nn.utils.get_total_norm(grads).to(self.mesh.device)
        return norm if self.mesh.world.size == 1 else self.mesh.all_ranks.sum(norm.square()).sqrt()

    def gather(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        """The weight, on the host of rank 0. Every rank must ask, and the others get nothing."""
        world, layout = self.mesh.world, self.mesh.layout
        key = self._ties.get(key, key)
        if world.size == 1:
            return self.local[key].tensor.detach().to("cpu", dtype)
        spec = self.specs[key]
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
        """The weight, on the device of every rank."""
        if self.mesh.world.size == 1:
            return self.local[key].tensor
        result = torch.zeros(self.specs[key].shape, device=self.mesh.device)
        if key in self.local and (shard := self.local[key]).primary:
            shard.region.put(result, shard.tensor)
        return self.mesh.all_ranks.sum(result)

    def on_matrices(self, function: Callable[[torch.Tensor], torch.Tensor], tensors: dict[str, torch.Tensor]) -> None:
        """Replace each of `tensors`, laid out as the weight of its name, by its part of `function` of whole matrices.

        Each rank takes one divided matrix, so that no work is repeated. There are at most as many as ranks in COPY.
        """
        layout, axis, rank = self.mesh.layout, self.mesh.copy, self.mesh.world.rank
        divided = []
        for name, tensor in tensors.items():
            spec = self.specs[name]
            if axis.size > 1 and (len(spec.shape) == 2 or layout.shard_dim(spec)):
                divided.append((spec, tensor))
            elif tensor.numel():
                tensor.copy_(function(tensor))
        if not divided:
            return
        nobody = [0] * (axis.size - len(divided))
        given = [tensor.flatten()[: None if layout.is_distinct(spec, rank) else 0] for spec, tensor in divided]
        results, ranks = [given[0][:0]], range(rank - axis.index, rank - axis.index + layout.size(COPY))
        got = back = [0] * axis.size
        if mine := divided[axis.index][0] if axis.index < len(divided) else None:
            regions = [layout.region(mine, other) for other in ranks]
            back = [region.numel() for region in regions]
            got = [size * layout.is_distinct(mine, other) for size, other in zip(back, ranks, strict=True)]
        parts = axis.all_to_all(torch.cat(given), [*map(len, given), *nobody], got).split(got)
        if mine:
            whole = parts[0].new_empty(mine.shape)
            for region, part in zip(regions, parts, strict=True):
                if len(part):
                    region.put(whole, part.view(region.size))
            whole = function(whole)
            results = [region.take(whole).flatten() for region in regions]
        sizes = [tensor.numel() for _, tensor in divided] + nobody
        for (_, tensor), part in zip(
            divided, axis.all_to_all(torch.cat(results), back, sizes).split(sizes), strict=False
        ):
            tensor.copy_(part.view_as(tensor))
