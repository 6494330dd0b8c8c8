"""Processes for users' rewards and tools. One that hangs or dies is replaced, so it never uses up the pool."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

from skylift.errors import SkyliftError
from skylift.worker_process import WorkerFailed, WorkerProcess

T = TypeVar("T")
IMPORT_SECONDS = 600


class PinnedWorker:
    """A process whose state matters from one call to the next. Only `start` replaces one that has ended."""

    def __init__(self, module: str, setup: tuple[Any, ...], resources: ExitStack) -> None:
        """`setup` is the first call: the method, the user's FILE.py:NAME, and any further arguments."""
        self._module, self._setup, self._lock = module, setup, threading.Lock()
        self._process: WorkerProcess | None = None
        resources.callback(self.close)

    def start(self) -> "PinnedWorker":
        if not (self._process and self._process.alive):
            self._process = WorkerProcess(self._module)
            try:
                self._process.call(*self._setup, seconds=IMPORT_SECONDS)
            except WorkerFailed as error:
                self.close()
                raise SkyliftError(f"{self._setup[1]} cannot be loaded: {error}.") from None
        return self

    def call(self, name: str, *arguments: Any, seconds: float) -> Any:
        """Raises WorkerFailed."""
        assert self._process
        with self._lock:
            return self._process.call(name, *arguments, seconds=seconds)

    def close(self) -> None:
        if self._process:
            self._process.close()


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
            worker.call("prepare", self._functions, seconds=IMPORT_SECONDS)
        except WorkerFailed as error:
            worker.close()
            raise SkyliftError(f"{' or '.join(self._functions)} cannot be loaded: {error}.") from None
        return worker

    def call(self, name: str, *arguments: Any, seconds: float) -> Any:
        """Raises WorkerFailed."""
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
