"""Bytes to text: compression, encoding and line ends."""

import codecs
import io
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import chardet
import pyarrow as pa

from skylift.console import say
from skylift.data.readers.row import MAX_BLANK_BYTES, MAX_ROW_SIZE, TOO_BLANK
from skylift.errors import SkyliftError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
UNDECODABLE = "the text has bytes that are not valid in its encoding. Repair them, or set --data.encoding."
_TEXT_LIKE = (b"%PDF-", b"\x28\xb5\x2f\xfd")  # a PDF, or a small zstd file, may be mostly text
_BLOCK = 1 << 20
_SAMPLE = 1 << 16
_SEARCHED_BLOCKS = 256  # a file that is ASCII for this long is taken for UTF-8
# The encodings that Windows and spreadsheets save in. With every candidate, a few words often pass for a DOS page.
_ONE_BYTE = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "koi8-r")
_CANDIDATES = ("utf-16-le", "utf-16-be", "gb18030", "big5", "cp932", "euc-jp", "cp949", *_ONE_BYTE)


class Encoding(NamedTuple):
    name: str
    notes: tuple[str, ...] = ()  # for each row if the encoding was detected, so that cached tokens say so too


class _Bytes(io.RawIOBase):
    """A file's decompressed bytes. It reads ahead through white space, to refuse too much before any is parsed."""

    def __init__(self, path: Path) -> None:
        self._path, self._blocks = path, deque[memoryview]()
        self._allowance = MAX_BLANK_BYTES
        self._stream = pa.input_stream(pa.OSFile(os.fsencode(path)), COMPRESSIONS.get(path.suffix.lower()))

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._blocks:
            self._read_ahead()
        block = self._blocks.popleft()
        count = min(len(target), len(block))
        target[:count] = block[:count]
        if count < len(block):
            self._blocks.appendleft(block[count:])
        return count

    def _read_ahead(self) -> None:
        while True:
            block = self._stream.read(_BLOCK)
            self._blocks.append(memoryview(block))
            filled = len(block.translate(None, b" \t\r\n\0"))
            if filled >= len(block) // 50:
                self._allowance += filled // 16
                return
            self._allowance -= len(block)
            if self._allowance < 0:
                raise SkyliftError(f"{self._path}: {TOO_BLANK}")

    def close(self) -> None:
        if hasattr(self, "_stream"):  # opening it may have failed
            self._stream.close()
        super().close()


def open_bytes(path: Path) -> IO[bytes]:
    return io.BufferedReader(_Bytes(path), _SAMPLE)


@contextmanager
def open_text(path: Path, encoding: Encoding, newline: str | None = None) -> Iterator[IO[str]]:
    """Bytes that do not decode become lone surrogates, so that the row that holds them is the one reported."""
    with io.TextIOWrapper(open_bytes(path), encoding.name, "surrogateescape", newline) as file:
        yield file


def lines(file: IO[str]) -> Iterator[str]:
    """Like iterating over `file`, but a line past the limit is cut just past it, and never held whole."""
    while line := file.readline(MAX_ROW_SIZE + 1):
        yield line
        while len(line) > MAX_ROW_SIZE and not line.endswith("\n"):
            line = file.readline(MAX_ROW_SIZE + 1)


def encoding_of(path: Path, given: str | None) -> Encoding:
    """What a byte-order mark or the user names, else UTF-8 if the file is that, else chardet's choice.

    A binary file is refused, whatever the user names.
    """
    with open_bytes(path) as stream:
        block = stream.read(_BLOCK)
        if marked := next((name for mark, name in _BYTE_ORDER_MARKS.items() if block.startswith(mark)), None):
            return Encoding(marked)
        if given and codecs.lookup(given).name.startswith(("utf-16", "utf-32")):
            return Encoding(given)
        # UTF-16 and some binary files are valid UTF-8 too.
        is_raw = 0 in block[:4] or block[:4096].count(0) > len(block[:4096]) // 16 or block.startswith(_TEXT_LIKE)
        sample = block[:_SAMPLE] if is_raw else _non_ascii_words(block, stream, 0 if given else _SEARCHED_BLOCKS)
    # chardet cannot report damaged UTF-8: after one bad byte it names another encoding, and the whole file is garbled.
    # A few words of GBK look like damaged UTF-8 too, but have fewer errors when they are decoded as Chinese.
    if not is_raw and _error_rate(sample, "utf-8") <= min(_error_rate(sample, "gb2312"), 0.5):
        return Encoding(given or "utf-8")
    found = chardet.detect(sample, include_encodings=_CANDIDATES, no_match_encoding=None, compat_names=False)
    name, content = found["encoding"] or "", found["mime_type"]
    if (not name and found["confidence"]) or (is_raw and not name.startswith("utf-16")):
        raise SkyliftError(
            f"{path} is a binary file{f' ({content})' if not name and content else ''}, and its ending is that of "
            "a text file. Give it back its own ending, or export its rows as CSV or JSONL. "
            "If it is UTF-16 or UTF-32, name that with --data.encoding."
        )
    if given:
        return Encoding(given)
    # Almost any bytes decode in a one-byte code page, but whole words that fit no language are in another encoding.
    if not name or (found["confidence"] < 0.02 and name in _ONE_BYTE and re.search(rb"[\x80-\xff]{6}", sample)):
        raise SkyliftError(f"{path} is not UTF-8, and its encoding is unclear. Name it with --data.encoding.")
    say(f"{path} is not UTF-8: reading it as {name}.")
    return Encoding(name, (f"the text is not UTF-8, and is read as {name}. If that is wrong, set --data.encoding.",))


def _non_ascii_words(block: bytes, stream: IO[bytes], further_blocks: int) -> bytes:
    """The file's first bytes, and its first words that are not ASCII. Among much English, chardet would miss those."""
    opening = block[:32] if block[:32].isascii() else b""
    for _ in range(further_blocks):
        if not block or not block.isascii():
            break
        block = stream.read(_BLOCK)
    if block.isascii():
        return b""
    start = max(0, len(block) - len(block.lstrip(bytes(range(128)))) - 32)
    first, *words = (block[start:] + stream.read(4096))[: 4 * _SAMPLE].replace(b"\x1b", b" ").split()
    distinct = dict.fromkeys([opening, first, *(word for word in words if not word.isascii())])
    return b" ".join(distinct).lstrip()[:_SAMPLE]


def _error_rate(sample: bytes, encoding: str) -> float:
    """The share of the sample's non-ASCII characters that do not decode."""
    text = codecs.getincrementaldecoder(encoding)("surrogateescape").decode(sample, final=len(sample) < _SAMPLE)
    return len(re.findall("[\udc80-\udcff]", text)) / max(1, len(text) - len(text.encode("ascii", errors="ignore")))
