"""Excel workbooks, read with openpyxl. Every sheet that has a table of rows is read, and the others are named."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, time
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from skylift.config import DataConfig
from skylift.data import split_names
from skylift.data.readers.header import ADD_A_HEADER, HEADER_WITHIN, Header, choose_header, title_notes, wanted_columns
from skylift.data.readers.row import MAX_BLANK_ROWS, TOO_BLANK, Row, expansion_problem
from skylift.errors import SkyliftError, first_line

SAVE_AS = "Open it in a spreadsheet program, and save it as .xlsx with no password, or as CSV."
_MAX_XML = 32 * 2**20  # bytes; parsing takes many times as much
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")  # how Excel stores a control character, such as a carriage return


def read(path: Path, options: DataConfig) -> Iterator[Row]:
    with _reporting_damage(path), ExitStack() as stack:
        workbook = stack.enter_context(_opened(path, formulas=False))
        tables, notes = _tables(path, workbook, wanted_columns(options))
        formulas = _Formulas(path, stack)
        for sheet, header, titles in tables:
            header.check(f"{path}, sheet {sheet.title!r}, row {header.index + 1}")
            yield from _rows(path, sheet, header, formulas, notes + titles)


def has_table(path: Path, options: DataConfig) -> bool:
    try:
        with _reporting_damage(path), _opened(path, formulas=False) as workbook:
            return bool(_tables(path, workbook, wanted_columns(options)))
    except SkyliftError:
        return False


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (SkyliftError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        reason = first_line(error)
        raise SkyliftError(f"{path} is damaged, or is not an .xlsx workbook ({reason}). {SAVE_AS}") from None


@contextmanager
def _opened(path: Path, formulas: bool) -> Iterator[Any]:
    import openpyxl  # slow to import, and most runs have no workbook

    with path.open("rb") as file:
        with zipfile.ZipFile(file) as archive:
            for part in archive.infolist():
                if problem := expansion_problem(part.compress_size, part.file_size, _MAX_XML):
                    raise SkyliftError(f"{path}: {problem}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions that openpyxl would not save again
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)
        with closing(workbook):
            yield workbook


def _cell_rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs record a size that is too small, and openpyxl would stop there
    rows = sheet.iter_rows()
    while True:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            some = list(islice(rows, 64))
        if not some:
            return
        yield from some


def _tables(
    path: Path, workbook: Any, wanted: frozenset[str]
) -> tuple[list[tuple[Any, Header, tuple[str, ...]]], tuple[str, ...]]:
    """The sheets to read, each with its header and the notes on its title. Also the notes on the other sheets."""
    tables, left_out = {}, {}
    for sheet in workbook.worksheets:
        top = [list(map(_text, cells)) for cells in islice(_cell_rows(sheet), HEADER_WITHIN)]
        header = choose_header(Header.of(index, *rows, wanted) for index, rows in enumerate(pairwise([*top, []])))
        if sheet.sheet_state != "visible":
            left_out[sheet.title] = "is hidden"
        elif header:
            above = map("".join, top[: header.index])
            tables[sheet.title] = sheet, header, title_notes(above, f"row {header.index + 1} of {sheet.title!r}")
        elif any(map(any, top)) or len(top) == HEADER_WITHIN:
            left_out[sheet.title] = "has no header that names a known column"
    if not tables:
        found = "; ".join(f"{title!r} {reason}" for title, reason in left_out.items()) or "all are empty"
        raise SkyliftError(f"{path}: no sheet has a table of rows ({found}). {ADD_A_HEADER}")
    if any(len(header.known) > 1 for _, header, _ in tables.values()):  # a sheet of notes may have one known word
        left_out |= {title: "names only one known column" for title, x in tables.items() if len(x[1].known) == 1}
    splits = split_names.choose({title: (title,) for title in tables if title not in left_out}, training=True)
    left_out |= dict.fromkeys(splits.left_out, "is a held-out split")
    notes = [f"the workbook's sheet {title!r} is left out: it {reason}." for title, reason in left_out.items()]
    notes += [
        f"the workbook's sheet {title!r} is read, though its name is a held-out split's." for title in splits.doubtful
    ]
    return [table for title, table in tables.items() if title not in left_out], tuple(notes)


class _Formulas:
    """Says whether an empty cell is a formula with no result, for which openpyxl must read the sheet a second time."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        self._workbook: Any = None
        self._title, self._number = "", 0
        self._rows: Iterator[tuple[Any, ...]] = iter(())
        self._cells: tuple[Any, ...] = ()

    def has(self, title: str, number: int, index: int) -> bool:
        """Rows are asked for in their order."""
        if self._workbook is None:
            self._workbook = self._stack.enter_context(_opened(self._path, formulas=True))
        if title != self._title:
            self._title, self._number, self._rows = title, 0, _cell_rows(self._workbook[title])
        while self._number < number:
            self._number, self._cells = self._number + 1, next(self._rows)
        return self._cells[index].data_type == "f"


def _rows(path: Path, sheet: Any, header: Header, formulas: _Formulas, notes: tuple[str, ...]) -> Iterator[Row]:
    read_columns = [index for index, name in enumerate(header.names) if name in header.known]
    blank = 0
    for number, cells in islice(enumerate(_cell_rows(sheet), 1), header.index + 1, None):
        texts, problem = list(map(_text, cells)), None
        for index in read_columns:
            cell = cells[index] if index < len(cells) else None
            if cell is not None and cell.data_type == "e":
                problem = f"the cell {cell.coordinate} holds the error {cell.value}. Repair its formula."
            elif _may_be_formula(cell) and formulas.has(sheet.title, number, index):
                problem = f"the cell {cells[index].coordinate} is a formula that was never calculated. {SAVE_AS}"
        if problem or ("".join(texts).strip() and not header.is_repeated_in(texts)):
            place = f"{path}, sheet {sheet.title!r}, row {number}"
            yield Row(place, problem=problem) if problem else header.row(place, texts, notes)
        elif (blank := blank + 1) > MAX_BLANK_ROWS:
            raise SkyliftError(f"{path}, sheet {sheet.title!r}: {TOO_BLANK}")


def _may_be_formula(cell: Any) -> bool:
    """A cell that the file lacks has no coordinate, and a formula that gave an empty text is typed as text."""
    return hasattr(cell, "coordinate") and cell.value is None and cell.data_type == "n"


def _text(cell: Any) -> str:
    """The cell as a CSV export would have it, but with all of a number's digits, and dates in ISO form."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    form = cell.number_format or ""
    if form.endswith("0%"):
        return f"{100 * value:.15g}%"
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel shows 15 digits, and stores 17
    return digits.zfill(len(form)) if set(form) == {"0"} else digits
