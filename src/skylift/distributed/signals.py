"""Noting Ctrl-C and SIGTERM, so that a run can save before it stops."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from skylift.console import say

STOPS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def catch_stop_signals(patient: bool, message: str = "") -> Iterator[list[int]]:
    """The signals so far. A second one acts at once, unless `patient`.

    A rank is patient, because it may get one signal twice: from the terminal or the scheduler, and from its launcher.
    """
    caught: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        caught.append(number)
        if message and len(caught) == 1:
            say(message)
        if not patient:
            restore()

    if threading.current_thread() is threading.main_thread():
        previous = {number: signal.signal(number, note) for number in STOPS}
    try:
        yield caught
    finally:
        restore()
