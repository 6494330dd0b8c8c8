"""Counting the rows that have each warning or unused field, and saying so once."""

from collections import Counter
from collections.abc import Iterable, Mapping

from skylift.data.rows.columns import media_column_for

# Rows may have ids as their keys, so nothing else bounds the names of unused fields, or the notes that quote one.
MAX_NAMES = 200
REJECTED_UNUSED = "the rejected answer is unused, because this method trains on the chosen one alone."


def count(counter: Counter[str], names: set[str], others: str = "(further fields)") -> None:
    """Count one row for each of its `names`. Those that come too late for an entry share `others`."""
    has_others = False
    for name in sorted(names):
        if name in counter or len(counter) < MAX_NAMES:
            counter[name] += 1
        else:
            has_others = True
    if has_others:
        counter[others] += 1


def in_rows(number: int) -> str:
    return f"in {number:,} {'row' if number == 1 else 'rows'}"


def unused_warning(unused: Mapping[str, int]) -> str:
    listed = ", ".join(f"{name!r} {in_rows(rows)}" for name, rows in unused.items())
    return f"unused, and not shown to the model: {listed}. {unused_fix(unused)}"


def unused_fix(names: Iterable[str]) -> str:
    media = {standard: name for name in names if (standard := media_column_for(name))}
    pairs = " ".join(f"{standard}={name}" for standard, name in media.items())
    return f"To train on the media, add --data.columns {pairs}." if media else "--data.columns maps other names."
