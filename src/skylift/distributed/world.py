"""All the ranks of a job, and their communication on the host. One process is a world of size 1."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from skylift.devices.kinds import HOST_BACKEND
from skylift.errors import SkyliftError, describe_error

_BUSY = 1 << 62  # what a keep-alive adds to a barrier, whose result is the maximum over the ranks


def collective_timeout(timeout: float) -> timedelta:
    """Twice `--parallel.timeout`, so that the watchdog, which can name the rank at fault, acts first."""
    return timedelta(seconds=2 * timeout)


@dataclass
class Progress:
    """What the watchdog reads to tell a stuck rank from a slow or a waiting one."""

    heartbeats: int = 0
    long_tasks: list[None] = field(default_factory=list)  # a counter that any thread can change without a lock
    in_p2p: bool = False  # whether this rank is waiting in a point-to-point send or receive
    connecting: bool = False  # whether it has met the others, and has yet to connect to them
    p2p_groups: set[Any] = field(default_factory=set)


class _Barrier:
    """An all-reduce on a group of its own. A rank that is still busy can make the others repeat it, with a keep-alive.

    Each round has the usual timeout, so a rank can wait for hours on a busy peer and still notice a frozen one.
    """

    def __init__(self, group: Any) -> None:
        self._group, self._lock = group, threading.Lock()
        self._keep_alive: Any = None

    def wait(self, value: int = 0) -> int:
        """Wait for every rank, and return the largest `value`."""
        while True:
            with self._lock:
                work: Any = dist.all_reduce(largest := torch.tensor(value), dist.ReduceOp.MAX, self._group, True)
            work.wait()
            if largest != _BUSY:
                return int(largest)

    def keep_alive(self) -> None:
        options = dist.AllreduceOptions()
        # Nothing blocks on this message, and it must stay valid until the others next come to a barrier.
        options.reduceOp, options.timeout = dist.ReduceOp.MAX, timedelta(weeks=52)  # type: ignore[assignment]
        with self._lock:
            if self._keep_alive is None or self._keep_alive.is_completed():
                self._keep_alive = self._group.allreduce([torch.tensor(_BUSY)], options)


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    timeout: float = 600.0  # `--parallel.timeout`, in seconds
    machines: list[str] = field(default_factory=list)  # each rank's host name, if there are several machines
    host: Any = None  # a process group of all ranks, for tensors in host memory
    progress: Progress = field(default_factory=Progress)
    groups: list[Any] = field(default_factory=list)  # the process groups to destroy with this world
    _barrier: Any = None
    _metric_names: list[str] = field(default_factory=list)

    def describe(self, rank: int) -> str:
        """A rank as messages name it: with its machine, if there are several."""
        return f"rank {rank} ({self.machines[rank]})" if self.machines else f"rank {rank}"

    def group(self, rank_lists: list[list[int]], backend: str | None = None) -> Any:
        """Create a process group for each list, and return this rank's or None. Every rank must make the same call."""
        group = dist.new_subgroups_by_enumeration(rank_lists, collective_timeout(self.timeout), backend)[0]
        self.groups += [group] if group else []
        return group

    def create_host_groups(self) -> None:
        if self.size > 1:
            self.host, barrier_group = (self.group([list(range(self.size))], HOST_BACKEND) for _ in range(2))
            self._barrier = _Barrier(barrier_group)

    def forget_groups(self) -> None:
        """A group's threads end with the last reference to it. One that outlives Python can abort the process."""
        self.host = self._barrier = None
        self.groups.clear()

    def with_own_group(self) -> "World":
        """The same ranks with host groups of their own, for use on another thread."""
        (world := replace(self)).create_host_groups()
        return world

    def neighbours(self, size: int) -> "World":
        """This rank's run of `size` consecutive ranks, as a world for the host. Every rank must make the same call."""
        host, barrier = (self.group(self.runs_of(size), HOST_BACKEND) for _ in range(2))
        return replace(self, rank=self.rank % size, size=size, machines=[], host=host, _barrier=_Barrier(barrier))

    def runs_of(self, size: int) -> list[list[int]]:
        return [list(range(first, first + size)) for first in range(0, self.size, size)]

    def heartbeat(self) -> None:
        """Tell the watchdog that this rank has made progress."""
        self.progress.heartbeats += 1

    @contextmanager
    def long_task(self) -> Iterator[None]:
        """Mark rank-local work that may take any time, on some ranks or on all.

        Follow it with `barrier` or `all_gather_object`: ranks that wait there do not time out while it runs.
        """
        done = threading.Event()

        def send_keep_alives() -> None:
            while not done.wait(self.timeout / 4):
                if self.progress.long_tasks:
                    self._barrier.keep_alive()

        if self._barrier:
            threading.Thread(target=send_keep_alives, daemon=True).start()
        self.progress.long_tasks.append(None)
        try:
            yield
        finally:
            done.set()
            self.progress.long_tasks.pop()
            self.heartbeat()

    @contextmanager
    def pause_long_task(self) -> Iterator[None]:
        """Mark a part of a `long_task` that needs other ranks, and so must not hide a stall from the watchdog."""
        paused = self.progress.long_tasks[:1]
        del self.progress.long_tasks[:1]
        try:
            yield
        finally:
            self.progress.long_tasks += paused

    @contextmanager
    def in_p2p(self, group: Any, waiting: bool = True) -> Iterator[None]:
        """Mark point-to-point communication on `group`, or with `waiting=False` computation in the middle of it."""
        self.progress.p2p_groups.add(group)
        before, self.progress.in_p2p = self.progress.in_p2p, waiting
        try:
            yield
        finally:
            self.progress.in_p2p = before

    def barrier(self, value: int = 0) -> int:
        """Wait for every rank, and return the largest `value`."""
        return self._barrier.wait(value) if self.size > 1 else value

    def all_gather_object(self, value: Any = None) -> list[Any]:
        """Every rank's `value`, which travels as JSON and is never unpickled. It is also a barrier."""
        if self.size == 1:
            return [value]
        data = bytearray(json.dumps(value).encode())
        longest = self._barrier.wait(len(data))
        rows = [torch.empty(longest, dtype=torch.uint8) for _ in range(self.size)]
        dist.all_gather(rows, torch.frombuffer(data.ljust(longest), dtype=torch.uint8), self.host)
        self.heartbeat()
        return [json.loads(row.numpy().tobytes()) for row in rows]

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """A `long_task` on every rank. If it fails on one, it fails on all, with that rank's message."""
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
                raise SkyliftError(message if rank == 0 else f"on {self.describe(rank)}: {message}")

    def send(self, tensor: torch.Tensor, rank: int) -> None:
        with self.in_p2p(self.host):
            dist.send(tensor.cpu().contiguous().view(-1).view(torch.uint8), rank, self.host)
        self.heartbeat()

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype, rank: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        with self.in_p2p(self.host):
            dist.recv(tensor.view(-1).view(torch.uint8), rank, self.host)
        return tensor

    def all_reduce_metrics(self, metrics: dict[str, torch.Tensor], device: torch.device) -> dict[str, float]:
        """Sum each scalar over the ranks that have it. This is the one place in a step where the host waits.

        Ranks may have different metrics. They all reduce the names seen so far, plus a flag that asks to extend those.
        """
        if self.size == 1:
            return dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True)) if metrics else {}
        while True:
            names, zero = self._metric_names, torch.zeros((), device=device)
            flags = [*(name in metrics for name in names), not metrics.keys() <= set(names)]
            values = torch.stack([*(metrics.get(name, zero).float() for name in names), zero])
            table = torch.stack([values, torch.tensor(flags, dtype=torch.float32).to(device, non_blocking=True)])
            dist.all_reduce(table)
            sums, counts = table.tolist()
            self.heartbeat()
            if not counts[-1]:
                return {name: value for name, value, count in zip(names, sums, counts, strict=False) if count}
            gathered = [name for theirs in self.all_gather_object(list(metrics)) for name in theirs]
            self._metric_names = list(dict.fromkeys(names + gathered))
