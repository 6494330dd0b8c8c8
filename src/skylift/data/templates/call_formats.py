"""The ways in which families write tool calls, as the response templates that transformers parses by."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CallFormat:
    openers: tuple[str, ...]  # The calls of a turn begin with one of these.
    response_template: dict[str, Any]
    is_tagged: bool = False  # Every value is written as bare text, so only the tool's schema tells its type.
    is_whole_answer: bool = False  # An opener counts only at the start.


def _template(start: str, end: str, function: Any, **field: Any) -> dict[str, Any]:
    calls = {"open_pattern": start, "close_pattern": end, "repeats": True, "content": "json"}
    calls |= {"transform": {"type": "function", "function": function}} | field
    return {"start_anchor": "\0", "fields": {"tool_calls": calls}}


_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"name": "{name}", "arguments": "{content}"}


def _json(opener: str, start: str, end: str, *others: str) -> CallFormat:
    """The name is in `start`, and the arguments follow as JSON."""
    return CallFormat((opener, *others), _template(start, end, _NAMED))


def _tagged(openers: tuple[str, ...], start: str, end: str, argument: str) -> CallFormat:
    template = _template(start, end, _NAMED, content="xml-inline", content_args={"tag_pattern": argument})
    return CallFormat(openers, template, is_tagged=True)


_DEEPSEEK = "<｜tool▁calls▁begin｜>"
_PREFIX = r"(?:｜DSML｜ ?|\w+:)?"
FORMATS = {
    "Qwen3, Hermes": CallFormat(("<tool_call>",), _template("<tool_call>", "</tool_call>", "{content}")),
    "Qwen3.5, Qwen3-Coder, Seed-OSS": _tagged(
        ("<tool_call>", "<seed:tool_call>"),
        rf"<function={_NAME}>",
        "</function>|</(?:seed:)?tool_call>",
        r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "GLM": _tagged(
        ("<tool_call>",),
        rf"<tool_call>\s*{_NAME}",
        "</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "DeepSeek-V3": _json(
        _DEEPSEEK, rf"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{_NAME}\s*```json", r"```\s*<｜tool▁call▁end｜>"
    ),
    "DeepSeek-V3.1": _json(_DEEPSEEK, rf"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
    "DeepSeek-V3.2 and later, MiniMax": _tagged(
        ("<｜DSML｜", "<minimax:tool_call>"),
        rf'<{_PREFIX}invoke name="{_NAME}">',
        f"</{_PREFIX}invoke>",
        rf'<{_PREFIX}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_PREFIX}parameter>',
    ),
    "Kimi": _json(
        "<|tool_calls_section_begin|>",
        rf"<\|tool_call_begin\|>\s*(?:functions\.)?{_NAME}:\d+\s*<\|tool_call_argument_begin\|>",
        r"<\|tool_call_end\|>",
    ),
    "gpt-oss": _json(
        " to=functions.",
        rf" to=functions\.{_NAME}.*?<\|message\|>",
        r"<\|call\|>|<\|end\|>",
        "<|channel|>commentary to=",
    ),
    "Mistral": _json("[TOOL_CALLS]", rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])|</s>"),
    "Mistral before 3.2": CallFormat(
        ("[TOOL_CALLS]",),
        _template(r"\[TOOL_CALLS\]", "</s>", {"name": "{name}", "arguments": "{arguments}"}, transform_each=True),
    ),
    "Gemma 4": CallFormat(
        ("<|tool_call>",),
        _template(
            rf"<\|tool_call>call:{_NAME}",
            r"<tool_call\|>",
            _NAMED,
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
    ),
    "Llama": CallFormat(
        ("{", "<|python_tag|>"),
        _template(r"(?=\{)", r"<\|eo[mt]_id\|>", "{content}"),
        is_whole_answer=True,
    ),
}
