"""The queue between the server's thread, which takes requests, and the thread that runs the model."""

import queue
from collections.abc import Callable
from contextlib import suppress

from skylift.sampling.base import Engine, Job

_POLL_SECONDS = 0.02


class JobQueue:
    def __init__(self) -> None:
        self._arrivals: queue.SimpleQueue[Job] = queue.SimpleQueue()

    def put(self, job: Job) -> None:
        self._arrivals.put(job)

    def run(self, engine: Engine, is_done: Callable[[], bool]) -> None:
        """Feed the engine and step it on this thread, until `is_done()`."""
        while True:
            with suppress(queue.Empty):
                engine.add(self._arrivals.get(block=not engine.busy, timeout=_POLL_SECONDS))
                while True:
                    engine.add(self._arrivals.get_nowait())
            if engine.may_close(is_done()):
                return
            engine.step()
