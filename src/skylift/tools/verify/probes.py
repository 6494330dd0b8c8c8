"""The requests that `verify` sends. Each exercises one thing that servers are known to get wrong."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name."}},
            "required": ["city"],
        },
    },
}
_CALL_ID = "a1b2c3d4e"  # Mistral's templates take only nine letters or digits.
_MIXED_TEXT = "It's 2048: caf\u00e9 costs $3.50, x_y=f(12345) and \u4e2d\u6587 \U0001f600 too. Say so."
_BLANK_RUNS = "Steps:\n\n1. Mix  2 eggs.\n    3\tcups \n\nDone?"
_NAMES = ("Ada", "Ben", "Chloe", "Dev", "Elif", "Femi", "Gus")
_THINGS = ("a red kite", "an old map", "two lamps", "a blue boat", "some apples")
_PLACES = ("the hill", "the harbour", "the market")
THINKING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Probe:
    name: str
    messages: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI's API takes them
    text: str = ""  # in place of messages, for a model with no chat template
    tools: list[Any] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    answered: bool = False  # whether its answer is compared too, and not only its prompt
    has_blank_runs: bool = False

    def body(self) -> dict[str, Any]:
        if not self.messages:
            return {"prompt": self.text}
        optional = {"tools": self.tools, "chat_template_kwargs": self.variables}
        return {"messages": self.messages} | {name: value for name, value in optional.items() if value}


def _turns(*texts: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]


def story(sentences: int) -> str:
    """A text whose end refers to its start, so that continuing it needs attention over the whole distance."""
    facts = islice(zip(cycle(_NAMES), cycle(_THINGS), cycle(_PLACES)), sentences)
    told = " ".join(f"{name} took {thing} to {place}." for name, thing, place in facts)
    return f"The password is marmalade. {told} What is the password, and what did each person take?"


def for_text(long_text: str) -> list[Probe]:
    return [
        Probe("a short text", text="Once upon a time, there was", answered=True),
        Probe("digits and other scripts", text=_MIXED_TEXT),
        Probe("runs of blank space", text=_BLANK_RUNS, has_blank_runs=True),
        Probe("a long text", text=long_text, answered=True),
    ]


def for_chat(long_text: str, variables: Collection[str], tool_variables: Collection[str]) -> list[Probe]:
    """`variables` are those that the chat template reads, and `tool_variables` those that it reads given tools."""
    system = {"role": "system", "content": "You answer in one short sentence."}
    probes = [
        Probe("one question", _turns("Why is the sky blue?"), answered=True),
        Probe("a system prompt", [system, *_turns("What is the capital of France?")], answered=True),
        Probe("several turns", _turns("Hello!", "Hello. How can I help?", "Name a colour.")),
        Probe("digits and other scripts", _turns(_MIXED_TEXT)),
        Probe("runs of blank space", _turns(_BLANK_RUNS), has_blank_runs=True),
    ]
    if "tools" in tool_variables:
        question = _turns("What is the weather in Paris?")
        function = {"name": "get_weather", "arguments": json.dumps({"city": "Paris"})}
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": _CALL_ID, "type": "function", "function": function}],
        }
        result = {"role": "tool", "tool_call_id": _CALL_ID, "content": "Sunny"}
        probes.append(Probe("tools", question, tools=[_TOOL]))
        probes.append(Probe("a tool call and its result", [*question, call, result], tools=[_TOOL]))
    for switch in filter(variables.__contains__, THINKING_SWITCHES):
        for value in (True, False):
            probes.append(
                Probe(f"{switch}={json.dumps(value)}", _turns("What is 6 times 7?"), variables={switch: value})
            )
    thoughtful = _turns("What is 6 times 7?", "42.", "And 6 times 8?")
    thoughtful[1]["reasoning_content"] = "Six sevens are forty-two."
    return [
        *probes,
        Probe("an earlier thought", thoughtful),
        Probe("a long question", _turns(long_text), answered=True),
    ]


def of_row(place: str, turns: list[dict[str, Any]], tools: list[Any], variables: dict[str, Any]) -> Probe:
    """A prompt of the user's data, whose turns are as Skylift's readers give them."""
    messages, unanswered = [], list[str]()
    for number, turn in enumerate(turns):
        message: dict[str, Any] = {
            key: turn[key] for key in ("role", "content", "name", "reasoning_content", "tool_call_id") if key in turn
        }
        for index, call in enumerate(turn.get("tool_calls", ())):
            unanswered.append(call.get("id") or f"c{number:04}{index:04}")
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            message.setdefault("tool_calls", []).append(
                {"id": unanswered[-1], "type": "function", "function": function}
            )
        if turn["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        messages.append(message)
    return Probe(place, messages, tools=tools or [], variables=variables, answered=True)
