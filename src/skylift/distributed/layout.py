"""The arithmetic of a layout: which rank stands where, and which part of each weight it holds."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from skylift.region import Region

# Outermost first, so that the axes that talk most lie within a machine.
AXES = ("pp", "replicas", "shards", "ring", "ulysses", "tp")
DATA, CONTEXT = ("replicas", "shards"), ("ring", "ulysses")
FSDP = ("shards", *CONTEXT)  # ranks with the same dense weights and other tokens
PEERS = (*CONTEXT, "tp")  # ranks that work on the same micro-batch
COPY = ("shards", *PEERS)  # ranks that together hold one copy of a pipeline stage


@dataclass(frozen=True)
class ShardSpec:
    """How one weight is divided, before FSDP divides each part again."""

    shape: tuple[int, ...]
    dim: int = 0
    parts: tuple[tuple[range, ...], ...] = ()  # for each tp rank, or each ep rank; empty if all hold the whole
    expert: bool = False  # whether it is divided over ep and what ep leaves, and not over tp and FSDP
    home: int = 0  # its pp rank


@dataclass(frozen=True)
class Layout:
    """`ep` is no axis of its own: for the experts, it divides the ranks of COPY anew."""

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
        """Where `rank` stands among the ranks that differ from it on `axes` alone."""
        index = 0
        for axis in axes:
            index = index * getattr(self, axis) + rank // self._strides[axis] % getattr(self, axis)
        return index

    def grid(self) -> np.ndarray:
        return np.arange(self.size()).reshape([getattr(self, axis) for axis in AXES])

    def teams(self, axes: tuple[str, ...]) -> np.ndarray:
        """[teams, members] the ranks that differ on `axes` alone."""
        moved = np.moveaxis(self.grid(), [AXES.index(axis) for axis in axes], range(-len(axes), 0))
        return moved.reshape(-1, self.size(axes))

    def _position(self, spec: ShardSpec, rank: int) -> tuple[int, int, int]:
        """Which of `cut.parts` the rank has, and which of how many FSDP shards of that."""
        if spec.expert:
            shard, part = divmod(self.index(rank, COPY), self.ep)
            return part, shard, self.size(COPY) // self.ep
        return self.index(rank, ("tp",)), self.index(rank, FSDP), self.size(FSDP)

    def part(self, spec: ShardSpec, rank: int) -> Region:
        """What the rank computes with."""
        whole = Region.whole(spec.shape)
        return whole.narrowed(spec.dim, spec.parts[self._position(spec, rank)[0]]) if spec.parts else whole

    def shard_dim(self, spec: ShardSpec) -> int:
        """FSDP pads the first dim to a multiple of its ranks, which would be ruinous for a short stack of experts."""
        shards = self._position(spec, 0)[2]
        if len(spec.shape) < 3 or spec.shape[1] % shards:
            return 0
        return int(any(sum(map(len, part)) % shards for part in spec.parts or [[range(spec.shape[0])]]))

    def region(self, spec: ShardSpec, rank: int) -> Region:
        """What the rank stores."""
        part, (_, shard, shards) = self.part(spec, rank), self._position(spec, rank)
        if shards == 1:
            return part
        dim = self.shard_dim(spec)
        length = -(-part.size[dim] // shards)
        return part.narrowed(dim, [range(shard * length, (shard + 1) * length)])

    def is_distinct(self, spec: ShardSpec, rank: int) -> bool:
        """False for all but one of the ranks of a COPY that store the same values."""
        return bool(spec.parts) or self._position(spec, rank)[0] == 0

    def owners(self, spec: ShardSpec) -> list[int]:
        """Ranks that together store each value of the weight once."""
        first = spec.home * self._strides["pp"]
        return [rank for rank in range(first, first + self.size(COPY)) if self.is_distinct(spec, rank)]

    def describe(self) -> str:
        sizes = {"replicas": self.replicas, "FSDP": self.shards, "tp": self.tp, "pp": self.pp, "ep": self.ep}
        sizes |= {"cp ring": self.ring, "cp Ulysses": self.ulysses}
        return ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
