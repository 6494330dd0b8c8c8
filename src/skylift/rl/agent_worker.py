"""The worker process in which agents run. Each episode has its own thread and event loop, so it can block."""

import asyncio
import inspect
import os
import queue
import threading
from contextlib import suppress
from typing import Any

from skylift.errors import SkyliftError
from skylift.rl.user_code import as_reward, load_function, naming_the_line
from skylift.worker_process import serve


class Handler:
    def __init__(self) -> None:
        self._results: queue.SimpleQueue[tuple[str, str | None, float | None]] = queue.SimpleQueue()

    def prepare(self, name: str) -> None:
        others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, ["127.0.0.1", others]))
        with naming_the_line(name):
            self._name, self._agent = name, load_function(name)
        try:
            inspect.signature(self._agent).bind("row", "base_url", "api_key", "model")
        except TypeError:
            raise SkyliftError("an agent takes four arguments: row, base_url, api_key and model") from None

    def poll(self, new: list[list[Any]], seconds: float) -> list[Any]:
        """Start episodes on the arguments `new`. Return the key, the fault and the reward of those that have ended."""
        for arguments in new:
            threading.Thread(target=self._run, args=arguments, daemon=True).start()
        results = []
        with suppress(queue.Empty):
            results.append(self._results.get(timeout=seconds))
            while True:
                results.append(self._results.get_nowait())
        return results

    def _run(self, row: Any, base_url: str, key: str, model: str) -> None:
        async def finished(result: Any) -> Any:
            return await result

        try:
            with naming_the_line(self._name):
                result = self._agent(row, base_url, key, model)
                reward = as_reward(asyncio.run(finished(result)) if inspect.isawaitable(result) else result)
            self._results.put((key, None, reward))
        except BaseException as error:  # It may also have been cancelled.
            self._results.put((key, str(error) or type(error).__name__, None))


if __name__ == "__main__":
    serve(Handler())
