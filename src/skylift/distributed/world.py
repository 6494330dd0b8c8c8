"""All the ranks of a job, and what they tell each other on the host. One process is a world of size 1."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from skylift.devices.kinds import HOST_BACKEND
from skylift.errors import SkyliftError, describe_error

# The watchdog ends a stalled job, and can say which rank stalled it. A group's own timeout cannot.
NO_TIMEOUT = timedelta(days=7)


@dataclass
class Pulse:
    """What the watchdog reads to tell a slow rank from a stuck one."""

    marks: int = 0
    long_tasks: list[None] = field(default_factory=list)


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: Any = None  # a group of all ranks, for tensors in host memory
    pulse: Pulse = field(default_factory=Pulse)
    groups: list[Any] = field(default_factory=list)  # to be destroyed with this world
    _names: list[str] = field(default_factory=list)

    def group(self, teams: list[list[int]], backend: str | None = None) -> Any:
        """The process group of this rank's team. Every rank must ask for the same teams, in the same order."""
        self.groups.append(dist.new_subgroups_by_enumeration(teams, timeout=NO_TIMEOUT, backend=backend)[0])
        return self.groups[-1]

    def with_own_group(self) -> "World":
        """The same ranks with a host group of their own, for use on another thread."""
        return replace(self, host=self.group([list(range(self.size))], HOST_BACKEND)) if self.size > 1 else self

    def heartbeat(self) -> None:
        """Note that this rank has got further."""
        self.pulse.marks += 1

    @contextmanager
    def long_task(self) -> Iterator[None]:
        """Work that involves no other rank, and may take any time."""
        self.pulse.long_tasks.append(None)
        try:
            yield
        finally:
            self.pulse.long_tasks.pop()
            self.heartbeat()

    @contextmanager
    def pause_long_task(self) -> Iterator[None]:
        """A pause in `busy` work, for which other ranks are needed."""
        paused = self.pulse.long_tasks[:1]
        del self.pulse.long_tasks[:1]
        try:
            yield
        finally:
            self.pulse.long_tasks += paused

    def all_gather_object(self, value: Any = None) -> list[Any]:
        """Every rank's `value`, which JSON must be able to hold. It is also a barrier."""
        if self.size == 1:
            return [value]
        data = bytearray(json.dumps(value).encode())
        longest = torch.tensor(len(data))
        dist.all_reduce(longest, dist.ReduceOp.MAX, self.host)
        rows = [torch.empty(int(longest), dtype=torch.uint8) for _ in range(self.size)]
        dist.all_gather(rows, torch.frombuffer(data.ljust(int(longest)), dtype=torch.uint8), self.host)
        self.heartbeat()
        return [json.loads(row.numpy().tobytes()) for row in rows]

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Work that involves no other rank. If it fails on one, it fails on all, with that one's message."""
        message = None
        try:
            with self.long_task():
                yield
        except (SkyliftError, OSError) as error:
            if self.size == 1:
                raise
            message = describe_error(error)
        messages = self.all_gather_object(message)
        for rank, message in enumerate(messages):
            if message:
                raise SkyliftError(message if rank == 0 else f"on rank {rank}: {message}")

    def send(self, tensor: torch.Tensor, rank: int) -> None:
        dist.send(tensor.cpu().contiguous().view(-1).view(torch.uint8), rank, self.host)
        self.heartbeat()

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype, rank: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        dist.recv(tensor.view(-1).view(torch.uint8), rank, self.host)
        return tensor

    def all_reduce_metrics(self, terms: dict[str, torch.Tensor], device: torch.device) -> dict[str, float]:
        """Each term summed over the ranks that have it. This is where the host waits for the device."""
        if self.size == 1:
            return dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True)) if terms else {}
        while True:
            zero = torch.zeros((), device=device)
            flags = [*(name in terms for name in self._names), not terms.keys() <= set(self._names)]
            values = torch.stack([*(terms.get(name, zero).float() for name in self._names), zero])
            table = torch.stack([values, torch.tensor(flags, dtype=torch.float32).to(device, non_blocking=True)])
            dist.all_reduce(table)
            sums, counts = table.tolist()
            self.heartbeat()
            if not counts[-1]:
                return {name: value for name, value, count in zip(self._names, sums, counts, strict=False) if count}
            news = [name for names in self.all_gather_object(list(terms)) for name in names]
            self._names = list(dict.fromkeys(self._names + news))
