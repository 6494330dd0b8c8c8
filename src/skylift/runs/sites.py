"""Which ranks see the same run folder. With shared storage all do; without it, each machine has a folder of its own.

A site is such a folder, and is named by its keeper: the one rank that writes what is not a rank's own file.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from skylift.cluster.world import World
from skylift.files import partial_path

_CHUNK = 1 << 26


@dataclass(frozen=True)
class Sites:
    world: World
    keepers: list[int]  # of each rank

    @property
    def keeper(self) -> int:
        return self.keepers[self.world.rank]

    @property
    def keeps(self) -> bool:
        return self.keeper == self.world.rank

    def share(self, items: list[str]) -> list[str]:
        """This rank's part of work that each site must do once."""
        members = [rank for rank, keeper in enumerate(self.keepers) if keeper == self.keeper]
        return items[members.index(self.world.rank) :: len(members)]

    def fetch(self, folder: Path, wanted: set[str], holders: dict[str, list[int]]) -> None:
        """Bring the files that this rank wants to its site, from one of the sites that hold each."""
        world = self.world
        lacking = world.exchange(sorted(name for name in wanted if self.keeper not in holders[name]))
        for name, keeper in sorted(
            {(name, self.keepers[rank]) for rank, names in enumerate(lacking) for name in names}
        ):
            if world.rank == holders[name][0]:
                _send(folder / name, world, keeper)
            elif world.rank == keeper:
                _receive(folder / name, world, holders[name][0])
            holders[name].append(keeper)
        world.exchange()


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
