"""`--nproc`: a process for each device of this machine, with torchrun's variables.

torchrun's own agent is not used. It kills its workers 30 seconds after a SIGTERM, saved or not; they outlive it if it
is killed itself; and it answers a slip in the options with a traceback.
"""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from skylift.config import ParallelConfig
from skylift.console import printable, warn
from skylift.distributed import ray_launch, signals
from skylift.distributed.env import DistEnv
from skylift.errors import KINDS, Interrupted, OutOfMemoryRestart, RankFailure, SkyliftError, first_line

LISTENER = "SKYLIFT_LISTENER"  # the descriptor of a socket that rank 0 is to listen on
_FOLDER, _PARENT = "SKYLIFT_LAUNCH", "SKYLIFT_LAUNCHER"
_PR_SET_PDEATHSIG = 1


def processes(env: DistEnv, nproc: int | None, parallel: ParallelConfig) -> int:
    """How many worker processes to start from here, or 0 if this process is to do the training itself."""
    if _FOLDER in os.environ or ray_launch.IN_ACTOR in os.environ:
        return 0
    if env.whole_machine:
        count = nproc or env.devices
        return count if count > 1 or parallel.restarts or parallel.ray else 0
    if parallel.restarts:
        raise SkyliftError(
            "--parallel.restarts has no effect here: it needs --nproc. With torchrun, use its --max-restarts."
        )
    if parallel.ray:
        raise SkyliftError(
            "--parallel.ray has no effect here: it starts the ranks itself, and these have been started already."
        )
    if nproc not in (None, env.local_size):
        raise SkyliftError(
            f"--nproc is {nproc}, but {env.local_size} processes have already been started on this machine. "
            "Leave --nproc out."
        )
    return 0


def run(
    function: Callable[[], object],
    env: DistEnv,
    count: int,
    parallel: ParallelConfig,
    device: str,
    devices_per_rank: int = 1,
) -> None:
    """Call `function()` in `count` new processes, on this machine or on Ray, and restart them as `parallel` allows."""
    try:
        pickled = cloudpickle.dumps(function)
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise SkyliftError(
            f"the loss, callbacks and data are sent to each process, but cannot be pickled ({first_line(error)}). "
            "Create such an object inside the function that uses it, or start the script with torchrun."
        ) from None
    left = parallel.restarts
    while True:
        try:
            if parallel.ray:
                return ray_launch.attempt(pickled, count, parallel, device, devices_per_rank)
            return _attempt(pickled, env, count)
        except OutOfMemoryRestart as error:  # each halves the budget, so they come to an end
            warn(f"{error} Restarting.")
        except RankFailure as error:
            if not left:
                raise
            left -= 1
            warn(f"{error} Restarting; {left} more restarts are allowed.")


def _attempt(pickled: bytes, place: DistEnv, count: int) -> None:
    with tempfile.TemporaryDirectory(prefix="skylift-") as name, signals.catch_stop_signals(patient=True) as caught:
        folder = Path(name)
        (folder / "function.pickle").write_bytes(pickled)
        with workers([sys.executable, "-m", "skylift.cli.worker"], folder, place, count) as started:
            told = False
            while not any(codes := [worker.poll() for worker in started.values()]) and None in codes:
                if len(caught) > 1:
                    break
                if caught and not told:
                    told = True
                    for worker in started.values():
                        worker.send_signal(caught[0])
                time.sleep(0.05)
            ended = {rank: worker.returncode for rank, worker in started.items() if worker.returncode}
        if ended or None in codes:
            raise _cause(folder, ended, caught)


@contextmanager
def workers(
    command: list[str], folder: Path, place: DistEnv, count: int, output: Any = None
) -> Iterator[dict[int, subprocess.Popen[bytes]]]:
    """By rank. None of them outlives the block."""
    cores = min(psutil.cpu_count(logical=False) or 1, len(getattr(os, "sched_getaffinity", lambda _: range(4096))(0)))
    defaults = {"OMP_NUM_THREADS": max(1, cores // count)}
    shared = {"WORLD_SIZE": place.size * count, "LOCAL_WORLD_SIZE": count, _FOLDER: folder, _PARENT: os.getpid()}
    shared |= {"MASTER_ADDR": place.address, "MASTER_PORT": place.port, "PYTHONPATH": os.pathsep.join(sys.path)}
    started: dict[int, subprocess.Popen[bytes]] = {}
    try:
        with ExitStack() as stack:
            inherited = []
            if place.size == 1:  # take a free port now, so that nothing else can
                listener = stack.enter_context(socket.create_server((DistEnv.address, 0), backlog=count))
                inherited = [listener.fileno()]
                shared |= {"MASTER_ADDR": DistEnv.address, "MASTER_PORT": listener.getsockname()[1]}
                shared[LISTENER] = listener.fileno()
            for local_rank in range(count):
                rank = place.rank * count + local_rank
                variables = {**defaults, **os.environ, **shared, "RANK": rank, "LOCAL_RANK": local_rank}
                started[rank] = subprocess.Popen(
                    command,
                    stdout=output,
                    stderr=output,
                    env={name: str(value) for name, value in variables.items()},
                    stdin=subprocess.DEVNULL,
                    pass_fds=inherited if rank == 0 else [],
                )
        yield started
    finally:
        for worker in started.values():
            worker.kill()
        for worker in started.values():
            worker.wait()


def _cause(folder: Path, ended: dict[int, int], caught: list[int]) -> SkyliftError:
    """A worker that a signal killed comes first: the others can only say that they lost it."""
    reports = [json.loads(file.read_text()) for rank in ended if (file := folder / f"{rank}.json").exists()]
    for report in reports:
        if report["signal"]:
            return Interrupted(report["message"], report["signal"])
    if caught:
        return Interrupted("interrupted.", caught[0])
    for rank, code in ended.items():
        if code < 0:
            hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
            return RankFailure(f"rank {rank} was killed by signal {-code} ({signal.strsignal(-code)}){hint}.")
    for report in reports:
        return KINDS.get(report["kind"], SkyliftError)(report["message"])
    rank, code = next(iter(ended.items()))
    return RankFailure(f"rank {rank} ended with status {code}.")


def adopt() -> Callable[[], object]:
    """In a worker: tie its life to the launcher's, and return what it is to train."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ[_PARENT]):
        sys.exit(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.path[:] = os.environ["PYTHONPATH"].split(os.pathsep)
    return cloudpickle.loads(Path(os.environ[_FOLDER], "function.pickle").read_bytes())


def report(error: SkyliftError) -> None:
    """Give this process's last words to the launcher or, if another program started it, to the terminal."""
    if _FOLDER not in os.environ:
        return print(printable(f"skylift: error: {error}"), file=sys.stderr, flush=True)  # also where muted
    record = {"message": str(error), "kind": type(error).__name__, "signal": getattr(error, "signal_number", 0)}
    Path(os.environ[_FOLDER], f"{os.environ['RANK']}.json").write_text(json.dumps(record))
