"""The header of a CSV file or a worksheet: finding it below a title, and naming each row's cells by it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from skylift.config import DataConfig
from skylift.data.readers.row import MAX_ROW_SIZE, TOO_LARGE, Row
from skylift.data.rows.columns import KNOWN, normalize_name
from skylift.errors import SkyliftError

HEADER_WITHIN = 30  # lines
ADD_A_HEADER = "Add a header such as prompt,completion, or map yours with --data.columns prompt=YOURS completion=YOURS."


def wanted_columns(options: DataConfig) -> frozenset[str]:
    """The names that a schema may read: the standard ones, and those that --data.columns maps to them."""
    return (
        frozenset(KNOWN)
        | {"sentence", "transcription", "transcript"}
        | set(map(normalize_name, options.columns.values()))
    )


def filled_width(cells: Sequence[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


@dataclass(frozen=True)
class Header:
    """A line that may be the header."""

    index: int  # the number of lines above it
    names: tuple[str, ...]
    known: frozenset[str]  # those of `names` that a schema may read
    heads_a_row: bool  # whether the next line has cells, and none beyond the names
    delimiter: str = ""

    @classmethod
    def of(
        cls, index: int, cells: Sequence[str], below: Sequence[str], wanted: frozenset[str], delimiter: str = ""
    ) -> "Header":
        names = tuple(map(normalize_name, cells))
        heads_a_row = 0 < filled_width(below) <= filled_width(names)
        return cls(index, names, wanted.intersection(names), heads_a_row, delimiter)

    @cached_property
    def width(self) -> int:
        return filled_width(self.names)

    def check(self, place: str) -> None:
        for name in sorted(self.known):
            if self.names.count(name) > 1:
                raise SkyliftError(f"{place}: two columns are named {name!r}. Rename or remove one.")

    def is_repeated_in(self, cells: Sequence[str]) -> bool:
        """Files that were joined repeat their header."""
        return normalize_name(cells[0]) == self.names[0] and tuple(map(normalize_name, cells)) == self.names

    def row(self, place: str, cells: Sequence[str], notes: tuple[str, ...]) -> Row:
        if (size := sum(map(len, cells))) >= MAX_ROW_SIZE:
            return Row(place, problem=TOO_LARGE)
        value = dict.fromkeys(filter(None, self.names), "")
        for index, cell in enumerate(cells):
            name = self.names[index] if index < len(self.names) else ""
            if name and not value[name]:
                value[name] = cell
            elif cell.strip():
                notes += (f"column {index + 1} has no name of its own in the header, and is not used.",)
        return Row(place, value, size=size, notes=notes)


def choose_header(candidates: Iterable[Header]) -> Header | None:
    """The first line with two known names. A line with one may be a title, and counts only if none has two."""
    named = [header for header in candidates if header.known]
    titles = {x for x in named if len(x.known) == 1 and not x.heads_a_row}
    return min(named, key=lambda x: (len(x.known) < 2, x in titles, x.index, -len(x.known)), default=None)


def title_notes(lines_above: Iterable[str], place: str) -> tuple[str, ...]:
    """`place` says where the header is. Excel's line `sep=;` is no title."""
    if any(line.strip(' \t\n,;|"') and not line.lower().startswith("sep=") for line in lines_above):
        return (f"the header is taken from {place}, and what stands above it is not used.",)
    return ()
