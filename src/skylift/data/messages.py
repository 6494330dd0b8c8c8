"""Normalising a row's values to text, and its chat turns in any common format to the messages that templates take."""

import json
import math
from typing import Any

from skylift.data.media.markers import MediaRef, typed_part
from skylift.data.readers.row import TOO_DEEP, too_deep
from skylift.data.readers.text import UNDECODABLE
from skylift.errors import RowError

# role, content, and where they apply: tool_calls, reasoning_content, name, tool_call_id, media, weight (0: untrained)
Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **{role: role for role in ("system", "developer", "function_call")},
}
_BINARY_LABELS = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "+"), 1.0),
    **dict.fromkeys(("false", "no", "0", "0.0", "-", "-1"), 0.0),
}


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise RowError(UNDECODABLE) from None
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is how pandas writes an empty cell
        return ""
    if isinstance(value, dict | list | bytes):
        raise RowError(f"{name!r} is a {type(value).__name__} where text is expected. Make it a string.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_label(value: Any, name: str) -> float:
    if (word := str(value).strip().lower()) not in _BINARY_LABELS:
        raise RowError(f"{name!r} is {str(value)[:40]!r}. Make it true or false.")
    return _BINARY_LABELS[word]


def as_structure(value: Any, name: str) -> Any:
    """A list or an object, which a table cell or an API log holds as a JSON string."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value, strict=False) if value.strip() else None
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        raise RowError(f"{name!r} should hold JSON, but does not ({error}). Repair it.") from None
    if too_deep(value):
        raise RowError(TOO_DEEP)
    return value


def as_list(value: Any, name: str) -> list[Any]:
    value = as_structure(value, name)
    if value is not None and not isinstance(value, list):
        raise RowError(f"{name!r} is a {type(value).__name__}. Make it a list.")
    return value or []


def as_turns(role: str, value: Any, name: str) -> list[Message]:
    """The turns in a column that holds either messages, or the text of one turn by `role`."""
    if isinstance(value, str) and value.startswith(('[{"role"', '[{"content"', '[{"from"', '{"from"', '{"role"')):
        value = as_structure(value, name)
    if isinstance(value, dict):
        return [message(value)]
    if isinstance(value, list):
        return conversation(value, name)
    return [{"role": role, "content": as_text(value, name)}]


def conversation(value: Any, name: str) -> list[Message]:
    return [message(turn) for turn in as_list(value, name)]


def message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise RowError(f'a turn is {str(turn)[:40]!r}. Make it an object: {{"role": ..., "content": ...}}.')
    turn = {name.strip().lower(): value for name, value in turn.items()}
    spelled = turn.get("role") or turn.get("from")
    role = _ROLES.get(str(spelled).strip().lower())
    if role is None:
        raise RowError(f"a turn has the role {spelled!r}. Use system, user, assistant or tool.")
    calls = as_list(turn.get("tool_calls"), "tool_calls") or [call for call in [turn.get("function_call")] if call]
    if not calls and not turn.keys() & {"content", "value"} and turn.keys() - {"role", "from"}:
        raise RowError(f"a {role} turn has {', '.join(turn)}, but no text. Put its text under 'content'.")
    content = turn.get("content", turn.get("value"))
    if role == "function_call":
        parsed = as_structure(content, "function_call")
        role, content, calls = "assistant", "", parsed if isinstance(parsed, list) else [parsed]
    text, reasoning, media = _content(content, role)
    result: Message = {"role": role, "content": text} | ({"media": media} if media else {})
    for name in ("reasoning_content", "reasoning", "thinking"):
        reasoning = reasoning or as_text(turn.get(name), name)
    if reasoning:
        result["reasoning_content"] = reasoning
    if calls:
        result["tool_calls"] = [_tool_call(call) for call in calls]
    result |= {name: as_text(turn[name], name) for name in ("name", "tool_call_id") if turn.get(name)}
    if turn.get("weight") is not None:
        if str(turn["weight"]).lower() not in ("0", "1", "0.0", "1.0", "true", "false"):
            raise RowError(f"a turn has the weight {turn['weight']!r}. Use 1 to train on it, or 0 not to.")
        result["weight"] = as_label(turn["weight"], "weight")
    return result


def _content(content: Any, role: str) -> tuple[str, str, list[MediaRef]]:
    """The text, the reasoning and the media of a turn's content."""
    typed = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and isinstance(content, dict | list) and not (typed and content and "text" in content[0]):
        return json.dumps(content, ensure_ascii=False, default=str), "", []
    if not typed:
        return as_text(content, "content"), "", []
    text = reasoning = ""
    media = []
    for part in content:
        kind = str(part["type"]).lower()
        if kind in ("text", "input_text", "output_text"):
            text += as_text(part.get("text", part.get("value")), "text")
        elif kind in ("thinking", "reasoning"):
            reasoning += as_text(part.get(kind, part.get("text")), kind)
        elif named := typed_part(part):
            text += f"<{named[0]}>"
            media.append(named)
        else:
            raise RowError(f"a content part has the type {kind!r}. Use text, thinking, image, video or audio parts.")
    return text, reasoning, media


def _tool_call(call: Any) -> dict[str, Any]:
    function = as_structure(call.get("function", call), "function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise RowError('a tool call has no name. Write it as {"name": ..., "arguments": {...}}.')
    arguments = function.get("arguments", function.get("parameters"))
    arguments = as_structure(as_structure(arguments, "arguments"), "arguments")  # some logs encode them twice
    if not isinstance(arguments, dict | None):
        raise RowError(f"the arguments of {function['name']} are a {type(arguments).__name__}. Make them an object.")
    result = {"type": "function", "function": {"name": as_text(function["name"], "name"), "arguments": arguments or {}}}
    return result | ({"id": as_text(call["id"], "id")} if call.get("id") else {})


def tool_list(value: Any) -> list[dict[str, Any]]:
    tools = [as_structure(tool, "tools") for tool in as_list(value, "tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("'tools' holds something other than objects. Give one JSON schema for each tool.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def without_media(turns: list[Message]) -> list[Message]:
    """The turns as text alone, with a marker such as <image> where each media item was."""
    return [{key: value for key, value in turn.items() if key != "media"} for turn in turns]
