"""A field's value as the text, label or structure that its place in a row calls for."""

import json
import math
from typing import Any

from skylift.data.readers.columnar import without_nulls
from skylift.data.readers.row import TOO_DEEP, too_deep
from skylift.data.readers.text import UNDECODABLE
from skylift.data.rows import reprs, shapes
from skylift.errors import RowError


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise RowError(UNDECODABLE) from None
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is how pandas writes an empty cell
        return ""
    if isinstance(value, dict | list | bytes):
        raise RowError(f"{name!r} is a {type(value).__name__} where text is expected. Make it a string.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_word(value: Any) -> str:
    """The value as the tables of `shapes` spell it."""
    return str(value).strip().lower()


def as_label(value: Any, name: str) -> float:
    if (word := as_word(value)) not in shapes.LABELS:
        raise RowError(f"{name!r} is {str(value)[:40]!r}. Make it true or false.")
    return shapes.LABELS[word]


def as_structure(value: Any, name: str) -> Any:
    """A list or an object. A table cell or an API log holds it as a string: in JSON, or as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        value = _parse(value, name) if value.strip() else None
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    if too_deep(value):
        raise RowError(TOO_DEEP)
    return value


def _parse(text: str, name: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except ValueError as error:
        problem = f"{name!r} should hold JSON, but does not ({error}). Repair it."
    try:
        value = reprs.parse(text)
    except ValueError:
        raise RowError(problem) from None
    # NumPy arrays in a DataFrame come from Arrow, which pads each struct with the fields of the others.
    return without_nulls(value) if "array(" in text or "}\n {" in text else value


def structure_or_text(value: Any) -> Any:
    """For a field that may hold either: the list or the object that a string spells, if it spells one."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return as_structure(value, "")
    except RowError:
        return value


def as_list(value: Any, name: str) -> list[Any]:
    value = as_structure(value, name)
    if value is not None and not isinstance(value, list):
        raise RowError(f"{name!r} is a {type(value).__name__}. Make it a list.")
    return value or []
