"""Log messages and warnings. They go to standard error, because standard output is for results."""

import gc
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

MUTED = Event()
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_QUIET = {
    **dict.fromkeys(
        ("TRANSFORMERS_VERBOSITY", "DIFFUSERS_VERBOSITY", "DATASETS_VERBOSITY", "HF_HUB_VERBOSITY"), "error"
    ),
    **dict.fromkeys(("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS", "TQDM_DISABLE"), "1"),
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_LIBRARIES = [r"torch\w*", "transformers", "peft", "diffusers", "datasets", "PIL"]  # patterns of their packages' names
_LIBRARIES += ["huggingface_hub", "accelerate", "compressed_tensors", "lm_eval", "pydantic", "tensorboard", "google"]
_LOGGERS = ("torchao", "torch.utils._pytree", "lm_eval")  # They have no variable. torchao warns when it is imported.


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


def collect_garbage_rarely() -> None:
    """For the processes that Skylift owns. At Python's default, a seventh of importing torch goes to the collector."""
    gc.set_threshold(20_000)


def quiet_libraries() -> None:
    """Turn off the warnings and progress bars of our dependencies. Those of the user's own code stay.

    It is for the processes that Skylift owns, and must run before those libraries are imported. With Python's -W or
    PYTHONWARNINGS, warnings are left alone, and any of `_QUIET` that the user has set is kept.
    """
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        # A library may attribute its warning to its caller, which is then Skylift.
        warnings.filterwarnings("ignore", module=rf"({'|'.join((*_LIBRARIES, 'skylift'))})(\.|$)")
        for name in _LOGGERS:
            logging.getLogger(name).setLevel(logging.ERROR)


def say(message: str) -> None:
    if not MUTED.is_set():
        print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")
