"""Joining the other ranks at the start, and leaving them at the end."""

import atexit
import os
import secrets
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache, lru_cache
from typing import Any

import torch.distributed as dist

from skylift import console
from skylift.devices.kinds import BACKENDS
from skylift.distributed import launch
from skylift.distributed.env import DistEnv
from skylift.distributed.watchdog import Watchdog
from skylift.distributed.world import NO_TIMEOUT, World
from skylift.errors import Interrupted, RankFailure, SkyliftError, describe_error, first_line

_LEAST_WAIT = 120  # seconds for ranks to arrive: importing torch from a cold network disk is slow
_LOST_PEER = (*BACKENDS, "connection")
_open_blocks: list[World] = []  # the worlds of the `process_group` blocks that are running


def current_world(env: DistEnv, backend: str, timeout: float) -> World:
    """The world for code that has no `process_group` block around it, such as a user's own training loop.

    The first call joins the other ranks for the life of the process. No watchdog runs, because the caller may take any
    time between two steps: only the collectives' own timeout ends a stalled job.
    """
    if _open_blocks:
        return _open_blocks[-1]
    if not _initialized():
        if env.size == 1:
            return World()
        _init_process_group(_meet(env, max(timeout, _LEAST_WAIT)), env, backend)
        atexit.register(_leave)
        if env.rank > 0:
            console.MUTED.set()
    return _world_of(dist.group.WORLD, env.local_rank, env.local_size)


@lru_cache(maxsize=1)
def _world_of(default_group: Any, local_rank: int, local_size: int) -> World:
    return World(default_group.rank(), default_group.size(), local_rank, local_size).with_own_group()


def _leave() -> None:
    """Destroy the process groups at exit. NCCL may wait there for a rank that is gone, so an alarm ends the wait."""
    if dist.is_initialized():
        signal.alarm(60)
        dist.destroy_process_group()
        _world_of.cache_clear()
        signal.alarm(0)


def _initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def _init_process_group(store: Any, env: DistEnv, backend: str) -> None:
    if env.on_loopback and sys.platform == "linux":
        for library in BACKENDS:
            os.environ.setdefault(f"{library.upper()}_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=store, rank=env.rank, world_size=env.size, timeout=NO_TIMEOUT)


@contextmanager
def process_group(place: DistEnv, backend: str, timeout: float) -> Iterator[World]:
    """If the caller has set up a process group, that is the world, and its timeout is the caller's business."""
    if _initialized():
        with _world(place) as world:
            yield world
        return
    if place.size == 1:
        yield World()
        return
    store = _meet(place, max(timeout, _LEAST_WAIT))
    early = World(place.rank, place.size)
    watchdog = Watchdog(dist.PrefixStore("watchdog", store), early, timeout)
    stop = None
    try:
        _init_process_group(store, place, backend)
        with _world(place, pulse=early.pulse) as world:
            try:
                yield world
            except Interrupted as error:  # all ranks have agreed on it
                stop = error
            world.all_gather_object()
            watchdog.stop()
            world.all_gather_object()  # rank 0 holds the store
    except Exception as error:
        failure, clean = watchdog.failed(_own_fault(error, place.rank))
        if clean:
            dist.destroy_process_group()
        raise failure from None
    dist.destroy_process_group()
    if stop:
        raise stop


@contextmanager
def _world(place: DistEnv, **fields: Any) -> Iterator[World]:
    world = World(dist.get_rank(), dist.get_world_size(), place.local_rank, place.local_size, **fields)
    world.host = world.with_own_group().host
    _open_blocks.append(world)
    try:
        with nullcontext() if console.MUTED.is_set() else console.muted(world.rank > 0):
            yield world
    finally:
        _open_blocks.pop()
    for group in filter(None, world.groups):
        dist.destroy_process_group(group)


def _own_fault(error: Exception, rank: int) -> SkyliftError | None:
    if isinstance(error, SkyliftError):
        return error
    cause: BaseException | None = error
    while cause:  # a pipeline stage wraps what its module raises
        if isinstance(cause, RuntimeError) and any(word in first_line(cause).lower() for word in _LOST_PEER):
            return None
        cause = cause.__cause__
    if isinstance(error, OSError):
        return SkyliftError(f"on rank {rank}: {describe_error(error)}")
    traceback.print_exception(error)
    return RankFailure(f"rank {rank} failed with {type(error).__name__}: {first_line(error)}")


@cache
def _connect(place: DistEnv) -> Any:
    """The job's store. It stays open, or a second run in this process could reach it just as rank 0 closes it."""
    serves = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    options: dict[str, Any] = {"timeout": timedelta(seconds=600), "wait_for_workers": False}
    if serves and launch.LISTENER in os.environ:
        options["master_listen_fd"] = int(os.environ[launch.LISTENER])
    elif serves and place.on_loopback:  # the store would listen on every interface
        options["master_listen_fd"] = socket.create_server((place.address, place.port)).detach()
    return dist.TCPStore(place.address, place.port, place.size, serves, **options)


def _meet(place: DistEnv, seconds: float) -> Any:
    """A part of the job's store that no earlier attempt has written to."""
    try:
        store = _connect(place)
        store.set_timeout(timedelta(seconds=seconds))
        return dist.PrefixStore(_greet(store, place, seconds) if place.rank == 0 else _arrive(store, place), store)
    except (OSError, dist.DistError) as error:
        raise RankFailure(
            f"rank {place.rank} cannot meet rank 0 at {place.address}:{place.port} ({first_line(error)}). "
            "Check that every machine was started, and that MASTER_ADDR and MASTER_PORT can be reached."
        ) from None


# torchrun keeps one store across restarts, and its machines count those differently. So each rank leaves a new word,
# and rank 0 answers that word with the name of this attempt.
def _arrive(store: Any, place: DistEnv) -> str:
    word = secrets.token_hex(8)
    store.set(f"skylift/word/{place.rank}", word)
    attempt = store.get(f"skylift/reply/{word}").decode()
    store.set(f"{attempt}/here/{place.rank}", "")
    return attempt


def _greet(store: Any, place: DistEnv, seconds: float) -> str:
    attempt, deadline = secrets.token_hex(8), time.monotonic() + seconds
    absent = list(range(1, place.size))
    while absent := [rank for rank in absent if not store.check([f"{attempt}/here/{rank}"])]:
        if time.monotonic() > deadline:
            raise RankFailure(f"rank {absent[0]} has not joined within {seconds:g} seconds. Check that it was started.")
        for key in (f"skylift/word/{rank}" for rank in absent):
            if store.check([key]):
                store.set(f"skylift/reply/{store.get(key).decode()}", attempt)
        time.sleep(0.02)
    return attempt
