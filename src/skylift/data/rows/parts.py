"""The content of a turn, which is text or a list of parts: text, reasoning, media, tool calls and their results."""

import json
from dataclasses import dataclass, field
from typing import Any

from skylift.data.media.markers import MediaRef
from skylift.data.rows import shapes
from skylift.data.rows.fields import Fields, snake_case
from skylift.data.rows.tool_calls import calls_in, tool_call
from skylift.data.rows.values import as_text, as_word
from skylift.errors import RowError
from skylift.types import MEDIA_KINDS


@dataclass
class Content:
    text: str = ""  # with a marker such as <image> for each of `media`
    reasoning: str = ""
    media: list[MediaRef] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # tool turns, which some APIs put inside a user's

    def turn(self, role: str) -> dict[str, Any]:
        optional = {"media": self.media, "reasoning_content": self.reasoning, "tool_calls": self.calls}
        return {"role": role, "content": self.text} | {name: value for name, value in optional.items() if value}


def is_parts(value: Any) -> bool:
    """Whether `value` is a list of parts that are all of a known kind."""
    return isinstance(value, list) and all(isinstance(part, dict) and _known(_part_type(part)) for part in value)


def read_content(owner: Fields, name: str, value: Any) -> Content:
    """The content in `value`, from the field `name` of `owner`."""
    if not isinstance(value, list):
        return Content(as_text(value, name))
    content = Content()
    for part in value:
        if isinstance(part, dict):
            _add_part(owner.open(part, name), _part_type(part), content)
        elif isinstance(part, str):
            content.text += as_text(part, name)
        else:
            raise RowError(f"a content part is {str(part)[:40]!r}. Make it a string, or an object with a type.")
    return content


def read_result(owner: Fields, name: str, value: Any, has_parts: bool) -> Content:
    """What a tool returned. Any structure but a list of parts is data, which the model reads as JSON."""
    if isinstance(value, dict | list) and not has_parts:
        return Content(_as_json(value))
    return read_content(owner, name, value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _part_type(part: dict[str, Any]) -> str:
    if "type" in part:
        return as_word(part["type"])
    names = [snake_case(key) for key, value in part.items() if value is not None]
    return next((name for name in names if name in shapes.PARTS or name in MEDIA_KINDS), ", ".join(names) or "text")


def _media_kind(word: str) -> str | None:
    return next((kind for kind in MEDIA_KINDS if kind in word), None)


def _known(part_type: str) -> bool:
    return part_type in shapes.PARTS or bool(_media_kind(part_type))


def _add_part(part: Fields, part_type: str, content: Content) -> None:
    if not _known(part_type):
        raise RowError(
            f"a content part has the type {part_type[:60]!r}. "
            "Use text, thinking, image, video, audio, tool_use or tool_result parts."
        )
    kind = shapes.PARTS.get(part_type)
    if kind == "opaque":
        return
    part.take("type")
    if kind == "reasoning" or (kind == "text" and part.take("thought")):  # Gemini flags a text part
        part = part.inside("reasoning_content").inside("reasoning_text")
        content.reasoning += as_text(part.take(part_type, "text", "value"), part_type)
    elif kind == "text":
        content.text += as_text(part.take("text", "value", "content"), "text")
    elif kind == "json":
        content.text += _as_json(part.take("json"))
    elif kind == "call" and "value" in part:
        content.calls += calls_in(part, "value", part.take("value"))
    elif kind == "call":
        content.calls.append(tool_call(part.inside(part_type)))
    elif kind == "result":
        content.results.append(_result(part.inside(part_type)))
    else:
        content.media.append(_file(part.inside(part_type)) if kind == "file" else _media(part, part_type))
        content.text += f"<{content.media[-1][0]}>"


def _result(part: Fields) -> dict[str, Any]:
    name = part.first(*shapes.RESULT_FIELDS)
    value = part.take(name)
    turn = read_result(part, name, value, is_parts(value)).turn("tool")
    links = {"name": part.take("name"), "tool_call_id": part.take(*shapes.RESULT_ID_FIELDS, "id")}
    return turn | {key: as_text(link, key) for key, link in links.items() if link}


def _file(part: Fields) -> MediaRef:
    mime_type = as_word(part.peek("mime_type"))
    if not (kind := _media_kind(mime_type)):
        raise RowError(f"a content part is a file of the type {mime_type[:60]!r}. Use images, video or audio.")
    return kind, _source(part)


def _media(part: Fields, part_type: str) -> MediaRef:
    """The value is None where a column of the row supplies it."""
    kind = _media_kind(part_type) or ""
    name = part.filled(part_type, kind, f"{kind}_url", "url", "path", "bytes", "base64", "value", "source")
    value = part.take(name)
    if name == "base64":
        return kind, {"data": value}
    return kind, _source(part.open(value, name)) if isinstance(value, dict) else value


def _source(source: Fields) -> Any:
    """The path, URL or bytes in an object that describes a media item."""
    for name in ("type", "format", "mime_type", "media_type"):  # the decoder finds these in the bytes
        source.take(name)
    if (inner := source.inside("source", "s3_location")) is not source:
        return _source(inner)
    if isinstance(source.peek("data"), str):
        return {"data": source.take("data")}
    name = source.filled(*shapes.MEDIA_SOURCES)
    if name == "bytes":
        source.take("path")  # the datasets library keeps the name of the file that it embedded
    value = source.take(name)
    return {"data": value} if name == "bytes" and isinstance(value, str) else value or ""
