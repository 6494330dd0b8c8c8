"""Matching the media that a row names to their positions in its turns.

A turn that has media lists them under "media", and has a marker such as <image> in its text for each. A marker of a
kind that the row has none of is ordinary text.
"""

import re
from collections.abc import Iterable
from typing import Any

from skylift.errors import RowError
from skylift.types import MEDIA_KINDS

MediaRef = tuple[str, Any]  # the kind, and the path, URL or bytes that the row gives


def _split(text: str, kinds: Iterable[str]) -> list[str]:
    """Split at the markers: even entries are text, and odd ones are the markers' kinds."""
    return re.split(f"<({'|'.join(sorted(set(kinds))) or '(?!)'})>", text)


def as_parts(text: str, media: list[MediaRef]) -> list[dict[str, str]]:
    """The typed parts that a multimodal template takes."""
    pieces = _split(text, (kind for kind, _ in media))
    return [{"type": x} if n % 2 else {"type": "text", "text": x} for n, x in enumerate(pieces) if x]


def bind(turns: list[dict[str, Any]], lists: dict[str, list[Any]]) -> None:
    """Give each marker its entry of the row's `lists`. A list that no marker points to opens the first user turn."""
    if not lists and not any("media" in turn for turn in turns):
        return
    for kind, values in lists.items():
        if values and not any(f"<{kind}>" in turn["content"] for turn in turns):
            first = next((turn for turn in turns if turn["role"] == "user"), None)
            if first is None:
                raise RowError(f"the row has {kind} but no user turn. Mark its place with <{kind}>.")
            first["content"] = f"<{kind}>" * len(values) + first["content"]
            if first.get("media"):
                first["media"] = [(kind, None)] * len(values) + first["media"]
    slots = [_slots(turn, lists) for turn in turns]
    for kind in MEDIA_KINDS:
        wanted, given = sum(slot == (kind, None) for own in slots for slot in own), len(lists.get(kind, ()))
        if wanted != given:
            raise RowError(
                f"the row has {wanted} <{kind}> marker{'s' * (wanted != 1)} and {given} in its list of {kind}s. "
                "Give one for each."
            )
    rest = {kind: iter(values) for kind, values in lists.items()}
    for turn, own in zip(turns, slots, strict=True):
        if own:
            turn["media"] = [(kind, next(rest[kind]) if value is None else value) for kind, value in own]


def _slots(turn: dict[str, Any], lists: dict[str, list[Any]]) -> list[MediaRef]:
    typed = turn.get("media", [])
    kinds = _split(turn["content"], [*lists, *(kind for kind, _ in typed)])[1::2]
    if typed and kinds != [kind for kind, _ in typed]:
        raise RowError("a turn has media as typed parts, and markers in its text as well. Use one or the other.")
    return typed or [(kind, None) for kind in kinds]
