"""How large Parquet and Arrow rows will be in memory, found before they are expanded.

Both formats can store a value once and refer to it from many rows, so a file of kilobytes may hold gigabytes of text.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_SCALAR_BYTES = 8
_PROBED_ROWS = 256
_SHORT_LIST = 2**15  # values that a row may well have, as in an attention mask, which compresses to almost nothing
_BYTES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEWS = (pa.string_view(), pa.binary_view())
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


def row_sizes(array: Any) -> np.ndarray:
    """[rows] the bytes of each value, with a dictionary's entry counted as often as it is used."""
    if array.type in _BYTES:
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    if array.type in _VIEWS and len(array):  # a view is four int32, of which the first is its length
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return views[::4] * array.is_valid().to_numpy(zero_copy_only=False).astype(np.int64)
    if isinstance(array, pa.ExtensionArray):
        return row_sizes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        indices = array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return np.append(row_sizes(array.dictionary), 0)[indices]
    if isinstance(array, pa.StructArray):
        return sum(map(row_sizes, array.flatten()), np.full(len(array), _SCALAR_BYTES))
    if isinstance(array, _LISTS) and not isinstance(array, pa.MapArray):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        if pa.types.is_primitive(array.type.value_type):
            return lengths * _SCALAR_BYTES
        totals = np.append(0, row_sizes(array.flatten()).cumsum())
        return np.diff(totals[np.append(0, lengths.cumsum())]) + lengths
    return np.full(len(array), _SCALAR_BYTES)


def column_chunks(parquet: pq.ParquetFile, group: int) -> list[Any]:
    metadata = parquet.metadata.row_group(group)
    return [metadata.column(index) for index in range(metadata.num_columns)]


def stored_size(chunk: Any, rows: int) -> int:
    """The bytes of a column chunk once it is decompressed and its very long lists are written out."""
    return max(chunk.total_uncompressed_size, (chunk.num_values - rows * _SHORT_LIST) * _SCALAR_BYTES)


def expanded_size(dictionaries: pq.ParquetFile, group: int, chunk: Any, rows: int) -> int:
    """An upper bound of a column chunk's bytes in memory. `dictionaries` is the file, opened to keep those encoded."""
    if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
        return stored_size(chunk, rows)
    # The first row that has a value comes with the whole dictionary.
    for batch in islice(dictionaries.iter_batches(1, [group], [chunk.path_in_schema], use_threads=False), _PROBED_ROWS):
        if sizes := [row_sizes(x).max() for column in batch.columns for x in _dictionaries(column) if len(x)]:
            return stored_size(chunk, rows) + int(max(sizes)) * chunk.num_values
    return stored_size(chunk, rows)


def _dictionaries(array: Any) -> Iterator[Any]:
    if isinstance(array, pa.DictionaryArray):
        yield array.dictionary
    elif isinstance(array, pa.StructArray):
        for child in array.flatten():
            yield from _dictionaries(child)
    elif isinstance(array, _LISTS):
        yield from _dictionaries(array.values)
