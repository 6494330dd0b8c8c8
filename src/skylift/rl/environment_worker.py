"""The worker process in which environments live. They follow TRL's `environment_factory`.

An instance is built once and reset for each episode. Plain methods run one after another on the main thread, as under
TRL, and the episodes whose calls are `async` run together.
"""

import asyncio
import inspect
import io
import signal
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from skylift.data.media.data_uris import data_uri
from skylift.errors import SkyliftError
from skylift.rl import user_code
from skylift.rl.user_code import as_reward, load_function, load_module, naming_the_line
from skylift.worker_process import serve


class _TimedOut(BaseException):
    """Not an Exception, so that the user's own handlers let it through."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: Any) -> None:
        raise _TimedOut

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _tools(environment: Any) -> dict[str, Any]:
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {x: getattr(environment, x) for x in names if x not in ("reset", "get_reward") and not x.startswith("_")}


def _observation(given: Any) -> Any:
    """Text, nothing, or a list of text and image parts."""
    if given is None or isinstance(given, str):
        return given
    if not isinstance(given, list):
        raise SkyliftError(f"reset gave a {type(given).__name__}, and must give a string, a list of parts or None")
    parts = []
    for part in given:
        if hasattr(part.get("image"), "save"):
            part["image"].save(file := io.BytesIO(), "PNG")
            part = part | {"image": data_uri(file.getvalue())}
        parts.append(part)
    return parts


def _tool_result(given: Any) -> str:
    is_parts = isinstance(given, list) and given and all(isinstance(x, dict) and "type" in x for x in given)
    if is_parts and any(x["type"] == "image" for x in given):
        raise NotImplementedError("a tool returned an image, which --rl.env cannot show the model. Use --rl.agent")
    return "".join(x["text"] for x in given) if is_parts and all("text" in x for x in given) else str(given)


class Handler(user_code.Handler):
    def prepare_environments(self, name: str, tools: list[str], rewards: list[str]) -> None:
        self.prepare([*tools, *rewards])
        self._name, self._shared_tools = name, {x.rpartition(":")[2]: load_function(x) for x in tools}
        file, _, attribute = name.rpartition(":")
        with naming_the_line(name):
            found = getattr(load_module(str(Path(file).expanduser().absolute())), attribute, None)
            self._factories: dict[str, Any] = found if isinstance(found, dict) else {"": found}
            if not (self._factories and all(map(callable, self._factories.values()))):
                raise SkyliftError(f"{file} has no class, function or dict of those named {attribute}")
            self._idle = defaultdict(list, {kind: [build()] for kind, build in self._factories.items()})
        if not all(callable(getattr(x, "reset", None)) for (x,) in self._idle.values()):
            raise SkyliftError("an environment needs a method reset(self, **row)")
        self._live: dict[str, tuple[str, Any]] = {}  # by episode: its kind and its instance
        self._spoilt: set[str] = set()

    def describe(self) -> dict[str, Any]:
        """For each kind of environment: its tools' schemas, and the name of its reward if it has one."""
        from transformers.utils import get_json_schema

        return {
            kind: {
                "tools": [get_json_schema(x) for x in (self._shared_tools | _tools(instance)).values()],
                "reward": type(instance).__name__ if hasattr(instance, "get_reward") else None,
            }
            for kind, (instance, *_) in self._idle.items()
        }

    def _each(self, work: dict[str, list[Any]], seconds: float) -> dict[str, Any]:
        """For each episode, make its calls in order. A call is a function, its arguments, and what converts its result
        to JSON. It gives the pair of an error and that result.
        """

        async def call(key: str, function: Any, arguments: Any, convert: Any) -> tuple[str | None, Any]:
            try:
                with naming_the_line(self._name):
                    with _time_limit(seconds):
                        result = function(**arguments)
                    if inspect.isawaitable(result):
                        done, late = await asyncio.wait([asyncio.ensure_future(result)], timeout=seconds)
                        if late and late.pop().cancel():
                            raise _TimedOut
                        result = done.pop().result()
                return None, convert(result)
            except SkyliftError as error:
                return str(error), None
            except _TimedOut:
                self._spoilt.add(key)
                return f"no answer within {seconds:g} seconds", None

        async def in_order(key: str) -> list[Any]:
            return [await call(key, *each) for each in work[key]]

        async def all_episodes() -> dict[str, Any]:
            together = [key for key, calls in work.items() if any(inspect.iscoroutinefunction(x[0]) for x in calls)]
            results = {key: await in_order(key) for key in work if key not in together}
            return results | dict(zip(together, await asyncio.gather(*map(in_order, together)), strict=True))

        return self._loop.run_until_complete(all_episodes())

    def reset(self, episodes: dict[str, tuple[str, dict[str, Any]]], seconds: float) -> dict[str, Any]:
        """End the last rollout's episodes, and start these, each from its kind of environment and its row."""
        for key, (kind, instance) in self._live.items():
            self._idle[kind] += [instance] * (key not in self._spoilt)
        self._live, self._spoilt = {}, set()
        with naming_the_line(self._name):
            for key, (kind, _) in episodes.items():
                self._live[key] = kind, self._idle[kind].pop() if self._idle[kind] else self._factories[kind]()
        return self._each(
            {key: [(x.reset, episodes[key][1], _observation)] for key, (_, x) in self._live.items()}, seconds
        )

    def call_tools(self, episodes: dict[str, list[tuple[str, dict[str, Any]]]], seconds: float) -> dict[str, Any]:
        def find(key: str, name: str) -> Any:
            def missing(**_: Any) -> None:
                raise SkyliftError(f"there is no tool named {name}")

            return (self._shared_tools | _tools(self._live[key][1])).get(name, missing)

        work = {
            key: [(find(key, name), given, _tool_result) for name, given in calls] for key, calls in episodes.items()
        }
        return self._each(work, seconds)

    def get_rewards(self, keys: list[str], seconds: float) -> dict[str, Any]:
        return self._each({key: [(self._live[key][1].get_reward, {}, as_reward)] for key in keys}, seconds)

    def reward_with_environments(self, keys: list[str], name: str, given: dict[str, Any], seconds: float) -> Any:
        try:
            with _time_limit(seconds):
                return self.reward(name, given | {"environments": [self._live[key][1] for key in keys]})
        except _TimedOut:
            raise SkyliftError(f"no answer within {seconds:g} seconds") from None


if __name__ == "__main__":
    serve(Handler())
