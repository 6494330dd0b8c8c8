"""Tool calls and tool definitions in any of their shapes, normalised to OpenAI's, which templates take."""

import re
from typing import Any

from skylift.data.rows import shapes
from skylift.data.rows.fields import Fields, snake_case
from skylift.data.rows.values import as_list, as_structure, as_text, structure_or_text
from skylift.errors import RowError

_NO_NAME = 'a tool call has no name. Write it as {"name": ..., "arguments": {...}}.'


def calls_in(owner: Fields, name: str, value: Any) -> list[dict[str, Any]]:
    """The calls in `value`, which is one or a list of them, from the field `name` of `owner`."""
    value = as_structure(value, name)
    calls = [as_structure(call, name) for call in (value if isinstance(value, list) else [value])]
    if not all(isinstance(call, dict) for call in calls):
        raise RowError(_NO_NAME)
    return [tool_call(owner.open(call, name)) for call in calls]


def tool_call(call: Fields) -> dict[str, Any]:
    function = call
    if "function" in call:
        if not isinstance(inner := as_structure(call.take("function"), "function"), dict):
            raise RowError(_NO_NAME)
        function = call.open(inner, "function")
    if not (name := function.take("name")):
        raise RowError(_NO_NAME)
    arguments = function.take(*shapes.ARGUMENT_FIELDS)
    arguments = as_structure(as_structure(arguments, "arguments"), "arguments")  # some logs encode them twice
    if not isinstance(arguments, dict | None):
        raise RowError(f"the arguments of {name} are a {type(arguments).__name__}. Make them an object.")
    if call.peek("type") in ("function", *shapes.PARTS):
        call.take("type")
    result = {"type": "function", "function": {"name": as_text(name, "name"), "arguments": arguments or {}}}
    return result | ({"id": as_text(call_id, "id")} if (call_id := call.take(*shapes.CALL_ID_FIELDS)) else {})


def split_call_text(content: Any) -> tuple[str, str, list[Any]]:
    """The reasoning, the text and the calls in a turn whose role says that it is a call.

    LLaMA-Factory lets a thought stand before the JSON, and the JSON stand between <tool_call> tags.
    """
    if not isinstance(structure_or_text(content), str):
        return "", "", [content]
    thought, closed, rest = content.partition("</think>")
    thought, rest = (thought.strip().removeprefix("<think>").strip(), rest) if closed else ("", content)
    pieces = re.split("</?tool_call>", rest)
    return (thought, "".join(pieces[::2]).strip(), pieces[1::2]) if len(pieces) > 1 else (thought, "", [rest])


def tool_list(row: Fields) -> list[dict[str, Any]]:
    if not (name := row.filled(*shapes.TOOLS)):
        return []
    value = as_structure(row.take(name) or None, name)
    if name == "toolconfig" and isinstance(value, dict):
        value = row.open(value, name).take("tools")
    tools = []
    for tool in _objects(value):
        if not any(snake_case(key) in (*shapes.TOOL_GROUPS, *shapes.TOOL_ENVELOPES) for key in tool):
            tools.append(tool)
        elif group := (outer := row.open(tool, name)).first(*shapes.TOOL_GROUPS):
            tools += _objects(outer.take(group))
        else:
            tools += _objects([outer.take(*shapes.TOOL_ENVELOPES)])
    return [tool if "function" in tool else {"type": "function", "function": _definition(tool)} for tool in tools]


def _objects(value: Any) -> list[dict[str, Any]]:
    tools = [as_structure(tool, "tools") for tool in as_list(value, "tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("'tools' holds something other than objects. Give one JSON schema for each tool.")
    return tools


def _definition(tool: dict[str, Any]) -> dict[str, Any]:
    result = {}
    for key, value in tool.items():
        if snake_case(key) in shapes.PARAMETER_FIELDS and "parameters" not in tool:
            is_wrapped = isinstance(value, dict) and value.keys() == {"json"}  # as Bedrock has it
            key, value = "parameters", as_structure(value["json"], key) if is_wrapped else value
        result[key] = value
    return result
