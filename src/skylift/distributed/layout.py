"""The arithmetic of a layout: each rank's coordinates in the mesh, and the shard of each weight that it holds."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from skylift.region import Region

# Outermost first, so that the axes that communicate most lie within a machine.
AXES = ("pp", "replicas", "shards", "ring", "ulysses", "tp")
DATA, CONTEXT = ("replicas", "shards"), ("ring", "ulysses")
FSDP = ("shards", *CONTEXT)  # dense weights are sharded over the data- and context-parallel ranks
CP_TP = (*CONTEXT, "tp")  # the ranks that split one micro-batch between them
REPLICA = ("shards", *CP_TP)  # the ranks that together hold one replica of a pipeline stage


@dataclass(frozen=True)
class ShardSpec:
    """How tensor or expert parallelism splits one weight. FSDP then shards each part again."""

    shape: tuple[int, ...]
    dim: int = 0
    parts: tuple[tuple[range, ...], ...] = ()  # each tp or ep rank's spans of `dim`; empty if replicated
    expert: bool = False  # if so, it is split over ep, and sharded over the rest of the replica's ranks
    pp_rank: int = 0  # the pipeline rank that holds it


@dataclass(frozen=True)
class Layout:
    """The size of each mesh axis. `ep` is not one: for the experts alone, it regroups the ranks of a REPLICA."""

    pp: int = 1
    replicas: int = 1
    shards: int = 1
    ring: int = 1
    ulysses: int = 1
    tp: int = 1
    ep: int = 1

    def size(self, axes: tuple[str, ...] = AXES) -> int:
        return prod(getattr(self, axis) for axis in axes)

    @cached_property
    def _strides(self) -> dict[str, int]:
        return {axis: self.size(AXES[number + 1 :]) for number, axis in enumerate(AXES)}

    def index(self, rank: int, axes: tuple[str, ...]) -> int:
        """The index of `rank` in its process group along `axes`."""
        index = 0
        for axis in axes:
            index = index * getattr(self, axis) + rank // self._strides[axis] % getattr(self, axis)
        return index

    def grid(self) -> np.ndarray:
        return np.arange(self.size()).reshape([getattr(self, axis) for axis in AXES])

    def groups(self, axes: tuple[str, ...]) -> np.ndarray:
        """The ranks of every process group along `axes`, as [groups, group size]."""
        moved = np.moveaxis(self.grid(), [AXES.index(axis) for axis in axes], range(-len(axes), 0))
        return moved.reshape(-1, self.size(axes))

    def _position(self, spec: ShardSpec, rank: int) -> tuple[int, int, int]:
        """The rank's index in `spec.parts`, its FSDP shard of that part, and the number of FSDP shards."""
        if spec.expert:
            shard, part = divmod(self.index(rank, REPLICA), self.ep)
            return part, shard, self.size(REPLICA) // self.ep
        return self.index(rank, ("tp",)), self.index(rank, FSDP), self.size(FSDP)

    def part(self, spec: ShardSpec, rank: int) -> Region:
        """The region that the rank computes with, once FSDP has all-gathered it."""
        whole = Region.whole(spec.shape)
        return whole.narrowed(spec.dim, spec.parts[self._position(spec, rank)[0]]) if spec.parts else whole

    def shard_dim(self, spec: ShardSpec) -> int:
        """FSDP pads dim 0 to a multiple of its ranks. That would waste much on a few experts, so those use dim 1."""
        shards = self._position(spec, 0)[2]
        if len(spec.shape) < 3 or spec.shape[1] % shards:
            return 0
        return int(any(sum(map(len, part)) % shards for part in spec.parts or [[range(spec.shape[0])]]))

    def region(self, spec: ShardSpec, rank: int) -> Region:
        """The region that the rank stores."""
        part, (_, shard, shards) = self.part(spec, rank), self._position(spec, rank)
        if shards == 1:
            return part
        dim = self.shard_dim(spec)
        length = -(-part.size[dim] // shards)
        return part.narrowed(dim, [range(shard * length, (shard + 1) * length)])

    def is_distinct(self, spec: ShardSpec, rank: int) -> bool:
        """True for exactly one of the ranks of a REPLICA that store the same values."""
        return bool(spec.parts) or self._position(spec, rank)[0] == 0

    def owners(self, spec: ShardSpec) -> list[int]:
        """Ranks that together store each value of the weight once."""
        first = spec.pp_rank * self._strides["pp"]
        return [rank for rank in range(first, first + self.size(REPLICA)) if self.is_distinct(spec, rank)]

    def describe(self) -> str:
        sizes = {"replicas": self.replicas, "FSDP": self.shards, "tp": self.tp, "pp": self.pp, "ep": self.ep}
        sizes |= {"cp ring": self.ring, "cp Ulysses": self.ulysses}
        return ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
