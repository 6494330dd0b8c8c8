"""CSV and TSV. Exports may have a title first, so the header is the first line that names known columns."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path

from skylift.config import DataConfig
from skylift.data.readers import text
from skylift.data.readers.header import ADD_A_HEADER, HEADER_WITHIN, Header, choose_header, title_notes, wanted_columns
from skylift.data.readers.row import MAX_BLANK_ROWS, MAX_ROW_SIZE, TOO_BLANK, TOO_LARGE, Row
from skylift.errors import SkyliftError

_HEADER_SIZE = 1 << 16  # characters
_FENCE = "```"
_MAX_ROW_LINES = 1 << 20
_QUOTE_IT = 'Put the cell in quotes, and write each " in it as "".'
_LITERAL_QUOTES = "a cell starts with a quote that does not enclose it. The row is split at its tabs, with its quotes."


class _Lines:
    """What `csv.reader` reads from. It keeps the lines of the present row, and can hand them out again."""

    def __init__(self, lines: Iterable[str], number: int) -> None:
        self._lines, self._returned, self._size = iter(lines), deque[str](), 0
        self.number = number  # of the row's first line
        self.taken: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._lines)
        self.taken.append(line)
        self._size += len(line)
        if self._size > MAX_ROW_SIZE or len(self.taken) > _MAX_ROW_LINES:
            raise csv.Error("the row is past its limit")
        return line

    def start_row(self) -> None:
        self.number += len(self.taken)
        self.taken, self._size = [], 0

    def keep_first(self) -> None:
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def read(path: Path, options: DataConfig) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_SIZE)
    encoding = text.encoding_of(path, options.encoding)
    with text.open_text(path, encoding) as file:
        lines, top, size = text.lines(file), list[str](), 0
        while len(top) < 2 * HEADER_WITHIN and size <= MAX_ROW_SIZE and (line := next(lines, "")):
            top.append(line)
            size += len(line)
        if not any(map(str.strip, top)) and len(top) < 2 * HEADER_WITHIN:
            raise SkyliftError(f"{path} is empty. Export it again, or remove it.")
        header = _header(path, [line[:_HEADER_SIZE] for line in top], wanted_columns(options))
        notes = encoding.notes + title_notes(top[: header.index], f"line {header.index + 1}")
        body: Iterator[str] = chain(top[header.index + 1 :], lines)
        if header.index and top[header.index - 1].startswith(_FENCE):
            body = _without_closing_fence(body)
        source = _Lines(body, header.index + 2)
        yield from _rows(path, source, header, f"{header.delimiter} " in top[header.index], notes)


def _without_closing_fence(lines: Iterator[str]) -> Iterator[str]:
    """A table that was copied from a chat or a README may still be inside its code fence."""
    held: list[str] = []
    for line in lines:
        if held and line.strip():
            yield from held
            held.clear()
        if held or line.strip() == _FENCE:
            held.append(line)
        else:
            yield line


def _rows(path: Path, lines: _Lines, header: Header, padded: bool, notes: tuple[str, ...]) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=padded)
    blank, first_joined = 0, 0
    while True:
        lines.start_row()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = TOO_LARGE if "limit" in str(error) else f"its quotes do not match ({error}). {_QUOTE_IT}"
        else:
            if cells is None:
                return
            if not "".join(cells).strip() or header.is_repeated_in(cells):
                if (blank := blank + 1) > MAX_BLANK_ROWS:
                    raise SkyliftError(f"{path}, line {lines.number}: {TOO_BLANK}")
                continue
            blank = max(0, blank - 4)  # a long table may have a blank line after every row
            if not (problem := _width_problem(cells, header)):
                own = notes
                if len(lines.taken) > 1 and all(_looks_like_a_row(line, header) for line in lines.taken):
                    first_joined = first_joined or lines.number
                    own += (
                        f"quotes join lines that each look like a row, first at {path.name}, line {first_joined}. "
                        f"They are read as one row. If the quote there is part of the text: {_QUOTE_IT}",
                    )
                yield header.row(f"{path}, line {lines.number}", cells[: header.width], own)
                continue
        place, cells = f"{path}, line {lines.number}", lines.taken[0].removesuffix("\n").split(header.delimiter)
        # Many programs write TSV with no quoting at all, and a quote in it is a character like any other.
        if header.delimiter == "\t" and header.width > 1 and _is_unquoted_row(lines.taken, header):
            lines.keep_first()
            yield header.row(place, cells, (*notes, _LITERAL_QUOTES))
        else:
            reach = f" The row runs to line {lines.number + len(lines.taken) - 1}." if lines.taken[1:] else ""
            yield Row(place, problem=problem + reach)


def _width_problem(cells: list[str], header: Header) -> str:
    if len(cells) >= header.width and not "".join(cells[header.width :]).strip():
        return ""
    fix = f"Give it one cell for each column, with quotes around any that holds {header.delimiter!r} or a line break."
    return f"the row has {len(cells)} cells, and the header has {header.width}. {fix}"


def _looks_like_a_row(line: str, header: Header) -> bool:
    """Whether the line fits the header if quotes mean nothing. A comma in prose has a space after it."""
    if not line.strip():
        return True
    is_prose = header.delimiter != "\t" and f"{header.delimiter} " in line
    fits = header.width <= line.count(header.delimiter) + 1 <= len(header.names)
    return header.width > 1 and fits and not is_prose and not line.startswith("\t")


def _is_unquoted_row(lines: list[str], header: Header) -> bool:
    """`lines` did not parse as one row. The second is looked at too, as it may be the rest of a quoted cell."""
    fits = (header.width <= line.count("\t") + 1 <= len(header.names) for line in lines[:2] if line.strip())
    return len(lines[0]) <= MAX_ROW_SIZE and all(fits)


def _header(path: Path, top: list[str], wanted: frozenset[str]) -> Header:
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    quoted = {index for delimiter in delimiters for index in _inside_quotes(top, delimiter)}
    candidates = [
        Header.of(index, _cells(line, delimiter), _cells(below, delimiter), wanted, delimiter)
        for index, (line, below) in enumerate(pairwise([*top, ""][: HEADER_WITHIN + 1]))
        for delimiter in delimiters
        if index not in quoted
    ]
    candidates = [header for header in candidates if header.known]
    if candidates and candidates[0].width == 1:  # with one column every delimiter fits, so keep the usual one
        candidates = [x for x in candidates if x.width > 1 or x.delimiter == delimiters[0]]
    # A line of text further down may hold known names by chance, but then the rows below it do not fit it.
    header = choose_header(x for x in candidates if x.index == candidates[0].index or _fits_rows(x, top))
    if header is None:
        first = next(filter(str.strip, top), "").strip()[:120]
        raise SkyliftError(
            f"{path}, line 1: no header names a known column (the file starts {first!r}). {ADD_A_HEADER}"
        )
    header.check(f"{path}, line {header.index + 1}")
    return header


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _inside_quotes(top: list[str], delimiter: str) -> Iterator[int]:
    """The indices of the lines that continue a quoted cell."""
    reader = csv.reader(top, delimiter=delimiter, skipinitialspace=True, strict=True)
    while (start := reader.line_num) < len(top):
        try:
            next(reader)
        except csv.Error as error:
            # A cell may go on below `top`, and so may a line that was cut. Otherwise the quote is a stray one.
            is_cut = len(top) == 2 * HEADER_WITHIN and "end of data" in str(error)
            if not is_cut and all(line.endswith("\n") for line in top[start : reader.line_num - 1]):
                continue
        yield from range(start + 1, reader.line_num)


def _fits_rows(header: Header, top: list[str]) -> bool:
    below = csv.reader(top[header.index + 1 :], delimiter=header.delimiter, skipinitialspace=True)
    fits = [not _width_problem(cells, header) for cells in below if "".join(cells).strip()]
    return bool(fits) and (fits[0] or 2 * sum(fits) >= len(fits))
