"""From what a model wrote to a chat turn: its reasoning, its text and its tool calls, whole or as it streams.

The format of calls is found by a round trip. The chat template writes a known call, and the format that reads it back
is the model's.
"""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from skylift.data.rows.messages import Message
from skylift.data.templates.call_formats import FORMATS, CallFormat
from skylift.data.templates.template import MARK, Template
from skylift.data.templates.thoughts import KNOWN_FRAMES, Thoughts
from skylift.errors import RowError, SkyliftError
from skylift.models.hf_compat import parse_response

_PROMPT_END = 64  # tokens, which is more than any generation prompt has
_NEXT_MESSAGE = "<|start|>assistant"  # gpt-oss writes a thought, an answer and a call each as a message of its own
_QUESTION: Message = {"role": "user", "content": "Zq7Question"}
_ARGUMENTS = {"text": "3.10", "count": 7}
_PROPERTIES = {"text": {"type": "string", "description": "Any."}, "count": {"type": "integer", "description": "Any."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOLS = [{"type": "function", "function": {"name": MARK, "description": "A probe.", "parameters": _PARAMETERS}}]
_CALL = {"type": "function", "function": {"name": MARK, "arguments": _ARGUMENTS}}


@dataclass(frozen=True)
class Reply:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as templates take them, without ids


def held_back(text: str, marks: Iterable[str]) -> str:
    """`text` without an end that more tokens could make into one of `marks`."""
    lengths = (n for mark in marks for n in range(1, min(len(mark), len(text) + 1)) if text.endswith(mark[:n]))
    return text[: len(text) - max(lengths, default=0)]


class ReplyParser:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._template, self._thoughts = tokenizer, Template(tokenizer), Thoughts.of(tokenizer)
        added = tokenizer.get_added_vocab()
        self._marks = [(opening, closing.partition(_NEXT_MESSAGE)[0]) for opening, closing in self._thoughts.own]
        frames = (*KNOWN_FRAMES, _NEXT_MESSAGE, "<|channel|>commentary<|message|>")
        self._frames = [x for x in frames if x[: x.index(">") + 1] in added]

    @cached_property
    def _written_call(self) -> str:
        """What follows the question in a chat whose answer is one call. It is empty if the template cannot write it."""
        call = _CALL | {"id": f"functions.{MARK}:0"}
        return self._after_question([{"role": "assistant", "content": "", "tool_calls": [call]}])

    def _after_question(self, turns: list[Message], generate: bool = False) -> str:
        try:
            return self._template.render([_QUESTION, *turns], generate, _TOOLS).rpartition(_QUESTION["content"])[2]
        except RowError:
            return ""

    @cached_property
    def _format(self) -> CallFormat | None:
        written, formats = self._written_call, list(FORMATS.values())
        if (own := getattr(self._tokenizer, "response_template", None)) and MARK in written:
            tags = re.findall(r"<[^<>]+>|\[[^\[\]]+\]", written.partition(MARK)[0])
            openers = tuple(tag for tag in tags if re.search("call|tool|function", tag, re.IGNORECASE))
            formats.insert(0, CallFormat(openers[:1], own))
        for each in formats:
            starts = [written.index(opener) for opener in each.openers if opener in written]
            start = min(starts, default=len(written))
            if each.is_whole_answer and written[:start].strip() != self._after_question([], generate=True).strip():
                continue
            # The end of the turn is a stop token, which is not parsed.
            texts = written[start:], *(written[start : written.rfind(end) + 1] for end in "}]")
            if any(_read_calls(x, each, _TOOLS) == [_CALL] for x in texts):
                return each
        return None

    def check_tool_calls(self) -> None:
        """Fail unless the chat template shows the model its tools, and writes calls that can be read back."""
        fix = "Supply another with --data.chat-template."
        if MARK not in self._written_call:
            raise SkyliftError(f"the chat template drops tool calls. {fix}")
        if not self._format:
            shown = self._written_call.replace(MARK, "NAME").strip()[-200:]
            raise SkyliftError(
                f"Skylift cannot read tool calls as this chat template writes them: {shown!r}. It reads those of "
                f"{', '.join(FORMATS)}, and any that a `response_template` in tokenizer_config.json describes. {fix}"
            )

    def call_id(self, name: str, number: int, unique: str) -> str:
        """Kimi's template writes the id in place of the name, so there it has to be the one that the model wrote."""
        return f"functions.{name}:{number}" if self._format is FORMATS["Kimi"] else f"call_{unique}"

    def call_opening(self, prompt_end: str, name: str | None) -> str:
        """The text that makes the model go on with a call, of the tool `name` or of any."""
        assert self._format
        written = self._written_call
        start = min(written.index(opener) for opener in self._format.openers if opener in written)
        opened = self._thoughts.left_open(prompt_end)
        closings = [closing for opening, closing in self._marks if opened.startswith(opening)]
        end = written.index(MARK, start)
        if name:  # With what closes the name, so that the model cannot make it longer.
            end += len(MARK) + (written[end + len(MARK)] in '">:\n')
        return "".join(closings[:1]) + written[start:end].replace(MARK, name or "")

    @cached_property
    def _hidden_ids(self) -> set[int]:
        """The special tokens that mean nothing to this parser, and so are left out of the text."""
        marks = [*self._frames, *(x for pair in self._marks for x in pair), "<|constrain|><|python_tag|>"]
        if self._format:
            openers = [self._written_call.index(x) for x in self._format.openers if x in self._written_call]
            marks.append(self._written_call[min(openers) :])
        added, known = self._tokenizer.added_tokens_decoder, "\n".join(marks)
        return {index for index, token in added.items() if token.special and token.content not in known}

    def decode(self, tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in self._hidden_ids]
        return self._tokenizer.decode(shown, clean_up_tokenization_spaces=False)

    def opened_thought(self, prompt: list[int]) -> str:
        """The start of a thought that the template has written for the model. It belongs before the text to parse."""
        return self._thoughts.left_open(self._tokenizer.decode(prompt[-_PROMPT_END:]))

    def parse(self, text: str, tools: list[Any], is_final: bool = True) -> Reply:
        """Without `is_final`, only what no further token can change. A call that cannot be read stays text."""
        reasoning, text = self._split_thought(text, is_final)
        for frame in self._frames:
            text = text.replace(frame, "")
        if not (tools and self._format):
            return Reply(text if is_final else held_back(text, self._frames), reasoning)
        openers = self._format.openers
        starts = [text.index(opener) for opener in openers if opener in text]
        if self._format.is_whole_answer:
            starts, openers = [0] * text.lstrip().startswith(openers), openers if len(text.split()) < 2 else ()
        if not is_final:
            return Reply(held_back(text[: min(starts, default=None)], [*openers, *self._frames]).rstrip(), reasoning)
        if calls := starts and _read_calls(text[min(starts) :], self._format, tools):
            return Reply(text[: min(starts)].rstrip(), reasoning, calls)
        return Reply(text, reasoning)

    def _split_thought(self, text: str, is_final: bool) -> tuple[str, str]:
        start = text.lstrip()
        for opening, closing in self._marks:
            if start.startswith(opening):
                thought, closed, rest = start.removeprefix(opening).partition(closing)
                return (thought if closed or is_final else held_back(thought, [closing])).strip(), rest.lstrip()
            if opening.startswith(start) and not is_final:
                return "", ""
        return "", text


def _read_calls(text: str, call_format: CallFormat, tools: list[Any]) -> list[dict[str, Any]]:
    """All the calls, or none if one is malformed."""
    try:
        found = parse_response(text, call_format.response_template, prefix="", tools=tools).get("tool_calls", [])
        functions = [call["function"] for each in found for call in (each if isinstance(each, list) else [each])]
        pairs = [(x["name"], x["arguments"] if "arguments" in x else x["parameters"]) for x in functions]
        calls = [{"name": name, "arguments": _typed(name, given, tools, call_format)} for name, given in pairs]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return []
    return [{"type": "function", "function": x} for x in calls] if all(type(x["name"]) is str for x in calls) else []


def _typed(name: str, arguments: Any, tools: list[Any], call_format: CallFormat) -> dict[str, Any]:
    """transformers has cast the text that spells a value of the declared type in JSON. This does the rest."""
    schemas = [x["function"].get("parameters") or {} for x in tools if x["function"]["name"] == name]
    declared, typed = schemas[0].get("properties") or {} if schemas else {}, {}
    for key, value in (json.loads(arguments) if isinstance(arguments, str) else arguments).items():
        schema: Any = declared.get(key) if isinstance(declared.get(key), dict) else {}
        kinds = json.dumps([schema.get(x) for x in ("type", "anyOf", "oneOf", "enum")])
        if schema.get("type") == "string" and isinstance(value, int | float):
            value = json.dumps(value)
        elif isinstance(value, str) and '"string"' not in kinds and "enum" not in schema:
            value = _cast(value, "array" in kinds or "object" in kinds, call_format.is_tagged)
        typed[key] = value
    return typed


def _cast(text: str, is_container: bool, is_tagged: bool) -> Any:
    with suppress(ValueError):
        return json.loads(text) if is_tagged or is_container else text
    with suppress(MemoryError, SyntaxError, TypeError, ValueError):  # Some templates print a list as Python does.
        return json.loads(json.dumps(ast.literal_eval(text))) if is_container else text
    return text
