"""Storage groups: the ranks that see the same run folder. Without shared storage, each machine is a group of its own.

A group is identified by its writer, which is the one rank that writes the files that are common to the group.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from skylift.distributed.world import World
from skylift.files import partial_path

_CHUNK_BYTES = 1 << 26


@dataclass(frozen=True)
class StorageGroups:
    world: World
    writers: list[int]  # For each rank, the writer of its group.

    @property
    def writer(self) -> int:
        return self.writers[self.world.rank]

    @property
    def is_writer(self) -> bool:
        return self.writer == self.world.rank

    def rank_slice(self, items: list[str]) -> list[str]:
        """Return this rank's part of `items`, which each group must process once."""
        members = [rank for rank, writer in enumerate(self.writers) if writer == self.writer]
        return items[members.index(self.world.rank) :: len(members)]

    def fetch(self, folder: Path, wanted: set[str], holders: dict[str, list[int]]) -> None:
        """Copy the `wanted` files into this rank's group. `holders` has the writers of the groups that hold each."""
        world = self.world
        missing = world.all_gather_object(sorted(name for name in wanted if self.writer not in holders[name]))
        transfers = {(name, self.writers[rank]) for rank, names in enumerate(missing) for name in names}
        for name, writer in sorted(transfers):
            with world.long_task():
                if world.rank == holders[name][0]:
                    _send(folder / name, world, writer)
                elif world.rank == writer:
                    _receive(folder / name, world, holders[name][0])
            world.barrier()  # The other ranks wait here, where a slow copy does not time them out.
            holders[name].append(writer)


def _send(path: Path, world: World, rank: int) -> None:
    with path.open("rb") as file:
        while block := bytearray(file.read(_CHUNK_BYTES)):
            world.send(torch.tensor([len(block)]), rank)
            world.send(torch.frombuffer(block, dtype=torch.uint8), rank)
    world.send(torch.tensor([0]), rank)


def _receive(path: Path, world: World, rank: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with partial_path(path).open("wb") as file:
        while size := int(world.receive((1,), torch.int64, rank)):
            file.write(world.receive((size,), torch.uint8, rank).numpy().data)
    partial_path(path).replace(path)
