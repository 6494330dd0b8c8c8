"""Pieces of HTML that the sections of a report share."""

from collections.abc import Iterable
from html import escape
from typing import Any, TypeVar

from skylift.console import printable

T = TypeVar("T")
_MAX_CHARS = 4000


def text(value: Any) -> str:
    """Any value as HTML that shows it as text, cut if it is long."""
    whole = str(value)
    return escape(printable(whole if len(whole) <= _MAX_CHARS else f"{whole[:_MAX_CHARS]} [...]"))


def table(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML, which the caller must have escaped."""
    body = "".join("<tr>" + "".join(f'<td class="text">{cell}</td>' for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{head}</th>' for head in heads)}</tr>{body}</table>"


def spread(items: list[T], count: int) -> list[T]:
    """At most `count` evenly spaced items, with the first and the last."""
    indices = {round(n * (len(items) - 1) / (count - 1)) for n in range(count)} if items else ()
    return [items[index] for index in sorted(indices)]
