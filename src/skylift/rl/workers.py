"""Processes for users' rewards and tools. One that hangs or dies is replaced, so it never uses up the pool."""

import queue
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from skylift.errors import SkyliftError
from skylift.worker_process import WorkerFailed, WorkerProcess

T = TypeVar("T")
_IMPORT_SECONDS = 600


class WorkerPool:
    def __init__(self, functions: list[str], count: int) -> None:
        """Fails if one of `functions` cannot be loaded."""
        self._functions, self._count = functions, count
        self._all: list[WorkerProcess] = []
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        self._closed = False
        if functions:
            self._idle.put(self._started())

    def _started(self) -> WorkerProcess:
        if self._closed:
            raise SkyliftError("the run has ended.")
        self._all.append(worker := WorkerProcess("skylift.rl.user_code"))
        try:
            worker.call("prepare", self._functions, seconds=_IMPORT_SECONDS)
        except WorkerFailed as error:
            worker.close()
            raise SkyliftError(f"{' or '.join(self._functions)} cannot be loaded: {error}.") from None
        return worker

    def call(self, name: str, *arguments: Any, seconds: float) -> Any:
        """Raises HelperFailed."""
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = self._started()
        try:
            return worker.call(name, *arguments, seconds=seconds)
        finally:
            if worker.alive:
                self._idle.put(worker)

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """`function` may `call`."""
        with ThreadPoolExecutor(self._count) as threads:
            return list(threads.map(function, items))

    def close(self) -> None:
        self._closed = True
        for worker in self._all:
            worker.close()
