"""Loading the user's FILE.py:NAME, and the worker process in which rewards and tools run. It imports no torch."""

import asyncio
import base64
import importlib.util
import inspect
import io
import itertools
import sys
import traceback
from collections import deque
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


def as_reward(given: Any) -> float | None:
    try:
        return None if given is None else float(None if isinstance(given, str) else given)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise SkyliftError(f"it gave {given!r:.60}, and a reward is a number") from None


def _decoded_media(media: list[list[Any]], count: int) -> dict[str, Any]:
    """`media` has each completion's items as (kind, source). Images are decoded, and the rest are paths or bytes."""
    columns: dict[str, list[Any]] = {}
    for number, items in enumerate(media):
        for kind, source in items:
            item: Any = source if isinstance(source, str) else base64.b64decode(source[0])
            if kind == "image":
                from PIL import Image

                item = Image.open(io.BytesIO(Path(item).read_bytes() if isinstance(item, str) else item))
            columns.setdefault(f"{kind}s", [[] for _ in range(count)])[number].append(item)
    return columns | {name[:-1]: [next(iter(x), None) for x in lists] for name, lists in columns.items()}


def _state(function: Any) -> dict[str, str]:
    """A glimpse of the variables that `function` keeps between calls: its module's, its closure's and its defaults."""
    if not inspect.isfunction(function := inspect.unwrap(function)):  # a bound method
        return {"self": _glimpse(getattr(function, "__self__", function))}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    defaults = {name: x.default for name, x in inspect.signature(function).parameters.items()}
    variables = function.__globals__ | defaults | {name: cell.cell_contents for name, cell in cells}
    return {name: _glimpse(x) for name, x in variables.items() if not name.startswith("__")}


def _glimpse(value: Any, depth: int = 3) -> str:
    """It changes with most changes of `value`, and takes a bounded time."""
    if isinstance(value, str | bytes):
        return repr((len(value), value[-100:]))
    if isinstance(value, int | float | None | itertools.count):
        return repr(value)
    if depth and isinstance(value, dict | list | tuple | set | deque):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, 20)
        return repr((len(value), [_glimpse(x, depth - 1) for x in items]))
    is_own = type(value).__module__.startswith("user_") or isinstance(value, SimpleNamespace)
    return _glimpse(getattr(value, "__dict__", None), depth) if is_own else str(id(value))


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

    def tool(self, name: str, arguments: dict[str, Any]) -> tuple[str, str | None]:
        """The result, and the name of a variable that outlives the call and that the call has changed."""
        before = _state(function := load_function(name))
        result = str(self._finished(function(**arguments)))
        return result, next((key for key, value in _state(function).items() if before.get(key) != value), None)

    def reward(self, name: str, given: dict[str, Any]) -> list[float | None]:
        function = load_function(name)
        given["trainer_state"] = SimpleNamespace(**given["trainer_state"])
        given |= _decoded_media(given.pop("skylift_media", []), len(given["completions"]))
        taken = inspect.signature(function).parameters
        texts = given.pop("skylift_texts", [])
        with naming_the_line(name):
            if taken.keys() & {"solution_str", "solution_strs"}:
                scores = self._verl_scores(function, taken, texts, given)
            else:
                scores = self._called(function, taken, given)
            if isinstance(scores, str | Mapping) or not isinstance(scores, Iterable):
                raise SkyliftError(f"it gave {scores!r:.60}, and must give a list with a number for each completion")
            return [None if score is None else float(score) for score in scores]

    def _called(self, function: Any, taken: Mapping[str, inspect.Parameter], given: dict[str, Any]) -> Any:
        """The function gets only those arguments that it takes."""
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in taken.values()):
            given = {key: value for key, value in given.items() if key in taken}
        return self._finished(function(**given))

    def _verl_scores(
        self, function: Any, taken: Mapping[str, inspect.Parameter], texts: list[str], given: dict[str, Any]
    ) -> list[Any]:
        """veRL's functions take one answer, or lists under plural names. A score may come in a dict."""
        stored, count = given.get("reward_model"), len(texts)
        lists = {
            "data_source": given.get("data_source", [None] * count),
            "solution_str": texts,
            "ground_truth": [x["ground_truth"] for x in stored] if stored else given["ground_truth"],
            "extra_info": [x or {} for x in given.get("extra_info", [None] * count)],
        }
        if "solution_strs" in taken:
            scores = self._called(function, taken, {f"{key}s": values for key, values in lists.items()})
        else:
            scores = [self._called(function, taken, {key: x[at] for key, x in lists.items()}) for at in range(count)]
        return [as_reward(score["score"] if isinstance(score, Mapping) else score) for score in scores]


if __name__ == "__main__":
    serve(Handler())
