"""What every reader yields."""

from pathlib import Path
from typing import Any, NamedTuple

MAX_ROW_SIZE = 32 * 2**20  # characters
MAX_NESTING = 64
# A table that is loaded in one piece may be larger than this only if it is compressed no more than real data is.
_MAX_EXPANDED = 256 * 2**20  # bytes
_MAX_RATIO = 100

TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_SIZE:,} characters. Split it, or look for an unclosed quote."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
TOO_COMPRESSED = (
    f"it expands past the limit of {_MAX_EXPANDED >> 20} MiB at once, and to over {_MAX_RATIO} times its size. "
    "Look for a huge or repeated value, or save the rows as JSONL."
)


class Row(NamedTuple):
    place: str  # for messages: "FILE, line N"
    value: Any = None
    problem: str | None = None  # why the row could not be read, and the fix
    size: int = 0  # its approximate length in characters
    folder: Path = Path()  # where its relative media paths start
    notes: tuple[str, ...] = ()  # warnings about how the row was read; see `Encoded.notes`


class Passage(NamedTuple):
    """Part of a document in a plain text file."""

    text: str
    first: bool = True
    last: bool = True


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def too_compressed(stored: int, expanded: int) -> bool:
    return expanded > max(_MAX_EXPANDED, _MAX_RATIO * stored)
