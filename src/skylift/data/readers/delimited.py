"""CSV and TSV. Exports may have a title first, so the header is the first line that names known columns."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, product
from pathlib import Path

from skylift.config import DataConfig
from skylift.data.columns import KNOWN, normalize_name
from skylift.data.readers import text
from skylift.data.readers.row import MAX_ROW_SIZE, TOO_LARGE, Row
from skylift.errors import SkyliftError

_HEADER_WITHIN = 30  # lines


def read(path: Path, options: DataConfig) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_SIZE)
    with text.open_text(path, text.encoding_of(path, options.encoding)) as file:
        lines = text.lines(file)
        top = list(islice(lines, _HEADER_WITHIN))
        skipped, delimiter, names = _header(path, top, KNOWN | set(map(normalize_name, options.columns.values())))
        padded = f"{delimiter} " in top[skipped]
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
            if (
                any(map(str.strip, cells)) and list(map(normalize_name, cells)) != names
            ):  # joined files repeat their header
                yield _row(place, cells, names, delimiter)


def _row(place: str, cells: list[str], names: list[str], delimiter: str) -> Row:
    needed = max(index for index, name in enumerate(names) if name) + 1
    size = sum(map(len, cells))
    if size >= MAX_ROW_SIZE:
        return Row(place, problem=TOO_LARGE)
    if len(cells) < needed or any(map(str.strip, cells[needed:])):
        fix = f"Give it one cell for each column, with quotes around any that holds {delimiter!r} or a line break."
        return Row(place, problem=f"the row has {len(cells)} cells, and the header has {needed}. {fix}")
    return Row(place, {name: cell for name, cell in zip(names, cells, strict=False) if name}, size=size)


def _header(path: Path, top: list[str], known: frozenset[str]) -> tuple[int, str, list[str]]:
    """The number of lines above the header, the delimiter, and the column names."""
    candidates = []
    for (number, line), delimiter in product(enumerate(top), "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"):
        with suppress(csv.Error):
            names = list(
                map(normalize_name, next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), []))
            )
            # Two known names make a header. One may be a title, so it counts only if there is nothing better.
            if found := len(known.intersection(names)):
                candidates.append(((-min(found, 2), number, -found), number, delimiter, names))
    if not candidates:
        first = next(filter(str.strip, top), "").strip()[:120]
        raise SkyliftError(
            f"{path}, line 1: no header names a known column (the file starts {first!r}). Add a header such as "
            "prompt,completion, or map yours with --data.columns prompt=YOURS completion=YOURS."
        )
    _, number, delimiter, names = min(candidates, key=lambda candidate: candidate[0])
    for name in known.intersection(names):
        if names.count(name) > 1:
            raise SkyliftError(f"{path}, line {number + 1}: two columns are named {name!r}. Rename or remove one.")
    return number, delimiter, names
