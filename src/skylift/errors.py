"""The errors that users are meant to read."""

import importlib.util


class SkyliftError(Exception):
    """A fault that the user can fix. The message says what is wrong, where, and what to do."""


class RowError(SkyliftError):
    """A fault in one row of a data file; whoever knows the file and line adds them."""


class Interrupted(SkyliftError):
    """A signal stopped the run, after it had saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class RankFailure(SkyliftError):
    """A rank died, stalled or failed unexpectedly. Starting again may help."""


class OutOfMemoryRestart(RankFailure):
    """A rank ran out of memory, and has left a smaller token budget for the next start."""


KINDS = {
    kind.__name__: kind for kind in (SkyliftError, RankFailure, OutOfMemoryRestart)
}  # to pass one between processes


def require_extra(module: str, purpose: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        raise SkyliftError(f"{purpose} needs {module}. Install Skylift with its extra: pip install '.[{extra}]'")


def describe_error(error: SkyliftError | OSError) -> str:
    if isinstance(error, OSError):
        return f"{error.filename or 'a file operation failed'}: {error.strerror or error}."
    return str(error)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
