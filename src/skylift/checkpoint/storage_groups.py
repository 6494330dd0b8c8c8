"""Which ranks see the same run folder. With shared storage all do; without it, each machine has a folder of its own.

A site is such a folder, and is named by its keeper: the one rank that writes what is not a rank's own file.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from skylift.distributed.world import World
from skylift.files import partial_path

_CHUNK = 1 << 26


@dataclass(frozen=True)
class StorageGroups:
    world: World
    writers: list[int]  # of each rank

    @property
    def writer(self) -> int:
        return self.writers[self.world.rank]

    @property
    def is_writer(self) -> bool:
        return self.writer == self.world.rank

    def share(self, items: list[str]) -> list[str]:
        """This rank's part of work that each site must do once."""
        members = [rank for rank, writer in enumerate(self.writers) if writer == self.writer]
        return items[members.index(self.world.rank) :: len(members)]

    def fetch(self, folder: Path, wanted: set[str], holders: dict[str, list[int]]) -> None:
        """Bring the files that this rank wants to its site, from one of the sites that hold each."""
        world = self.world
        lacking = world.all_gather_object(sorted(name for name in wanted if self.writer not in holders[name]))
        for name, writer in sorted(
            {(name, self.writers[rank]) for rank, names in enumerate(lacking) for name in names}
        ):
            if world.rank == holders[name][0]:
                _send(folder / name, world, writer)
            elif world.rank == writer:
                _receive(folder / name, world, holders[name][0])
            holders[name].append(writer)
        world.all_gather_object()


def _send(path: Path, world: World, rank: int) -> None:
    with path.open("rb") as file:
        while block := bytearray(file.read(_CHUNK)):
            world.send(torch.tensor([len(block)]), rank)
            world.send(torch.frombuffer(block, dtype=torch.uint8), rank)
    world.send(torch.tensor([0]), rank)


def _receive(path: Path, world: World, rank: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with partial_path(path).open("wb") as file:
        while size := int(world.receive((1,), torch.int64, rank)):
            file.write(world.receive((size,), torch.uint8, rank).numpy().data)
    partial_path(path).replace(path)
