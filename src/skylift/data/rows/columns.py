"""The standard column names, and mapping a row's own names to those."""

import re
from typing import Any

from skylift.data.rows import shapes
from skylift.errors import RowError, SkyliftError

MEDIA = ("images", "image", "videos", "video", "audios", "audio")
# fmt: off
KNOWN = frozenset({
    "text", "caption", "history", "label", "kto_tag", "completions", "labels", "chat_template_kwargs", *MEDIA,
    *shapes.CHATS, *shapes.QUESTIONS, *shapes.ADDITIONS, *shapes.ANSWERS, *shapes.TRUTHS, *shapes.SYSTEMS,
    *shapes.TOOLS, *shapes.ENDINGS, *(name for pair in shapes.PAIRS for name in pair),
})
# fmt: on
_MEDIA_LIKE = re.compile(r"(image|img|video|audio)s?(_?(path|file|filename|name|url|uri|bytes|list)s?)?")


def normalize_name(name: str) -> str:
    return name.strip().strip("\ufeff").lower().replace(" ", "_")


def check_mapping(columns: dict[str, str]) -> None:
    for standard, own in columns.items():
        if standard not in KNOWN:
            fix = f"Write it the other way round: {own}={standard}." if own in KNOWN else ""
            fix = fix or f"The standard ones are {', '.join(sorted(KNOWN))}."
            raise SkyliftError(f"--data.columns: {standard!r} is not a standard column. {fix}")


def media_column_for(name: str) -> str | None:
    """The standard column that one such as `image_path` seems to stand for."""
    match = _MEDIA_LIKE.fullmatch(normalize_name(name))
    return f"{match[1].replace('img', 'image')}s" if match and normalize_name(name) not in MEDIA else None


def standard_keys(row: Any, columns: dict[str, str]) -> tuple[dict[str, str], set[str]]:
    """The row's own key for each normalised or standard name, and the standard names that `columns` supplies."""
    if not isinstance(row, dict):
        found = f"{type(row).__name__} {str(row)[:40]!r}"
        raise RowError(f'the row is {found}. Make it an object, such as {{"text": ...}}.')
    keys = {normalize_name(name): name for name in row}
    if len(keys) < len(row):
        names = list(map(normalize_name, row))
        for name in KNOWN.intersection(names):
            if names.count(name) > 1:
                raise RowError(f"two columns are named {name!r} but for their spelling. Rename or remove one.")
    moved = {standard: keys[name] for standard, own in columns.items() if (name := normalize_name(own)) in keys}
    return {name: key for name, key in keys.items() if key not in moved.values()} | moved, set(moved)


def renamed(row: Any, columns: dict[str, str]) -> dict[str, Any]:
    return {name: row[key] for name, key in standard_keys(row, columns)[0].items()}
