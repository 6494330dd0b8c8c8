"""Log messages and warnings. They go to standard error, because standard output is for results."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

MUTED = Event()
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that text from a data file or a model cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


@contextmanager
def muted(quiet: bool) -> Iterator[None]:
    """Silence messages if `quiet`. All ranks but the first are muted, as they would only repeat it."""
    if quiet:
        MUTED.set()
    try:
        yield
    finally:
        MUTED.clear()


def quiet_libraries() -> None:
    """For the processes that Skylift owns. Call it before transformers is imported, which imports torchao too."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for name in ("torchao", "torch.utils._pytree"):  # Importing torchao warns of kernels that we never call.
        logging.getLogger(name).setLevel(logging.ERROR)


def say(message: str) -> None:
    if not MUTED.is_set():
        print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")
