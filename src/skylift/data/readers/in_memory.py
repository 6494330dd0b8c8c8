"""Rows that the user holds in Python, converted to the values that a data file would give."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from PIL import Image

from skylift.data.media.decode import as_png
from skylift.data.readers.columnar import without_nulls
from skylift.data.readers.row import MAX_NESTING, MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, Row
from skylift.errors import RowError, SkyliftError

NAME = "the data"


class InMemoryRows:
    """An iterable of dicts or a pandas DataFrame, copied once, or a `datasets.Dataset`, streamed at each read."""

    def __init__(self, rows: Any) -> None:
        self.folder = Path.cwd()  # where relative media paths start
        self._dataset = rows if _is_instance(rows, "datasets", "Dataset") else None
        self._rows = list(self._numbered(_iterable(rows))) if self._dataset is None else []

    def __str__(self) -> str:
        return NAME

    def read(self) -> Iterator[Row]:
        return iter(self._rows) if self._dataset is None else self._numbered(_dataset_rows(self._dataset))

    def checksum(self) -> str:
        """A hash of the rows' content, which is the same in every process."""
        digest = hashlib.sha256()
        for row in self.read():
            digest.update(repr((row.value, row.problem)).encode())
        return digest.hexdigest()

    def _numbered(self, values: Iterable[Any]) -> Iterator[Row]:
        return (as_row(value, f"{NAME}, row {number}", self.folder) for number, value in enumerate(values, 1))


def _is_instance(value: Any, package: str, name: str) -> bool:
    """Tests for an optional package's class without importing it: whoever holds an instance has done that."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def _iterable(rows: Any) -> Iterable[Any]:
    if _is_instance(rows, "pandas", "DataFrame"):
        return rows.astype(object).where(rows.notna(), None).to_dict("records")
    if _is_instance(rows, "datasets", "DatasetDict") or _is_instance(rows, "datasets", "IterableDatasetDict"):
        raise SkyliftError(f"the data has the splits {', '.join(rows)}. Pass one of them, such as data['train'].")
    if isinstance(rows, Mapping):
        raise SkyliftError(
            "the data is one dict. Pass a list with a dict for each row. For a dict of columns, that is "
            "[dict(zip(data, row)) for row in zip(*data.values())]."
        )
    if isinstance(rows, str | bytes) or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        raise SkyliftError(f"the data is a {type(rows).__name__}. Pass a list of dicts, or a datasets.Dataset.")
    return rows


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    """Media stay as the bytes or paths that the dataset stores, unless a transform of the user's needs them decoded."""
    if dataset.format["type"] == "custom":
        yield from dataset
        return
    features = dataset.features.copy()
    _disable_media_decoding(features)
    for table in dataset.with_format("arrow").iter(256):
        for row in table.to_pylist():
            yield features.decode_example({name: without_nulls(value) for name, value in row.items()})


def _disable_media_decoding(feature: Any) -> None:
    if isinstance(feature, dict):
        for child in feature.values():
            _disable_media_decoding(child)
    elif hasattr(feature, "feature"):  # a list
        _disable_media_decoding(feature.feature)
    elif hasattr(feature, "embed_storage"):  # Image, Audio, Video and other files
        feature.decode = False


def as_row(value: Any, location: str, folder: Path) -> Row:
    size = 0

    def convert(item: Any, depth: int) -> Any:
        nonlocal size
        if isinstance(item, Image.Image):
            return as_png(item)
        item = item.tolist() if hasattr(item, "tolist") else item  # NumPy's and torch's arrays and scalars
        if isinstance(item, Mapping | list | tuple):
            if depth >= MAX_NESTING:
                raise RowError(TOO_DEEP)
            if isinstance(item, Mapping):
                return {str(name): convert(child, depth + 1) for name, child in item.items()}
            return [convert(child, depth + 1) for child in item]
        if isinstance(item, os.PathLike | date | time | timedelta | Decimal | UUID):
            item = str(item)
        if not isinstance(item, str | bytes | int | float | None):
            raise RowError(f"the row holds a {type(item).__name__}, which no data file could. Convert or remove it.")
        size += len(item) if isinstance(item, str) else 1
        return item

    try:
        value = convert(value, 0)
    except RowError as error:
        return Row(location, problem=str(error))
    return Row(location, problem=TOO_LARGE) if size > MAX_ROW_SIZE else Row(location, value, None, size, folder)
