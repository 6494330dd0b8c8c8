"""What Skylift says to the person at the terminal. It goes to standard error; results go to standard output."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

MUTED = Event()
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with the characters that could drive a terminal spelled out."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


@contextmanager
def muted(quiet: bool) -> Iterator[None]:
    """For all ranks but one, which would only repeat it."""
    if quiet:
        MUTED.set()
    try:
        yield
    finally:
        MUTED.clear()


def say(message: str) -> None:
    if not MUTED.is_set():
        print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")
