"""The key-value store through which the processes of a job find each other."""

import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from skylift.distributed.env import DistEnv
from skylift.errors import RankFailure, first_line
from skylift.torch_compat import is_older_than

_stores: dict[DistEnv, Any] = {}


def limit(timeout: float) -> int:
    """Seconds to wait for the others. It has a floor, because importing torch from a cold network disk is slow."""
    return max(int(timeout), 120)


def open_store(env: DistEnv, timeout: float) -> Any:
    """The job's store. It is never closed, or a second run could connect just before rank 0 closes the first one's."""
    if env not in _stores:
        has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        _stores[env] = _tcp_store(env, timeout, serve=env.rank == 0 and not has_agent)
    return _stores[env]


def private_store() -> Any:
    """A new store on a free loopback port, for a job on one machine."""
    return _tcp_store(DistEnv(), 0, serve=True)


def _tcp_store(env: DistEnv, timeout: float, serve: bool) -> Any:
    # With `multi_tenant`, later stores in this process on the same port, such as the elastic agent's, share the server.
    port, options = env.port, dict[str, Any](wait_for_workers=False, multi_tenant=True)
    if serve and env.on_loopback:
        listener = socket.create_server((env.address, port))  # torch's own socket would listen on every interface
        port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        options |= {"use_libuv": False} if is_older_than(2, 9) else {}  # whose libuv server takes no socket
    return dist.TCPStore(env.address, port, None, serve, timedelta(seconds=limit(timeout)), **options)


@contextmanager
def explain_failure(env: DistEnv, member: str) -> Iterator[None]:
    try:
        yield
    except (OSError, dist.DistError) as error:
        raise RankFailure(
            f"{member} {env.rank} cannot meet the others at {env.address}:{env.port} ({first_line(error)}). "
            "Check that every machine was started, and that MASTER_ADDR and MASTER_PORT can be reached."
        ) from None


def fresh_store(env: DistEnv, timeout: float) -> Any:
    """Wait for every rank, and return the job's store under a prefix that no earlier attempt has written to.

    The elastic agent keeps one store across restarts, and each machine counts its restarts differently. So every rank
    posts a new nonce, and rank 0 replies to that nonce with the prefix of this attempt.
    """
    with explain_failure(env, "rank"):
        store = open_store(env, timeout)
        prefix = _announce_prefix(store, env.size, limit(timeout)) if env.rank == 0 else _ask_prefix(store, env.rank)
        store.set(f"{prefix}/prefix", prefix)
    return dist.PrefixStore(prefix, store)


def own_connection(store: Any, name: str, env: DistEnv, timeout: float) -> Any:
    """The keys under `name` in a `fresh_store`, over a new connection. A blocking call holds up a whole connection."""
    with explain_failure(env, "rank"):
        return dist.PrefixStore(f"{store.get('prefix').decode()}/{name}", _tcp_store(env, timeout, serve=False))


def _ask_prefix(store: Any, rank: int) -> str:
    nonce = secrets.token_hex(8)
    store.set(f"skylift/nonce/{rank}", nonce)
    prefix = store.get(f"skylift/reply/{nonce}").decode()
    store.set(f"{prefix}/joined/{rank}", "")
    return prefix


def _announce_prefix(store: Any, size: int, seconds: float) -> str:
    prefix, deadline = secrets.token_hex(8), time.monotonic() + seconds
    absent = list(range(1, size))
    while absent := [rank for rank in absent if not store.check([f"{prefix}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise RankFailure(f"rank {absent[0]} has not joined within {seconds:g} seconds. Check that it was started.")
        for key in (f"skylift/nonce/{rank}" for rank in absent):
            if store.check([key]):
                store.set(f"skylift/reply/{store.get(key).decode()}", prefix)
        time.sleep(0.02)
    return prefix
