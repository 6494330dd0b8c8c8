"""What every reader yields."""

from pathlib import Path
from typing import Any, NamedTuple

MAX_ROW_SIZE = 32 * 2**20  # characters
MAX_NESTING = 64
MAX_CONTAINERS = 2**20  # lists and objects in one row of JSON; each takes about 100 bytes once it is parsed
MAX_BLANK_BYTES = 8 * 2**20  # in long stretches that hold next to nothing else
MAX_BLANK_ROWS = 2**20  # of a table; an export may have as many as a spreadsheet has rows
_MAX_COMPRESSION = 100

TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_SIZE:,} characters. Split it, or look for an unclosed quote."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
TOO_MANY = f"the row has more lists and objects than the limit of {MAX_CONTAINERS:,}. Split it."
TOO_BLANK = (
    f"it has more blank lines or white space than the limit of {MAX_BLANK_BYTES >> 20} MiB, or {MAX_BLANK_ROWS:,} rows "
    "of a table. Remove them."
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


def expansion_problem(stored: int, expanded: int, limit: int) -> str | None:
    """Part of a file may expand beyond `limit` bytes only if it is compressed no more than real data is."""
    if expanded <= max(limit, _MAX_COMPRESSION * stored):
        return None
    return (
        f"it expands past the limit of {limit >> 20} MiB, and to over {_MAX_COMPRESSION} times its size. "
        "Look for a huge or repeated value, or save the rows as JSONL."
    )
