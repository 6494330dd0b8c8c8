"""Loading the user's FILE.py:NAME, and the worker process in which rewards and tools run. It imports no torch."""

import asyncio
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from skylift.errors import SkyliftError, first_line
from skylift.rl import builtin_rewards, math_answers
from skylift.worker_process import serve


@cache
def load_module(file: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"user_{Path(file).stem}", file)
    sys.path.insert(0, str(Path(file).parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_function(name: str) -> Any:
    file, _, attribute = name.rpartition(":")
    function = getattr(
        load_module(str(Path(file).expanduser().absolute())) if file else builtin_rewards, attribute, None
    )
    if not callable(function):
        raise SkyliftError(f"{file} has no function {attribute}")
    return function


@contextmanager
def naming_the_line(name: str) -> Iterator[None]:
    """Turn what the code of FILE.py:NAME raises into a message with the last line of that file that ran."""
    try:
        yield
    except SkyliftError:
        raise
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        file = Path(name.rpartition(":")[0]).expanduser().absolute()
        lines = [
            line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == str(file)
        ]
        where = f", at {file}, line {lines[-1]}" if lines else ""
        raise SkyliftError(f"{type(error).__name__}: {first_line(error)}{where}") from None


class Handler:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()  # one for all calls, so that a client that the user keeps stays valid

    def _finished(self, result: Any) -> Any:
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def prepare(self, names: list[str]) -> None:
        """Importing may be slow, and must not count against a call's time."""
        for name in names:
            with naming_the_line(name):
                load_function(name)
        if "math" in names:
            math_answers.is_right("1", ["1"])

    def schema(self, name: str) -> dict[str, Any]:
        from transformers.utils import get_json_schema

        return get_json_schema(load_function(name))

    def tool(self, name: str, arguments: dict[str, Any]) -> str:
        return str(self._finished(load_function(name)(**arguments)))

    def reward(self, name: str, given: dict[str, Any]) -> list[float | None]:
        function = load_function(name)
        given["trainer_state"] = SimpleNamespace(**given["trainer_state"])
        taken = inspect.signature(function).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in taken.values()):
            given = {key: value for key, value in given.items() if key in taken}
        with naming_the_line(name):
            scores = self._finished(function(**given))
            if isinstance(scores, str | Mapping) or not isinstance(scores, Iterable):
                raise SkyliftError(f"it gave {scores!r:.60}, and must give a list with a number for each completion")
            return [None if score is None else float(score) for score in scores]


if __name__ == "__main__":
    serve(Handler())
