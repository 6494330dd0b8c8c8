"""Starting the ranks of a job, on this machine (`--nproc`) or on Ray, and restarting them after a failure."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cloudpickle
import psutil

from skylift.config import ParallelConfig
from skylift.console import printable, warn
from skylift.distributed import ray_launch, signals
from skylift.distributed.env import IN_RAY_ACTOR, DistEnv
from skylift.errors import KINDS, Interrupted, OutOfMemoryRestart, RankFailure, SkyliftError, first_line

# A worker's variables: the private folder through which it talks to its launcher, and the launcher's process id.
FOLDER, PARENT = "SKYLIFT_LAUNCH", "SKYLIFT_LAUNCHER"
FUNCTION = "function.pickle"
# Workers take the launcher's sys.path, so that they can import the functions that were pickled by reference.
_WORKER = "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from skylift.cli.worker import main; main()"


def processes(env: DistEnv, nproc: int | None, parallel: ParallelConfig) -> int:
    """How many worker processes to start from here, or 0 if this process is to do the training itself."""
    if FOLDER in os.environ or IN_RAY_ACTOR in os.environ:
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
            return _attempt(pickled, env, count, parallel.timeout)
        except OutOfMemoryRestart as error:  # each one halves the token budget, so these need no limit
            warn(f"{error} Restarting.")
        except RankFailure as error:
            if not left:
                raise
            left -= 1
            warn(f"{error} Restarting; {left} more restarts are allowed.")


def _attempt(function: bytes, env: DistEnv, count: int, timeout: float) -> None:
    from skylift.distributed import elastic_agent  # a worker must set up its signals before the slow import of torch

    cores = min(psutil.cpu_count(logical=False) or 1, len(getattr(os, "sched_getaffinity", lambda _: range(4096))(0)))
    threads = os.environ.get("OMP_NUM_THREADS") or max(1, cores // count)
    with tempfile.TemporaryDirectory(prefix="skylift-") as folder, signals.catch_stop_signals(True) as caught:
        Path(folder, FUNCTION).write_bytes(function)
        # The agent takes no variables for its workers, so env(1) sets them.
        command = ["env", f"{FOLDER}={folder}", f"{PARENT}={os.getpid()}", f"OMP_NUM_THREADS={threads}"]
        command += [sys.executable, "-c", _WORKER, *map(str, sys.path)]
        if exit_codes := elastic_agent.run(command, env, count, timeout, folder, caught):
            raise _root_cause(Path(folder), exit_codes, caught)


def _root_cause(folder: Path, exit_codes: dict[int, int], caught: list[int]) -> SkyliftError:
    """A worker that was killed by a signal comes before the others' reports, which can only say that they lost it."""
    reports = [json.loads(file.read_text()) for rank in exit_codes if (file := folder / f"{rank}.json").exists()]
    for report in reports:
        if report["signal"]:
            return Interrupted(report["message"], report["signal"])
    if caught:
        return Interrupted("interrupted.", caught[0])
    for rank, code in exit_codes.items():
        if code < 0:
            hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
            return RankFailure(f"rank {rank} was killed by signal {-code} ({signal.strsignal(-code)}){hint}.")
    if reports:
        return KINDS.get(reports[0]["kind"], SkyliftError)(reports[0]["message"])
    rank, code = next(iter(exit_codes.items()))
    return RankFailure(f"rank {rank} ended with status {code}.")


def report(error: SkyliftError) -> None:
    """Hand the error that ends this rank to its launcher or, if another program started the rank, print it."""
    if FOLDER not in os.environ:
        return print(printable(f"skylift: error: {error}"), file=sys.stderr, flush=True)  # even on a muted rank
    record = {"message": str(error), "kind": type(error).__name__, "signal": getattr(error, "signal_number", 0)}
    Path(os.environ[FOLDER], f"{os.environ['RANK']}.json").write_text(json.dumps(record))
