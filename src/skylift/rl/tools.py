"""Finding the calls in what a model said, running them, and rendering their results as tokens to go on from."""

import re
from dataclasses import replace
from typing import Any

from skylift.config import RlConfig
from skylift.console import warn
from skylift.data.read_options import ReadOptions
from skylift.data.templates.replies import ReplyParser
from skylift.data.templates.template import MARK, Template
from skylift.errors import RowError, SkyliftError
from skylift.rl.episode import Episode
from skylift.rl.workers import IMPORT_SECONDS, WorkerPool
from skylift.worker_process import WorkerFailed

Call = tuple[str, dict[str, Any]]
_RESULT = "Zq7Result"


def for_rollouts(reading: ReadOptions, options: RlConfig) -> ReadOptions:
    """How to read prompts. They tell the model of each tool, unless an agent or an environment makes them."""
    if reading.view != "prompts":
        return replace(reading, raw_rows=False)
    if options.agent or options.env:
        return replace(reading, raw_rows=True)
    if options.tools:
        ReplyParser(reading.tokenizer).check_tool_calls()
    workers = WorkerPool(list(options.tools), 1)
    try:
        return replace(reading, tools=_schemas(options, workers))
    finally:
        workers.close()


def _schemas(options: RlConfig, workers: WorkerPool) -> list[Any]:
    """Each is made from the function's signature and its docstring."""
    try:
        return [workers.call("schema", name, seconds=IMPORT_SECONDS) for name in options.tools]
    except WorkerFailed as error:
        raise SkyliftError(f"--rl.tools needs type hints and a Google-style docstring: {error}") from None


class ToolTurns:
    """What lies between two turns of the model. A subclass says which tools there are, and runs them."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._template, self.parser = tokenizer, Template(tokenizer), ReplyParser(tokenizer)
        self._has_noted_limit = False

    def schemas(self, episode: Episode) -> list[Any]:
        raise NotImplementedError

    def run(self, turns: list[tuple[Episode, list[Call]]]) -> list[list[str]]:
        """The results of each episode's calls. A failure is the model's to deal with, so it becomes the result."""
        raise NotImplementedError

    def calls(self, episode: Episode, turn: list[int]) -> list[Call]:
        """Those in `turn`, which are the last tokens of `episode`."""
        opened = self.parser.opened_thought((episode.prompt + episode.tokens)[: -len(turn)])
        reply = self.parser.parse(opened + self.parser.decode(turn[:-1]), self.schemas(episode))
        return [(call["function"]["name"], call["function"]["arguments"]) for call in reply.tool_calls]

    def note_turn_limit(self, turns: int) -> None:
        if not self._has_noted_limit:
            self._has_noted_limit = True
            warn(f"an episode was still calling tools after {turns} turns, and ends there. Raise --rl.max-turns.")

    def tokens(self, calls: list[Call], results: list[str], stop: int) -> list[int]:
        """What the template puts between the token `stop`, which ended the calls, and the model's next turn."""
        try:
            rendered = self._template.render(self._probe_chat(calls), generate=True)
        except RowError:  # It takes one call in a turn. The model has made several, and gets their results as one.
            results, rendered = ["\n".join(results)], self._template.render(self._probe_chat(calls[:1]), generate=True)
        rest = rendered.rpartition(MARK)[2]
        _, found, after = rest.partition(self._tokenizer.decode([stop]))
        if not found or f"{_RESULT}0." not in after:  # the model ended its turn with another token than the template's
            after = rest[self._template.end_of_special(rest[: rest.index(_RESULT)]) :]
        # A result is text, even if it spells a control token.
        ids, encode = [], self._tokenizer.encode
        for number, part in enumerate(re.split(rf"{_RESULT}\d+\.", after)):
            ids += encode(part, add_special_tokens=False)
            if number < len(results):
                ids += encode(results[number], add_special_tokens=False, split_special_tokens=True)
        return ids

    def _probe_chat(self, calls: list[Call]) -> list[Any]:
        ids = [self.parser.call_id(name, number, f"{number:04}") for number, (name, _) in enumerate(calls)]
        turn: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": []}
        results = []
        for number, (id, (name, _)) in enumerate(zip(ids, calls, strict=True)):
            function = {"name": name, "arguments": {"key": MARK}}
            turn["tool_calls"].append({"id": id, "type": "function", "function": function})
            results.append({"role": "tool", "name": name, "tool_call_id": id, "content": f"{_RESULT}{number}."})
        return [{"role": "user", "content": "Hello"}, turn, *results]


class Tools(ToolTurns):
    """`--rl.tools`: functions, which any worker may run for any episode."""

    def __init__(self, options: RlConfig, workers: WorkerPool, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.parser.check_tool_calls()
        self._workers, self._seconds, self._schemas = workers, options.timeout, _schemas(options, workers)
        self._functions = {name.rpartition(":")[2]: name for name in options.tools}
        self._stateful: set[str] = set()

    def schemas(self, episode: Episode) -> list[Any]:
        return self._schemas

    def run(self, turns: list[tuple[Episode, list[Call]]]) -> list[list[str]]:
        return self._workers.map(lambda turn: [self._one(*call) for call in turn[1]], turns)

    def _one(self, name: str, arguments: dict[str, Any]) -> str:
        if name not in self._functions:
            return f"Error: there is no tool named {name}."
        try:
            result, changed = self._workers.call("tool", self._functions[name], arguments, seconds=self._seconds)
        except WorkerFailed as error:
            return f"Error: {error}."
        if changed and name not in self._stateful:
            self._stateful.add(name)
            warn(
                f"the tool {name} has changed `{changed}`, which outlives the call. Episodes share that state, and the "
                "calls of one go to any worker. Unless it is only a cache, make the tool a method of an --rl.env class."
            )
        return result
