"""An engine on top of a sampler that only answers whole calls: another process, or a server."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from skylift.sampling.base import Completion, Job, Request, SamplingParams

Generate = Callable[[list[Request], SamplingParams], list[list[Completion]]]
_POLL_SECONDS = 0.005


class _BatchedCalls:
    def __init__(self, generate: Generate, threads: ThreadPoolExecutor, most: int) -> None:
        self._generate, self._threads, self._most = generate, threads, most
        self._waiting: list[Job] = []
        self._calls: dict[Future[list[list[Completion]]], list[Job]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._calls)

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def may_close(self, is_done: bool) -> bool:
        return is_done

    def step(self) -> None:
        while self._waiting and len(self._calls) < self._most:
            sampling = self._waiting[0].sampling
            jobs = [x for x in self._waiting if x.sampling == sampling][: None if self._most == 1 else 1]
            self._waiting = [x for x in self._waiting if x not in jobs]
            self._calls[self._threads.submit(self._generate, [x.request for x in jobs], sampling)] = jobs
        for call in wait(self._calls, _POLL_SECONDS, FIRST_COMPLETED).done:
            for job, completions in zip(self._calls.pop(call), call.result(), strict=True):
                for own, answer in zip(job.completions, completions, strict=True):
                    vars(own).update(vars(answer))
                job.on_done()


@contextmanager
def engine_of(generate: Generate, calls_at_once: int) -> Iterator[_BatchedCalls]:
    """With one call at a time, each takes all the jobs that are waiting. Otherwise each job is a call."""
    with ThreadPoolExecutor(calls_at_once) as threads:
        yield _BatchedCalls(generate, threads, calls_at_once)
