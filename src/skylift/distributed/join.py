"""Initialising torch.distributed at the start of a job, and shutting it down at the end."""

import atexit
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from skylift import console
from skylift.distributed import network, rendezvous
from skylift.distributed.env import DistEnv
from skylift.distributed.watchdog import Watchdog
from skylift.distributed.world import World, collective_timeout
from skylift.errors import Interrupted, RankFailure, first_line
from skylift.torch_compat import abort_process_groups, destroy_process_group

_open_blocks: list[World] = []  # the worlds of the `process_group` blocks that are running
_shared: dict[Any, World] = {}  # the world outside such blocks, by the default process group that it wraps


def current_world(env: DistEnv, backend: str, timeout: float) -> World:
    """The world for code that has no `process_group` block around it, such as a user's own training loop.

    The first call joins the other ranks for the life of the process. No watchdog runs, because the caller may take any
    time between two steps: only the collectives' own timeout ends a stalled job.
    """
    if _open_blocks:
        return _open_blocks[-1]
    machines = []
    if not _is_initialized():
        if env.size == 1:
            return World()
        store, world = _meet(env, timeout)
        machines = world.machines
        with _connecting(world):
            dist.init_process_group(backend, None, collective_timeout(timeout), env.size, env.rank, store)
        atexit.register(_destroy_at_exit)
        if env.rank > 0:
            console.MUTED.set()
    if dist.group.WORLD not in _shared:
        _shared.clear()
        world = World(dist.get_rank(), dist.get_world_size(), env.local_rank, env.local_size, timeout, machines)
        _shared[dist.group.WORLD] = world.with_own_group()
    return _shared[dist.group.WORLD]


@contextmanager
def process_group(env: DistEnv, backend: str, timeout: float) -> Iterator[World]:
    """Join the other ranks for one block, under a watchdog. A group that is already there is used without one."""
    if _is_initialized():
        with _block(World(dist.get_rank(), dist.get_world_size(), env.local_rank, env.local_size, timeout)) as world:
            yield world
        return
    if env.size == 1:
        yield World()
        return
    store, world = _meet(env, timeout)
    watchdog, interrupted = Watchdog(rendezvous.own_connection(store, "watchdog", env, timeout), world, timeout), None
    try:
        with _connecting(world):
            dist.init_process_group(backend, None, collective_timeout(timeout), env.size, env.rank, store)
        with _block(world):
            try:
                yield world
            except Interrupted as error:  # all ranks have agreed to stop, so they can still shut down together
                interrupted = error
            world.barrier()
            watchdog.stop()
            world.barrier()  # rank 0 may be serving the store, and must outlast every watchdog
    except Exception as error:
        failure, on_every_rank = watchdog.failed(error)
        if on_every_rank and _is_initialized():
            # Ranks that failed at different points have collectives in flight, for which a clean shutdown would wait.
            abort_process_groups()
        raise failure from None
    destroy_process_group()
    if interrupted:
        raise interrupted


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def _meet(env: DistEnv, timeout: float) -> tuple[Any, World]:
    store = rendezvous.fresh_store(env, timeout)
    with rendezvous.explain_failure(env, "rank"):
        machines = network.configure(store, env)
    return store, World(env.rank, env.size, env.local_rank, env.local_size, timeout, machines)


@contextmanager
def _connecting(world: World) -> Iterator[None]:
    """Between machines, a failure or a stall in here is the network's, and a longer timeout would not help."""
    world.progress.connecting = True
    try:
        yield
    except RuntimeError as error:
        if not world.machines:
            raise
        raise RankFailure(
            f"{world.describe(world.rank)} cannot connect to the other ranks ({first_line(error)}). {network.advice()}"
        ) from None
    world.progress.connecting = False


@contextmanager
def _block(world: World) -> Iterator[World]:
    with _connecting(world):  # with accelerators, these are the first groups that connect
        world.create_host_groups()
    _open_blocks.append(world)
    try:
        with nullcontext() if console.MUTED.is_set() else console.muted(world.rank > 0):
            yield world
    finally:
        _open_blocks.pop()
    while world.groups:
        destroy_process_group(world.groups.pop())


def _destroy_at_exit() -> None:
    if hasattr(sys, "last_value"):  # after an uncaught exception, a backend may wait here for ranks that never come
        signal.alarm(30)
    if dist.is_initialized():
        destroy_process_group()
    for world in _shared.values():
        world.forget_groups()
    _shared.clear()
