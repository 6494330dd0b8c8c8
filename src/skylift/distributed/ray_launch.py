"""`--parallel.ray`: the ranks as actors on a Ray cluster that is already running. Ray only places them."""

import os
import pickle
import socket
import sys
from pathlib import Path
from typing import Any

from skylift import errors
from skylift.config import ParallelConfig
from skylift.console import quiet_libraries, warn
from skylift.devices.kinds import KINDS, candidate_kinds
from skylift.distributed.env import IN_RAY_ACTOR
from skylift.errors import RankFailure, SkyliftError, describe_error, first_line, require_extra


class _Rank:
    def endpoint(self) -> tuple[str, int]:
        """The address of this actor's machine, and a free port there."""
        import ray

        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as probe:
            return address, probe.getsockname()[1]

    def run(self, function: bytes, cwd: Path, path: list[str], variables: dict[str, Any]) -> tuple[str, str] | None:
        """Call the pickled function. Returns the class and message of a user's error, to keep Ray's traceback out."""
        os.environ.update({name: str(value) for name, value in variables.items()})
        quiet_libraries()
        sys.path += [folder for folder in path if folder not in sys.path]
        try:  # Ray starts an actor in a folder of its own, and relative paths must mean what they do to the launcher.
            cwd.mkdir(parents=True, exist_ok=True)
            os.chdir(cwd)
        except OSError as error:
            warn(f"on {socket.gethostname()}, relative paths start from {Path.cwd()}: {describe_error(error)}")
        try:
            pickle.loads(function)()
        except (SkyliftError, OSError) as error:
            return type(error).__name__, describe_error(error)
        return None


def attempt(function: bytes, count: int, parallel: ParallelConfig, device: str, devices_per_rank: int) -> None:
    """Call the pickled `function` once on each of `count` new actors."""
    require_extra("ray", "--parallel.ray", "ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        if not ray.is_initialized():
            ray.init(address=parallel.ray)
    except (ConnectionError, ValueError) as error:
        raise SkyliftError(f"--parallel.ray: no cluster answers at {parallel.ray}: {first_line(error)}") from None
    resources, needed = ray.cluster_resources(), count * devices_per_rank
    kinds = [KINDS[name] for name in candidate_kinds(device)]
    kind = next((kind for kind in kinds if resources.get(kind.resource)), kinds[0])
    if (available := resources.get(kind.resource, 0)) < needed:
        raise SkyliftError(f"this job needs {needed} {kind.resource}s, and the Ray cluster has {available:g}.")
    actors: list[Any] = [ray.remote(**kind.ray_request(devices_per_rank))(_Rank).remote() for _ in range(count)]
    try:
        endpoints = ray.get([actor.endpoint.remote() for actor in actors], timeout=parallel.timeout)
        order = sorted(range(count), key=endpoints.__getitem__)  # so that a machine's ranks are consecutive
        hosts, port = [endpoints[index][0] for index in order], endpoints[order[0]][1]
        shared = {"WORLD_SIZE": count, "MASTER_ADDR": hosts[0], "MASTER_PORT": port, IN_RAY_ACTOR: 1}
        calls = []
        for rank, (index, host) in enumerate(zip(order, hosts, strict=True)):
            own = {"RANK": rank, "LOCAL_RANK": rank - hosts.index(host), "LOCAL_WORLD_SIZE": hosts.count(host)}
            calls.append(actors[index].run.remote(function, Path.cwd(), sys.path, shared | own))
        waiting = list(calls)
        while waiting:
            (done,), waiting = ray.wait(waiting)
            try:
                failure = ray.get(done)
            except ray.exceptions.RayError as error:
                rank = calls.index(done)
                raise RankFailure(f"rank {rank} ({hosts[rank]}) was lost: {first_line(error)}") from None
            if failure:
                raise errors.KINDS.get(failure[0], SkyliftError)(failure[1])
    except ray.exceptions.GetTimeoutError:
        raise SkyliftError(f"Ray has not found {needed} free {kind.resource}s within --parallel.timeout.") from None
    finally:
        for actor in actors:
            ray.kill(actor)
