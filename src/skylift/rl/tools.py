"""Finding the calls in what a model said, running them, and rendering their results as tokens to go on from."""

import json
import re
from dataclasses import replace
from typing import Any

from skylift.config import RlConfig
from skylift.data.read_options import ReadOptions
from skylift.data.templates.template import MARK, Template
from skylift.errors import SkyliftError
from skylift.rl.workers import WorkerPool
from skylift.worker_process import WorkerFailed

Call = tuple[str, dict[str, Any]]
_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
# Qwen3.5 and GLM-4.5 write a name and then tagged arguments, in place of JSON.
_NAME = re.compile(r"\s*(?:<function=)?([\w.-]+)")
_ARGUMENT = re.compile(
    r"(?:<parameter=|<arg_key>)([\w.-]+)(?:>|</arg_key>\s*<arg_value>)(.*?)</(?:parameter|arg_value)>", re.DOTALL
)


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        return text


def calls_in(text: str) -> list[Call]:
    """Within <tool_call> tags, or the whole answer as JSON, as Llama has it."""
    text, calls = text.rpartition("</think>")[2], []
    tagged = _TAGGED.findall(text)
    for body in tagged or [text.removeprefix("<|python_tag|>")]:
        if isinstance(call := _value(body), dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments", call.get("parameters"))
            calls += [(call["name"], arguments)] if isinstance(arguments, dict) else []
        elif tagged and (name := _NAME.match(body)):
            calls.append((name[1], {key: _value(value.strip()) for key, value in _ARGUMENT.findall(body)}))
    return calls


def with_tools(reading: ReadOptions, options: RlConfig) -> ReadOptions:
    """Prompts tell the model of each tool, by a schema that is made from its signature and its docstring."""
    if reading.view != "prompts":
        return reading
    workers = WorkerPool(list(options.tools), 1)
    try:
        return replace(reading, tools=[workers.call("schema", name, seconds=600) for name in options.tools])
    except WorkerFailed as error:
        raise SkyliftError(f"--rl.tools needs type hints and a Google-style docstring: {error}") from None
    finally:
        workers.close()


class Tools:
    def __init__(self, options: RlConfig, workers: WorkerPool, tokenizer: Any) -> None:
        self._workers, self._tokenizer, self._seconds = workers, tokenizer, options.timeout
        self._functions = {name.rpartition(":")[2]: name for name in options.tools}
        self._template = Template(tokenizer)
        if self._template.render(_probe_chat(["first", "second"]), generate=True).count(MARK) != 2:
            raise SkyliftError("the chat template drops tool calls. Supply another with --data.chat-template.")

    def run(self, turns: list[list[Call]]) -> list[list[str]]:
        return self._workers.map(lambda calls: [self._one(*call) for call in calls], turns)

    def _one(self, name: str, arguments: dict[str, Any]) -> str:
        """A failure is the model's to deal with, so it becomes the result."""
        if name not in self._functions:
            return f"Error: there is no tool named {name}."
        try:
            return self._workers.call("tool", self._functions[name], arguments, seconds=self._seconds)
        except WorkerFailed as error:
            return f"Error: {error}."

    def tokens(self, results: list[str], stop: int) -> list[int]:
        """What the template puts between the token `stop`, which ended the calls, and the model's next turn."""
        rendered = self._template.render(_probe_chat([f"{_RESULT}{n}." for n in range(len(results))]), generate=True)
        rest = rendered.rpartition(MARK)[2]
        _, found, after = rest.partition(self._tokenizer.decode([stop]))
        if not found or _RESULT not in after:  # the model ended its turn with another token than the template's
            after = rest[self._template.end_of_special(rest[: rest.index(_RESULT)]) :]
        # A result is text, even if it spells a control token.
        ids, encode = [], self._tokenizer.encode
        for number, part in enumerate(re.split(rf"{_RESULT}\d+\.", after)):
            ids += encode(part, add_special_tokens=False)
            if number < len(results):
                ids += encode(results[number], add_special_tokens=False, split_special_tokens=True)
        return ids


_RESULT = "Zq7Result"


def _probe_chat(results: list[str]) -> list[Any]:
    calls = [{"type": "function", "function": {"name": "probe", "arguments": {"key": MARK}}} for _ in results]
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    return [*turns, *({"role": "tool", "name": "probe", "content": result} for result in results)]
