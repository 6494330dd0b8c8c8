"""`--rl.agent`: the user's function plays each episode, by calling the policy through an OpenAI-style server."""

import secrets
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

from skylift.config import RlConfig
from skylift.console import warn
from skylift.data.read_options import ReadOptions
from skylift.models.load import seed_for
from skylift.rl.agent_calls import AgentCalls
from skylift.rl.episode import Episode
from skylift.rl.rewards import record_score
from skylift.rl.workers import PinnedWorker
from skylift.sampling.base import Engine, SamplingParams
from skylift.sampling.server import listener
from skylift.sampling.server.app import Api
from skylift.sampling.server.protocol import ApiError
from skylift.types import Sequence
from skylift.worker_process import WorkerFailed

MODEL_NAME = "policy"
_EPISODES_AT_ONCE = 256  # on one rank
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class _Task:
    episode: Episode
    row: dict[str, object]
    seed: int
    routed: bool
    runs_alone: bool = False  # It was in a process that died, and may be the cause.
    calls: AgentCalls = field(init=False)


class Agents:
    def __init__(
        self, options: RlConfig, reading: ReadOptions, stop_ids: list[int], workers: int, resources: ExitStack
    ) -> None:
        self._name = options.agent or ""
        self._workers = [
            PinnedWorker("skylift.rl.agent_worker", ("prepare", self._name), resources) for _ in range(workers)
        ]
        self._workers[0].start()
        self._by_key: dict[str, AgentCalls] = {}
        self._api = Api(MODEL_NAME, reading, stop_ids, bool(reading.processor), self._identify)
        socket = resources.enter_context(listener.bind("127.0.0.1", 0))
        self._url = resources.enter_context(listener.listening(self._api.app, socket))
        self._ignored_fields: set[str] = set()

    def _identify(self, key: str) -> AgentCalls:
        if not (calls := self._by_key.get(key)):
            raise ApiError(401, "Use the api_key that the agent was given. It works until the episode ends.")
        return calls

    def _ignored(self, name: str) -> None:
        if name not in self._ignored_fields:
            self._ignored_fields.add(name)
            warn(f"the agent sets {name}, which has no effect: in training, the --rl options decide the sampling.")

    def run_episodes(
        self,
        engine: Engine,
        prompts: dict[int, Sequence],
        samples: int,
        sampling: SamplingParams,
        options: RlConfig,
        seed: int,
    ) -> list[list[Episode]]:
        groups, tasks, stop = [], deque[_Task](), threading.Event()
        for position, prompt in prompts.items():
            groups.append([Episode(position, [], has_own_media=True) for _ in range(samples)])
            for number, episode in enumerate(groups[-1]):
                routed = options.replay_routing or not number
                tasks.append(_Task(episode, prompt.metadata["row"], seed_for(seed, f"{position}/{number}"), routed))
        workers = self._workers[: len(tasks)]
        share = -(-min(len(tasks), _EPISODES_AT_ONCE) // max(len(workers), 1))
        with ThreadPoolExecutor(len(self._workers)) as threads:
            drivers = [threads.submit(self._drive, x, tasks, share, sampling, options, stop) for x in workers]
            try:
                self._api.jobs.run(engine, lambda: all(driver.done() for driver in drivers))
            finally:
                stop.set()
                self._api.fail_all(ApiError(400, "The episode has ended."))
            for driver in drivers:
                driver.result()
        return groups

    def _drive(
        self,
        worker: PinnedWorker,
        tasks: deque[_Task],
        most: int,
        sampling: SamplingParams,
        options: RlConfig,
        stop: threading.Event,
    ) -> None:
        """Keep up to `most` episodes running in one process, until none is left."""
        running, suspects, has_stragglers = dict[str, _Task](), list[_Task](), False
        while (running or suspects or tasks) and not stop.is_set():
            worker.start()  # before any episode's clock does
            new = [suspects.pop()] if suspects and not running else []
            while (
                not (suspects or any(x.runs_alone for x in (*new, *running.values())))
                and len(running) + len(new) < most
            ):
                try:
                    new.append(tasks.popleft())
                except IndexError:
                    break
            started = {secrets.token_hex(16): task for task in new}
            for key, task in started.items():
                task.calls = self._by_key[key] = AgentCalls(
                    task.seed, sampling, options.max_new_tokens, options.max_calls, task.routed, self._ignored
                )
            running |= started
            try:
                arguments = [(task.row, self._url, key, MODEL_NAME) for key, task in started.items()]
                results = worker.call("poll", arguments, _POLL_SECONDS, seconds=options.timeout + 5)
            except WorkerFailed as error:
                results = [(key, str(error), None) for key in running]
                if len(running) > 1:
                    for key, task in running.items():
                        del self._by_key[key]
                        task.runs_alone = True
                    suspects, running, results = list(running.values()), {}, []
            for key, task in running.items():
                if task.calls.idle_seconds > options.timeout and all(key != x[0] for x in results):
                    late = f"it neither called the model nor returned within {options.timeout:g} seconds (--rl.timeout)"
                    results.append((key, "it went on past --rl.max-calls" if task.calls.limit_reached else late, None))
                    has_stragglers = True
            for key, fault, reward in results:
                if key in running:
                    del self._by_key[key]
                    self._finish(running.pop(key), fault, reward)
        if has_stragglers:  # A thread cannot be stopped, but its process can.
            worker.close()

    def _finish(self, task: _Task, fault: str | None, reward: float | None) -> None:
        task.episode.fault = fault and f"the agent: {fault}"
        task.calls.fill(task.episode, task.row)
        if not task.episode.fault:
            record_score(task.episode, self._name, reward)
