"""CSV and TSV. The header is the first row that names a column we know, which also tells the delimiter."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from skylift.config import DataConfig
from skylift.data.columns import KNOWN, normal
from skylift.data.readers import text
from skylift.data.readers.row import MAX_ROW_SIZE, TOO_LARGE, Row
from skylift.errors import SkyliftError

_HEADER_WITHIN = 30  # lines


def read(path: Path, options: DataConfig) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_SIZE)
    with text.open_text(path, text.encoding_of(path, options.encoding)) as file:
        lines = text.lines(file)
        top = list(islice(lines, _HEADER_WITHIN))
        skipped, delimiter, names = _header(path, top, KNOWN | set(map(normal, options.columns.values())))
        header_line = top[skipped]
        padded = f"{delimiter} " in header_line
        reader = csv.reader(chain(top[skipped + 1 :], lines), delimiter=delimiter, strict=True, skipinitialspace=padded)
        while True:
            place = f"{path}, line {skipped + 2 + reader.line_num}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                quotes = f'its quotes do not match ({error}). Put the cell in quotes, and write each " in it as "".'
                yield Row(place, problem=TOO_LARGE if "limit" in str(error) else quotes)
                continue
            if cells is None:
                return
            if any(map(str.strip, cells)) and list(map(normal, cells)) != names:  # joined files repeat their header
                yield _row(place, cells, names, delimiter)


def _row(place: str, cells: list[str], names: list[str], delimiter: str) -> Row:
    needed = max(index for index, name in enumerate(names) if name) + 1
    size = sum(map(len, cells))
    if size >= MAX_ROW_SIZE:
        return Row(place, problem=TOO_LARGE)
    if len(cells) < needed or any(map(str.strip, cells[needed:])):
        return Row(
            place,
            problem=f"the row has {len(cells)} cells, and the header has {needed}. Give it one cell for each column, "
            f"with quotes around any that holds {delimiter!r} or a line break.",
        )
    return Row(place, {name: cell for name, cell in zip(names, cells, strict=False) if name}, size=size)


def _header(path: Path, top: list[str], known: frozenset[str]) -> tuple[int, str, list[str]]:
    """(lines above it, delimiter, column names)."""
    candidates: list[tuple[int, int, int, int, str, list[str]]] = []
    for number, line in enumerate(top):
        for delimiter in "\t,;|" if ".tsv" in path.name.lower() else ",;\t|":
            try:
                names = list(
                    map(normal, next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), []))
                )
            except csv.Error:
                continue
            # Two known names make a header. One may be a title, so it counts only if there is nothing better.
            if found := len(known.intersection(names)):
                candidates.append((-min(found, 2), number, -found, len(candidates), delimiter, names))
    if not candidates:
        first = next(filter(str.strip, top), "").strip()[:120]
        raise SkyliftError(
            f"{path}, line 1: no header names a known column (the file starts {first!r}). Add a header such as "
            "prompt,completion, or map yours with --data.columns prompt=YOURS completion=YOURS."
        )
    _, number, _, _, delimiter, names = min(candidates)
    for name in known.intersection(names):
        if names.count(name) > 1:
            raise SkyliftError(f"{path}, line {number + 1}: two columns are named {name!r}. Rename or remove one.")
    return number, delimiter, names
