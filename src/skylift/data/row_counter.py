"""Counting the rows that are kept, empty or bad for a store's manifest, and applying --data.on-error."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from skylift.config import DataConfig
from skylift.console import say
from skylift.data import tally
from skylift.data.encode import Encoded
from skylift.data.readers.row import Row
from skylift.data.rows.columns import normalize_name
from skylift.data.rows.schemas import KIND_NAMES
from skylift.errors import SkyliftError

_PROBLEMS_KEPT = 5
_OTHER_NOTES = f"there are further warnings than the {tally.MAX_NAMES} that are shown."


class RowCounter:
    def __init__(self, options: DataConfig) -> None:
        self._options = options
        self._counts: Counter[str] = Counter()
        self._schemas: Counter[str] = Counter()
        self._notes: Counter[str] = Counter()
        self._unused: Counter[str] = Counter()
        self._kind = ""
        self.depends_on_view = False  # whether any row does
        self._labels_are_doubtful = True  # no row so far has had a plain yes or no
        self._problems: list[str] = []
        self._stop_ids: set[int] = set()
        self._unseen = set(map(normalize_name, options.columns.values()))
        self._reported = time.monotonic()

    def watch(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Pass the rows on, and note which of the columns that --data.columns names they have."""
        for row in rows:
            if self._unseen and isinstance(row.value, dict):
                self._unseen.difference_update(map(normalize_name, row.value))
            yield row

    def accept(self, row: Encoded) -> bool:
        """Count the row, and say whether it belongs in the store."""
        self._counts["rows"] += not row.unfinished
        if time.monotonic() > self._reported + 30:
            self._reported = time.monotonic()
            say(f"  at {row.place}")
        if row.tokens:
            self._kind = self._kind or row.kind
            self._settle_label(row)
            if row.kind != self._kind:
                row.problem = (
                    f"this row holds {KIND_NAMES[row.kind]}, and the rows before it hold {KIND_NAMES[self._kind]}. "
                    "Repair the row, or give each kind as a --data source of its own."
                )
        if row.problem:
            if self._options.on_error == "stop":
                raise SkyliftError(f"{row.place}: {row.problem} (--data.on-error skip goes on without such rows.)")
            self._counts["bad"] += 1
            self._problems += [f"{row.place}: {row.problem}"][: _PROBLEMS_KEPT - len(self._problems)]
            return False
        self._schemas[row.schema] += 1
        self._counts["empty"] += not row.tokens
        tally.count(self._notes, row.notes, _OTHER_NOTES)
        tally.count(self._unused, row.unused)
        self.depends_on_view |= row.depends_on_view
        self._stop_ids |= row.stop_ids
        return bool(row.tokens)

    def _settle_label(self, row: Encoded) -> None:
        """Labels such as Y and N may turn out to stand among other classes. Then the first row decides the kind."""
        if (self._kind, row.kind) == ("chats", "labelled") and row.doubtful_label:
            row.kind, row.schema = "chats", row.schema.removesuffix(", labelled")
            row.unused.add(row.doubtful_label)
            row.extra.clear()
        elif (self._kind, row.kind) == ("labelled", "chats") and self._labels_are_doubtful:
            row.kind, row.schema = "labelled", f"{row.schema}, labelled"
            row.notes.add("the label is neither a yes nor a no, as it is in other rows. The answer counts as a yes.")
            row.extra["labels"] = [1.0]
        elif row.kind == "labelled" and not row.doubtful_label:
            self._labels_are_doubtful = False

    def summary(self, name: str) -> dict[str, Any]:
        counts = self._counts
        if not self._kind:
            found = f"{counts['rows']} rows, {counts['empty']} empty, {counts['bad']} bad"
            raise SkyliftError(f"{name} has nothing to train on ({found}). {''.join(self._problems[:1])}".strip())
        return {
            "kind": self._kind,
            "schema": " and ".join(schema for schema, _ in self._schemas.most_common()),
            **{name: counts[name] for name in ("rows", "empty", "bad")},
            "notes": dict(self._notes),
            "unused": dict(self._unused),
            "problems": self._problems,
            "stop_ids": sorted(self._stop_ids),
            "unseen_columns": sorted(self._unseen),
        }
