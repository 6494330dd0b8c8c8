"""`--nproc`: one worker process for each device of this machine, started by torchrun's elastic agent."""

import logging
import signal
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from skylift.distributed import rendezvous
from skylift.distributed.env import DistEnv
from skylift.errors import Interrupted
from skylift.torch_compat import ElasticAgentHook

# The agent logs a failed worker as an error of its own, where the launcher gives one message with the cause.
logging.getLogger("torch.distributed.elastic").addHandler(logging.NullHandler())
logging.getLogger("torch.distributed.elastic").propagate = False


class _Agent(ElasticAgentHook, LocalElasticAgent):
    """Changes how workers are stopped. torch's agent always sends a signal, waits 30 seconds and then kills them.

    That is too short for ranks that save a checkpoint after a signal, and too long for ranks that have lost a peer.
    """

    def __init__(self, spec: WorkerSpec, log_folder: str, caught: list[int]) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_folder))
        self._caught, self._forwarded = caught, False
        self.exit_codes: dict[int, int] = {}  # by rank, for the workers that failed before the others were killed

    def poll_workers(self, workers: dict[int, subprocess.Popen], close: Callable[[int], None]) -> RunResult | None:
        if self._caught and not self._forwarded:
            self._forwarded = True
            for worker in workers.values():
                worker.send_signal(self._caught[0])
        codes = {rank: worker.poll() for rank, worker in workers.items()}
        self.exit_codes = {rank: code for rank, code in codes.items() if code}
        if self.exit_codes or len(self._caught) > 1:
            close(signal.SIGKILL)
        elif None in codes.values():
            return RunResult(WorkerState.HEALTHY)
        return None


def run(command: list[str], env: DistEnv, count: int, timeout: float, folder: str, caught: list[int]) -> dict[int, int]:
    """Run `count` copies of `command` once, and return the exit code of each rank that failed.

    `caught` is a live list of stop signals. The first is passed on to the workers, and a second one kills them.
    """
    with rendezvous.explain_failure(env, "machine"):
        store = rendezvous.open_store(env, timeout) if env.size > 1 else rendezvous.private_store()
        handler = StaticTCPRendezvous(store.host, store.port, env.rank, env.size, "skylift", rendezvous.limit(timeout))
        spec = WorkerSpec("skylift", count, handler, entrypoint=command[0], args=tuple(command[1:]), max_restarts=0)
        agent = _Agent(spec, folder, caught)
        done = _run_on_thread(agent)
        try:
            while wait([done], 0.1).not_done:
                if caught and agent.get_worker_group().state == WorkerState.INIT:  # other machines have yet to come
                    raise Interrupted("interrupted.", caught[0])
        except BaseException:
            caught += [signal.SIGKILL] * 2  # makes the agent kill any workers that it has, or goes on to start
            raise
        if done.result().is_failed() and not agent.exit_codes:
            raise Interrupted("interrupted.", caught[0])
    return agent.exit_codes


def _run_on_thread(agent: _Agent) -> "Future[RunResult]":
    """On the main thread, the agent would replace the process's signal handlers and never put them back."""
    done: Future[RunResult] = Future()

    def target() -> None:
        try:
            done.set_result(agent.run())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=target, daemon=True).start()
    return done
