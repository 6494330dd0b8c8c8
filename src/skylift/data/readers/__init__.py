"""Files to rows. Every reader streams, and goes on after a bad row where the format allows that."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from skylift.config import DataConfig
from skylift.console import warn
from skylift.data.readers import columnar, delimited, json_rows, plain, spreadsheet
from skylift.data.readers.row import Row
from skylift.data.readers.text import COMPRESSIONS
from skylift.errors import SkyliftError, first_line

READERS: dict[str, Any] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows.read),
    **dict.fromkeys((".csv", ".tsv"), delimited.read),
    **dict.fromkeys((".xlsx", ".xlsm"), spreadsheet.read),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), columnar.read),
    **dict.fromkeys((".txt", ".text", ".md"), plain.read),
}


def file_format(path: Path) -> str:
    """The file's ending, without that of its compression."""
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return name.suffix.lower()


def read_rows(path: Path, options: DataConfig, every_column: bool = False) -> Iterator[Row]:
    """Unless `every_column` is set, a Parquet or Arrow column that no schema uses only says which cells are filled."""
    reader, folder = READERS[file_format(path)], path.parent
    with reporting_damage(path):
        for row in columnar.read(path, options, every_column) if reader is columnar.read else reader(path, options):
            yield row._replace(folder=folder)


def warn_of_notes(path: Path, rows: Iterable[Row]) -> Iterator[Row]:
    """Pass the rows on, and show each of their notes once. For callers that keep no store, which would count them."""
    shown: set[str] = set()
    for row in rows:
        for note in row.notes:
            if note not in shown:
                shown.add(note)
                warn(f"{path}: {note}")
        yield row


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise SkyliftError(
            f"{path} cannot be read: {first_line(error)}. Check that it is whole, and is what its ending says."
        ) from None
