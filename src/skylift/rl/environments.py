"""`--rl.env`: each episode has an object with state, whose public methods are the model's tools."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from skylift.config import RlConfig
from skylift.config.rl_rules import reward_functions
from skylift.data.read_options import ReadOptions
from skylift.data.row_encoder import RowEncoder
from skylift.data.rows import shapes
from skylift.errors import SkyliftError
from skylift.rl.episode import Episode
from skylift.rl.rewards import record_score
from skylift.rl.tools import Call, ToolTurns
from skylift.rl.workers import IMPORT_SECONDS, PinnedWorker
from skylift.types import Sequence
from skylift.worker_process import WorkerFailed

_GRACE_SECONDS = 5  # after the worker's own time limit, which cannot interrupt compiled code


class Environments(ToolTurns):
    """A group's environments live in one process, since a reward function may be given them all."""

    def __init__(self, options: RlConfig, reading: ReadOptions, workers: int, resources: ExitStack) -> None:
        super().__init__(reading.tokenizer)
        self._seconds, self._mapping = options.timeout, reading.options.columns
        setup = "prepare_environments", options.env, options.tools, reward_functions(options)
        self._workers = [PinnedWorker("skylift.rl.environment_worker", setup, resources) for _ in range(workers)]
        try:
            self._kinds = self._workers[0].start().call("describe", seconds=IMPORT_SECONDS)
        except WorkerFailed as error:
            raise SkyliftError(f"the tools of --rl.env need type hints and a Google-style docstring: {error}") from None
        if not (options.reward or all(kind["reward"] for kind in self._kinds.values())):
            raise SkyliftError(f"{options.env} has no method get_reward. Add one, or give --rl.reward.")
        if any(kind["tools"] for kind in self._kinds.values()):
            self.parser.check_tool_calls()
        settings = replace(reading, view="prompts", raw_rows=False)
        self._encoders = {name: RowEncoder(replace(settings, tools=x["tools"])) for name, x in self._kinds.items()}
        self._homes: dict[str, tuple[PinnedWorker, str]] = {}  # by episode: its process and its kind

    def start(self, prompts: dict[int, Sequence], samples: int) -> list[list[Episode]]:
        """Reset an environment for each episode. What that returns is added to the row's last turn."""
        groups, self._homes, rows = [], {}, {}
        for number, (position, prompt) in enumerate(prompts.items()):
            row = dict(prompt.metadata["row"])
            kind = "" if "" in self._kinds else row.pop("environment", None)
            if kind not in list(self._kinds):
                raise SkyliftError(
                    f"{prompt.place or 'a row'} has the environment {kind!r}. Use one of {', '.join(self._kinds)}."
                )
            groups.append([Episode(position, [], has_own_media=True) for _ in range(samples)])
            for episode in groups[-1]:
                self._homes[_key(episode)] = self._workers[number % len(self._workers)].start(), kind
                rows[_key(episode)] = kind, row
        episodes = [episode for group in groups for episode in group]
        for episode, ((error, observation),) in self._call("reset", episodes, lambda x: rows[_key(x)]):
            prompt, (kind, row) = prompts[episode.group], rows[_key(episode)]
            try:
                if error:
                    raise SkyliftError(error)
                (sequence,) = self._encoders[kind].encode(self._observed(row, observation), _folder(prompt.place))
            except SkyliftError as fault:
                episode.fault = f"the environment's reset: {fault}"
                continue
            episode.prompt, episode.media = sequence.tokens.tolist(), sequence.media
            episode.row = sequence.metadata | {"media": sequence.media}
        return groups

    def _observed(self, row: dict[str, Any], observation: Any) -> dict[str, Any]:
        if not observation:
            return row
        names = [self._mapping.get("prompt"), "prompt", self._mapping.get("messages"), "messages", *shapes.QUESTIONS]
        column = next((name for name in names if name in row), "prompt")
        turns = row.get(column) or ""
        if isinstance(turns, str) and isinstance(observation, str):
            return row | {column: turns + observation}
        *earlier, last = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
        both = [last.get("content") or "", observation]
        if not all(isinstance(x, str) for x in both):
            both = [[{"type": "text", "text": x}] * bool(x) if isinstance(x, str) else x for x in both]
        return row | {column: [*earlier, last | {"content": both[0] + both[1]}]}

    def schemas(self, episode: Episode) -> list[Any]:
        return self._kinds[self._homes[_key(episode)][1]]["tools"]

    def run(self, turns: list[tuple[Episode, list[Call]]]) -> list[list[str]]:
        calls = {_key(episode): own for episode, own in turns}
        answers = self._call(
            "call_tools", [x for x, _ in turns], lambda x: calls[_key(x)], sum(map(len, calls.values()))
        )
        results = {
            _key(x): [f"Error: {_unplaced(error)}." if error else text for error, text in own] for x, own in answers
        }
        return [results.get(key, []) for key in calls]

    def finish(self, groups: list[list[Episode]]) -> None:
        names = {key: self._kinds[kind]["reward"] for key, (_, kind) in self._homes.items()}
        episodes = [x for group in groups for x in group if not x.fault and names[_key(x)]]
        for episode, ((error, reward),) in self._call("get_rewards", episodes, lambda _: None):
            episode.fault = error and f"the environment's get_reward: {error}"
            record_score(episode, f"env:{names[_key(episode)]}", reward)

    def reward(self, episodes: list[Episode], name: str, given: dict[str, Any]) -> list[float | None]:
        """A reward function's scores. It runs beside the episodes' environments, which it gets as `environments`."""
        keys, seconds = list(map(_key, episodes)), self._seconds
        return self._homes[keys[0]][0].call(
            "reward_with_environments", keys, name, given, seconds, seconds=seconds + _GRACE_SECONDS
        )

    def _call(
        self, method: str, episodes: list[Episode], argument: Callable[[Episode], Any], calls: int = 0
    ) -> list[tuple[Episode, Any]]:
        """The answers for those whose process has survived. The others get a fault."""

        def ask(worker: PinnedWorker) -> list[tuple[Episode, Any]]:
            own = [x for x in episodes if self._homes[_key(x)][0] is worker]
            given, limit = {_key(x): argument(x) for x in own}, max(calls, len(own)) * self._seconds + _GRACE_SECONDS
            try:
                answers = worker.call(
                    method, given, self._seconds, seconds=limit + IMPORT_SECONDS * (method == "reset")
                )
            except WorkerFailed as error:
                for episode in own:
                    episode.fault = f"the environment: {error}"
                return []
            return [(episode, answers[_key(episode)]) for episode in own]

        workers = dict.fromkeys(self._homes[_key(episode)][0] for episode in episodes)
        with ThreadPoolExecutor(len(self._workers)) as threads:
            return [pair for answers in threads.map(ask, workers) for pair in answers]


def _key(episode: Episode) -> str:
    return str(id(episode))


def _unplaced(error: str) -> str:
    """The model reads a tool's error, and has no use for a path of this machine."""
    return re.sub(r", at .*, line \d+$", "", error)


def _folder(place: str) -> Path:
    """Where a row's relative paths start: beside its file, if it came from one."""
    file = Path(place.rpartition(", ")[0])
    return file.absolute().parent if file.is_file() else Path.cwd()
