"""`--parallel.ray`: the ranks as actors on a Ray cluster that is already running. Ray only places them."""

import os
import pickle
import socket
import sys
from typing import Any

from skylift import errors
from skylift.config import ParallelConfig
from skylift.devices.kinds import KINDS, meant
from skylift.errors import RankFailure, SkyliftError, describe_error, first_line, require_extra

IN_ACTOR = "SKYLIFT_OWN_DEVICE"


class _Rank:
    def whereabouts(self) -> tuple[str, int]:
        """The address of its machine, and a free port there."""
        import ray

        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as probe:
            return address, probe.getsockname()[1]

    def run(self, pickled: bytes, path: list[str], variables: dict[str, str]) -> tuple[str, str] | None:
        os.environ.update(variables)
        sys.path += [folder for folder in path if folder not in sys.path]
        try:
            pickle.loads(pickled)()
        except (SkyliftError, OSError) as error:
            return type(error).__name__, describe_error(error)
        return None


def attempt(pickled: bytes, count: int, parallel: ParallelConfig, device: str, each: int) -> None:
    """Each rank takes one device, or two if its generator is a process of its own."""
    require_extra("ray", "--parallel.ray", "ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        if not ray.is_initialized():
            ray.init(address=parallel.ray)
    except (ConnectionError, ValueError) as error:
        raise SkyliftError(f"--parallel.ray: no cluster answers at {parallel.ray}: {first_line(error)}") from None
    have = ray.cluster_resources()
    kinds = [KINDS[name] for name in meant(device)]
    kind = next((kind for kind in kinds if have.get(kind.resource)), kinds[0])
    if (there := have.get(kind.resource, 0)) < count * each:
        raise SkyliftError(f"this job needs {count * each} {kind.resource}s, and the Ray cluster has {there:g}.")
    actors: list[Any] = [ray.remote(**kind.ray_request(each))(_Rank).remote() for _ in range(count)]
    try:
        places = ray.get([actor.whereabouts.remote() for actor in actors], timeout=parallel.timeout)
        order = sorted(range(count), key=lambda index: places[index][0])  # a machine's ranks are neighbours
        machines = [places[index][0] for index in order]
        shared = {
            "WORLD_SIZE": count,
            "MASTER_ADDR": machines[0],
            "MASTER_PORT": places[order[0]][1],
            "SKYLIFT_OWN_DEVICE": 1,
        }
        running = []
        for rank, (index, machine) in enumerate(zip(order, machines, strict=True)):
            own = {
                "RANK": rank,
                "LOCAL_RANK": rank - machines.index(machine),
                "LOCAL_WORLD_SIZE": machines.count(machine),
            }
            running.append(
                actors[index].run.remote(pickled, sys.path, {name: str(x) for name, x in (shared | own).items()})
            )
        waiting = list(running)
        while waiting:
            (done,), waiting = ray.wait(waiting)
            try:
                failure = ray.get(done)
            except ray.exceptions.RayError as error:
                raise RankFailure(f"rank {running.index(done)} was lost: {first_line(error)}") from None
            if failure:
                raise errors.KINDS.get(failure[0], SkyliftError)(failure[1])
    except ray.exceptions.GetTimeoutError:
        raise SkyliftError(
            f"Ray has not found {count * each} free {kind.resource}s within --parallel.timeout."
        ) from None
    finally:
        for actor in actors:
            ray.kill(actor)
