"""Files to rows. Every reader streams, and goes on after a bad row where the format allows that."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from skylift.config import DataConfig
from skylift.data.readers import columnar, delimited, json_rows, plain
from skylift.data.readers.row import Row
from skylift.data.readers.text import COMPRESSIONS
from skylift.errors import SkyliftError, first_line

READERS: dict[str, Any] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows.read),
    **dict.fromkeys((".csv", ".tsv"), delimited.read),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), columnar.read),
    **dict.fromkeys((".txt", ".text", ".md"), plain.read),
}


def file_format(path: Path) -> str:
    """The file's ending, without that of its compression."""
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return name.suffix.lower()


def read_rows(path: Path, options: DataConfig, every_column: bool = False) -> Iterator[Row]:
    """Unless `every_column` is set, a Parquet or Arrow column that no schema uses only says which cells are filled."""
    reader = READERS[file_format(path)]
    try:
        folder = path.parent
        for row in columnar.read(path, options, every_column) if reader is columnar.read else reader(path, options):
            yield row._replace(folder=folder)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise SkyliftError(
            f"{path} cannot be read: {first_line(error)}. Check that it is whole, and is what its ending says."
        ) from None
