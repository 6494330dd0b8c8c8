"""Reading a benchmark's file into records, which keep their file and line for error messages."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from skylift.config import DataConfig
from skylift.data.readers import file_format, read_rows, reporting_damage, text, warn_of_notes
from skylift.data.readers.header import HEADER_WITHIN
from skylift.data.readers.row import MAX_ROW_SIZE, Row
from skylift.data.rows.columns import normalize_name
from skylift.errors import SkyliftError

MMLU_COLUMNS = ("question", "a", "b", "c", "d", "answer")  # MMLU's files have no header.
_DELIMITERS = ",;\t|"
_MAX_SIZE = 4 * MAX_ROW_SIZE  # of a file that is read whole


@dataclass(frozen=True)
class Record:
    place: str
    fields: dict[str, Any]

    def error(self, problem: str) -> SkyliftError:
        return SkyliftError(f"{self.place}: {problem}")

    def text(self, *names: str, blank: bool = False) -> str:
        """Return the first of the fields `names` that is present. It may be empty only with `blank`."""
        name = next((name for name in names if self.fields.get(name) is not None), None)
        if name is None:
            has = ", ".join(name for name, value in self.fields.items() if value is not None)[:200] or "nothing"
            raise self.error(f"the row has no {names[0]}; it has {has}. Check that this is the task's file.")
        if isinstance(self.fields[name], dict | list | bytes):
            raise self.error(f"its {name} is a {type(self.fields[name]).__name__}. Make it text.")
        value = str(self.fields[name])
        if re.search("[\ud800-\udfff]", value):
            raise self.error(text.UNDECODABLE)
        if not (blank or value.strip()):
            raise self.error(f"its {name} is empty. Fill it in, or remove the row.")
        return value


def read(path: Path, options: DataConfig, columns: tuple[str, ...]) -> Iterator[Record]:
    """The header of a CSV file is recognised by `columns`."""
    for row in warn_of_notes(path, _rows(path, options, columns)):
        if row.problem:
            raise SkyliftError(f"{row.place}: {row.problem}")
        examples = row.value.get("examples") if isinstance(row.value, dict) else None  # BBH wraps its rows.
        for number, value in enumerate(examples if isinstance(examples, list) else [row.value], 1):
            place = f"{row.place}, example {number}" if isinstance(examples, list) else row.place
            if not isinstance(value, dict):
                raise SkyliftError(f"{place}: the row is not an object. Give it the fields {', '.join(columns)}.")
            fields = {normalize_name(name): item for name, item in value.items()}
            if len(fields) < len(value):
                raise SkyliftError(f"{place}: two fields have one name but for their spelling. Remove one.")
            yield Record(place, fields)


def read_text(path: Path, options: DataConfig) -> str:
    """Some of MMLU's questions hold a CRLF, which changes their tokens. It is kept unless all lines end in CRLF."""
    with reporting_damage(path), text.open_text(path, text.encoding_of(path, options.encoding), newline="") as file:
        content = file.read(_MAX_SIZE + 1)
    if len(content) > _MAX_SIZE:
        raise SkyliftError(f"{path} is longer than the limit of {_MAX_SIZE:,} characters. Save it as JSONL.")
    return content if re.search(r"(?<!\r)\n", content) else re.sub(r"\r\n?", "\n", content)


def _rows(path: Path, options: DataConfig, columns: tuple[str, ...]) -> Iterable[Row]:
    if file_format(path) in (".csv", ".tsv"):
        content, needed = read_text(path, options), set(columns[: 3 if columns == MMLU_COLUMNS else 1])
        top = (re.split(f"[{_DELIMITERS}]", line) for line in content.split("\n", HEADER_WITHIN)[:HEADER_WITHIN])
        if not any(needed <= {normalize_name(cell).strip('"') for cell in cells} for cells in top):
            if columns != MMLU_COLUMNS:
                raise SkyliftError(f"{path}, line 1: no header names a column {columns[0]}. Is this the task's file?")
            return _without_header(path, content)
    return read_rows(path, replace(options, columns={name: name for name in columns}), every_column=True)


def _without_header(path: Path, content: str) -> list[Row]:
    """Try each delimiter, with and without a space after it, and keep the one whose rows most often end in a letter."""

    def plausibility(rows: list[Row]) -> tuple[int, bool]:
        answers = [row.value["answer"] for row in rows if not row.problem]
        return sum(len(x.strip()) == 1 for x in answers), any(len(x) == 1 for x in answers)

    csv.field_size_limit(MAX_ROW_SIZE)
    dialects = product(_DELIMITERS, (False, True))
    return max((list(_parse_headerless(path, content, *x)) for x in dialects), key=plausibility)


def _parse_headerless(path: Path, content: str, delimiter: str, padded: bool) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=padded, strict=True)
    line, started = 1, False
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            filled = [index for index, cell in enumerate(cells) if cell.strip()]
            if not filled or (filled == [0] and not started and reader.line_num <= HEADER_WITHIN):
                continue  # It is a blank line, or a title above the questions.
            started = True
            if len(cells) < len(MMLU_COLUMNS) or filled[-1] >= len(MMLU_COLUMNS):
                wanted = "the question, four choices and the answer's letter"
                yield Row(place, problem=f"the row has {len(cells)} cells. Give it six: {wanted}.")
            else:
                yield Row(place, dict(zip(MMLU_COLUMNS, cells, strict=False)))
    except csv.Error as error:
        problem = f'its quotes do not match ({error}). Quote the cell, and write each " in it as "".'
        yield Row(f"{path}, line {line}", problem=problem)
