"""Parquet, and Arrow in its file and stream forms."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from skylift.config import DataConfig
from skylift.data.columns import KNOWN, normalize_name
from skylift.data.readers.row import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, Row, too_deep
from skylift.data.readers.text import COMPRESSIONS
from skylift.errors import SkyliftError

_BATCH_ROWS = 256


def read(path: Path, options: DataConfig, every_column: bool = False) -> Iterator[Row]:
    if path.suffix.lower() in COMPRESSIONS:
        raise SkyliftError(f"{path}: Parquet and Arrow files are read out of order. Decompress this one first.")
    wanted = KNOWN | set(map(normalize_name, options.columns.values()))
    number = 0
    for batch in _batches(path):
        unused = dict.fromkeys(
            name for name in batch.schema.names if not (every_column or normalize_name(name) in wanted)
        )
        batch = batch.drop_columns(list(unused))
        values: list[dict[str, Any]] = batch.to_pylist() if batch.num_columns else [{}] * len(batch)
        for index, value in enumerate(values):
            number += 1
            place = f"{path}, row {number}"
            size = batch.slice(index, 1).nbytes if batch.nbytes > MAX_ROW_SIZE else batch.nbytes // len(batch)
            if size > MAX_ROW_SIZE or too_deep(value):
                yield Row(place, problem=TOO_LARGE if size > MAX_ROW_SIZE else TOO_DEEP)
            else:
                yield Row(place, unused | {name: without_nulls(item) for name, item in value.items()}, size=size)


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        magic = file.read(6)
        file.seek(0)
        if path.suffix.lower() == ".parquet":
            parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
        elif magic == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)
            yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))


def without_nulls(value: Any) -> Any:
    """Arrow gives every struct in a column the fields of all the others, as nulls. A template would print those."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
