"""Parquet, and Arrow in its file and stream forms."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from skylift.config import DataConfig
from skylift.data.readers import arrow_sizes
from skylift.data.readers.header import wanted_columns
from skylift.data.readers.row import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, Row, expansion_problem, too_deep
from skylift.data.readers.text import COMPRESSIONS
from skylift.data.rows.columns import normalize_name
from skylift.errors import SkyliftError

NOT_CONVERTED = "(not converted)"  # stands for a filled cell of a column that no schema reads
_BATCH_ROWS = 256
_BATCH_BYTES = 64 * 2**20
_MAX_CHUNK = 256 * 2**20  # bytes of one column in one row group


def read(path: Path, options: DataConfig, every_column: bool = False) -> Iterator[Row]:
    if path.suffix.lower() in COMPRESSIONS:
        raise SkyliftError(f"{path}: Parquet and Arrow files are read out of order. Decompress this one first.")
    wanted = wanted_columns(options)
    number = 0
    for stored in _batches(path):
        names = stored.schema.names
        if twice := [name for name in names if names.count(name) > 1 and normalize_name(name) in wanted]:
            raise SkyliftError(f"{path}: two columns are named {twice[0]!r}. Rename or remove one.")
        columns = [
            column if every_column or normalize_name(name) in wanted else _placeholders(column)
            for name, column in zip(names, stored.columns, strict=True)
        ]
        batch = pa.RecordBatch.from_arrays(columns, names)
        sizes = sum(map(arrow_sizes.row_sizes, columns), np.zeros(len(batch), np.int64))
        values = batch.to_pylist() if sizes.sum() <= MAX_ROW_SIZE else None
        for index, size in enumerate(sizes.tolist()):
            number += 1
            place = f"{path}, row {number}"
            if size > MAX_ROW_SIZE:
                yield Row(place, problem=TOO_LARGE)
            elif too_deep(value := values[index] if values else batch.slice(index, 1).to_pylist()[0]):
                yield Row(place, problem=TOO_DEEP)
            else:
                yield Row(place, {name: without_nulls(item) for name, item in value.items()}, size=size)


def _placeholders(column: Any) -> pa.Array:
    """Converting an unused column would be slow, but its filled cells must still be counted."""
    filled = column.is_valid().to_numpy(zero_copy_only=False) & (arrow_sizes.row_sizes(column) > 0)
    return pa.array([NOT_CONVERTED if each else None for each in filled.tolist()], pa.string())


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(os.fsencode(path)) as file:
        magic = file.read(6)
        file.seek(0)
        if path.suffix.lower() == ".parquet":
            batches = _parquet_batches(path, file)
        elif magic == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)
            yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))


def _parquet_batches(path: Path, file: Any) -> Iterator[pa.RecordBatch]:
    """A batch has fewer rows where they may be large. Where one alone may be, its dictionaries stay encoded."""
    plain = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    leaves = [plain.schema.column(index).path for index in range(len(plain.schema))]
    encoded = pq.ParquetFile(
        file, metadata=plain.metadata, read_dictionary=leaves, buffer_size=1 << 20, pre_buffer=False
    )
    first_row = 1
    for group in range(plain.num_row_groups):
        chunks, rows = arrow_sizes.column_chunks(plain, group), plain.metadata.row_group(group).num_rows
        for chunk in chunks:
            stored = arrow_sizes.stored_size(chunk, rows)
            if problem := expansion_problem(chunk.total_compressed_size, stored, _MAX_CHUNK):
                raise SkyliftError(f"{path}, column {chunk.path_in_schema!r} from row {first_row}: {problem}")
        size = sum(arrow_sizes.expanded_size(encoded, group, chunk, rows) for chunk in chunks)
        fitting = min(_BATCH_BYTES * rows // max(size, 1), _BATCH_ROWS)
        yield from (plain if fitting else encoded).iter_batches(max(fitting, 1), [group], use_threads=False)
        first_row += rows


def without_nulls(value: Any) -> Any:
    """Arrow gives every struct in a column the fields of all the others, as nulls. A template would print those."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
