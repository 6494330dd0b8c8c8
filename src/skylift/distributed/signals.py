"""Catching Ctrl-C, SIGTERM and SIGUSR1, which warns of a job's time limit, so that a run can save before it stops."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from skylift.console import say

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def catch_stop_signals(ignore_repeats: bool, message: str = "") -> Iterator[list[int]]:
    """Yield a live list of the signals received. It stays empty off the main thread, where no handler can be set.

    A second signal acts at once unless `ignore_repeats` is set. A rank needs that, because it may get one signal twice:
    from the scheduler, and from its launcher.
    """
    caught: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def handle(number: int, _: object) -> None:
        caught.append(number)
        if message and len(caught) == 1:
            say(message)
        if not ignore_repeats:
            restore()

    if threading.current_thread() is threading.main_thread():
        # SIGUSR1 has no fixed meaning, so a program that has given it one keeps it.
        numbers = [x for x in STOP_SIGNALS if x != signal.SIGUSR1 or signal.getsignal(x) == signal.SIG_DFL]
        previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield caught
    finally:
        restore()
