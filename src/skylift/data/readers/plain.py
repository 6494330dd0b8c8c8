"""Plain text. A long document is handed on in passages, so that no file has to fit in memory."""

import re
from collections.abc import Iterator
from pathlib import Path

from skylift.config import DataConfig
from skylift.data.readers import text
from skylift.data.readers.row import Passage, Row
from skylift.errors import SkyliftError

PASSAGE_SIZE = 1 << 13  # characters; tokenizers slow down on much longer texts
_SEPARATORS = {"line": re.compile(r"\n"), "paragraph": re.compile(r"\n(?:[ \t]*\n)+"), "file": None}
_BLANK_LINES = re.compile(r"[ \t\n]*\n")
_LAST_WORD_END = re.compile(r".*[^\W\d_](?=[\s，。])", re.DOTALL)


def cut_point(document: str, start: int = 0) -> int:
    """Where the passage that begins at `start` should end: after a word, where no tokenizer joins the two sides."""
    for reach in (PASSAGE_SIZE, 32 * PASSAGE_SIZE):
        if len(document) - start <= reach:
            return len(document)
        if match := _LAST_WORD_END.match(document, start, start + reach):
            return match.end()
    return start + 32 * PASSAGE_SIZE


def read(path: Path, options: DataConfig) -> Iterator[Row]:
    separator = _SEPARATORS[options.documents]
    encoding = text.encoding_of(path, options.encoding)
    line, first, pending = 1, True, ""

    def row(passage: str, last: bool) -> Row:
        try:
            passage.encode()
        except UnicodeEncodeError as error:  # half a document cannot be skipped, so this always stops
            where = line + passage.count("\n", 0, error.start)
            raise SkyliftError(f"{path}, line {where}: {text.UNDECODABLE}") from None
        notes = encoding.notes if last else ()  # they are counted once for each document
        return Row(f"{path}, line {line}", Passage(passage, first, last), size=len(passage), notes=notes)

    with text.open_text(path, encoding) as file:
        while True:
            more = file.read(128 * PASSAGE_SIZE)
            pending, at = pending + more, 0
            # Until the file ends, stay far enough from the end of `pending` that no cut depends on what follows.
            while len(pending) - at > (64 * PASSAGE_SIZE if more else 0):
                if options.documents == "line" and first and (blank := _BLANK_LINES.match(pending, at)):
                    line, at = line + blank.group().count("\n"), blank.end()
                    continue
                end = after = cut_point(pending, at)
                last = end == len(pending)
                match = separator.search(pending, at, end + PASSAGE_SIZE) if separator else None
                if match and match.start() <= end:
                    (end, after), last = match.span(), True
                passage = pending[at:end]
                if passage.strip() or not (first and last):
                    yield row(passage.removesuffix("\n") if separator and last else passage, last)
                line, first, at = line + pending.count("\n", at, after), last, after
            pending = pending[at:]
            if not more:
                return
