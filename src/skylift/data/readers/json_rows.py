"""JSON: one object per line, an array of objects, or objects one after another. The content decides, not the name.

The `json` module parses every row. This file only finds where rows start, to stream them and to name their lines.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from skylift.config import DataConfig
from skylift.data.readers import text
from skylift.data.readers.row import (
    MAX_CONTAINERS,
    MAX_NESTING,
    MAX_ROW_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    TOO_MANY,
    Row,
    too_deep,
)
from skylift.errors import SkyliftError

_DECODER = json.JSONDecoder(strict=False)  # accepts a raw tab or line break inside a string
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_NOT_JSON = {"```": "Markdown code fence", "//": "comment", "/*": "comment", "#": "comment"}
_COMMAS = re.compile(r"[,\s]+")
_WRAPPER = re.compile(r'\{\s*"(data|rows|train|examples|records|items)"\s*:\s*(?=\[\s*\{)')


def read(path: Path, options: DataConfig) -> Iterator[Row]:
    encoding = text.encoding_of(path, options.encoding)
    with text.open_text(path, encoding) as file:
        opening = file.read(1 << 16).lstrip()
    first, line_break, rest = opening.partition("\n")
    row_continues = line_break and first.rstrip().endswith(("{", "[", ",")) and not rest.startswith("{")
    multiline = row_continues or _WRAPPER.match(opening) or re.match(r"\[\s*[{\]]|\{.*\},$", first.rstrip())
    with text.open_text(path, encoding) as file:
        for row in (_read_values if multiline or first.strip() == "[" else _read_lines)(path, file):
            yield row._replace(notes=encoding.notes) if encoding.notes else row


def _row(place: str, value: Any, source: str) -> Row:
    if len(source) > MAX_ROW_SIZE:
        return Row(place, problem=TOO_LARGE)
    if source.count("[") + source.count("{") > MAX_NESTING and too_deep(value):
        return Row(place, problem=TOO_DEEP)
    return Row(place, value, size=len(source))


def _too_many_containers(source: str) -> bool:
    """Counts the brackets outside strings, which is far cheaper than parsing."""
    if len(source) <= MAX_CONTAINERS or source.count("[") + source.count("{") <= MAX_CONTAINERS:
        return False
    outside = "".join(source.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    return outside.count("[") + outside.count("{") > MAX_CONTAINERS


def _syntax_problem(error: ValueError) -> str:
    detail = str(error)
    if isinstance(error, json.JSONDecodeError):
        if extra := next((name for mark, name in _NOT_JSON.items() if error.doc.startswith(mark, error.pos)), None):
            return f"not valid JSON, which has no {extra}. Remove it."
        detail = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return f"not valid JSON ({detail}). Look there for a missing quote, comma or bracket."


def _read_lines(path: Path, file: IO[str]) -> Iterator[Row]:
    for number, line in enumerate(text.lines(file), 1):
        if line == "\n":
            continue
        place = f"{path}, line {number}"
        if len(line) > MAX_ROW_SIZE:
            yield Row(place, problem=TOO_LARGE)
        elif _too_many_containers(line):
            yield Row(place, problem=TOO_MANY)
        elif _NOT_SPACE.search(line):
            try:
                yield _row(place, _DECODER.decode(line.lstrip("\ufeff").rstrip()), line)
            except RecursionError:
                yield Row(place, problem=TOO_DEEP)
            except ValueError as error:
                yield Row(place, problem=_syntax_problem(error))


class _Scanner:
    """A buffer that moves through a file and counts lines. A syntax error is fatal: the next row cannot be found."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._buffer, self._at, self._line = "", 0, 1

    def place(self, offset: int = 0) -> str:
        breaks = self._buffer.count("\n", self._at, self._at + offset)
        return f"{self._path}, line {self._line + breaks}"

    def advance(self, count: int) -> None:
        self._line += self._buffer.count("\n", self._at, self._at + count)
        self._at += count

    def _read_more(self) -> bool:
        more = self._file.read(max(1 << 20, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (match := _NOT_SPACE.search(self._buffer, self._at)):
            self.advance(len(self._buffer) - self._at)
            if not self._read_more():
                return ""
        self.advance(match.start() - self._at)
        return match.group()

    def skip(self, pattern: re.Pattern[str]) -> bool:
        match = pattern.match(self._buffer, self._at)
        self.advance(len(match.group()) if match else 0)
        return bool(match)

    def row(self) -> Row:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise SkyliftError(f"{self.place()}: {TOO_DEEP}") from None
            except ValueError as error:
                position = getattr(error, "pos", self._at)
                cut_off = position > len(self._buffer) - 16 or "Unterminated" in str(error)
                if cut_off and len(self._buffer) - self._at > MAX_ROW_SIZE:
                    raise SkyliftError(f"{self.place()}: {TOO_LARGE}") from None
                if cut_off and _too_many_containers(self._buffer[self._at :]):
                    raise SkyliftError(f"{self.place()}: {TOO_MANY}") from None
                if not (cut_off and self._read_more()):
                    raise SkyliftError(f"{self.place(position - self._at)}: {_syntax_problem(error)}") from None
            else:
                row = _row(self.place(), value, self._buffer[self._at : end])
                self.advance(end - self._at)
                return row


def _read_values(path: Path, file: IO[str]) -> Iterator[Row]:
    scanner = _Scanner(path, file)
    scanner.peek()
    wrapped = scanner.skip(_WRAPPER)
    while start := scanner.peek():
        if start == "[":
            yield from _read_array(scanner)
            if wrapped:
                if scanner.peek() != "}":
                    raise SkyliftError(f"{scanner.place()}: more follows the list of rows. Keep only that list.")
                scanner.advance(1)
                wrapped = False
        elif start == ",":
            scanner.skip(_COMMAS)
        else:
            yield scanner.row()


def _read_array(scanner: _Scanner) -> Iterator[Row]:
    scanner.advance(1)
    while scanner.peek() != "]":
        if not scanner.peek():
            raise SkyliftError(f"{scanner.place()}: the file has no closing ]. It may be cut off: copy it again.")
        yield scanner.row()
        if scanner.peek() == ",":
            scanner.advance(1)
        elif scanner.peek() not in ("]", ""):
            raise SkyliftError(f"{scanner.place()}: not valid JSON. Put a comma between the rows.")
    scanner.advance(1)
