"""Bytes to text: compression, encoding and line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import chardet
import pyarrow as pa

from skylift.console import say
from skylift.data.readers.row import MAX_ROW_SIZE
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
_BLOCK = 1 << 20
# With every encoding as a candidate, chardet often takes a few words of GBK for Korean, and Latin text for a DOS page.
_DETECTED = ("utf-16-le", "utf-16-be", "gb18030", "big5", "cp1252", "cp932")


def open_bytes(path: Path) -> Any:
    return pa.input_stream(str(path), compression=COMPRESSIONS.get(path.suffix.lower()), buffer_size=_BLOCK)


def open_text(path: Path, encoding: str) -> IO[str]:
    """Bytes that do not decode become lone surrogates, so that the row that holds them is the one reported."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, errors="surrogateescape")


def lines(file: IO[str]) -> Iterator[str]:
    """Like iterating over `file`, but a line past the limit is cut just past it, and never held whole."""
    while line := file.readline(MAX_ROW_SIZE + 1):
        yield line
        while len(line) > MAX_ROW_SIZE and not line.endswith("\n"):
            line = file.readline(MAX_ROW_SIZE + 1)


def encoding_of(path: Path, given: str | None) -> str:
    """The encoding that a byte-order mark or the user names, else UTF-8 if the file is that, else chardet's choice."""
    with open_bytes(path) as stream:
        block = stream.read(_BLOCK)
        if declared := next((name for mark, name in _BYTE_ORDER_MARKS.items() if block.startswith(mark)), given):
            return declared
        is_wide = 0 in block[:4] or block[:4096].count(0) > len(block[:4096]) // 16  # UTF-16 is often valid UTF-8 too
        while block and block.isascii() and not is_wide:  # ASCII says nothing of the encoding
            block = stream.read(_BLOCK)
        block += stream.read(4096)
    non_ascii = None if is_wide else re.search(rb"[\x80-\xff]", block)
    start = max(0, non_ascii.start() - 200) if non_ascii else 0
    sample = block[start : start + 2**16]
    # chardet cannot report damaged UTF-8: after one bad byte it names another encoding, and the whole file is garbled.
    # A few words of GBK look like damaged UTF-8 too, but have fewer errors when they are decoded as Chinese.
    if not is_wide and _error_rate(sample, "utf-8") <= min(_error_rate(sample, "gb2312"), 0.5):
        return "utf-8"
    found = chardet.detect(sample, include_encodings=_DETECTED, no_match_encoding=None, compat_names=False)
    # Almost any bytes decode as Windows-1252, but whole words of accented letters are those of another alphabet.
    is_guess = found["encoding"] == "cp1252" and found["confidence"] < 0.02 and re.search(rb"[\xc0-\xff]{4}", sample)
    if is_guess or not found["encoding"]:
        raise SkyliftError(f"{path} is not UTF-8, and its encoding is unclear. Name it with --data.encoding.")
    say(f"{path} is not UTF-8: reading it as {found['encoding']}. If that is wrong, set --data.encoding.")
    return found["encoding"]


def _error_rate(sample: bytes, encoding: str) -> float:
    """The share of the sample's non-ASCII characters that do not decode."""
    text = codecs.getincrementaldecoder(encoding)("surrogateescape").decode(sample, final=len(sample) < 2**16)
    return len(re.findall("[\udc80-\udcff]", text)) / max(1, len(text) - len(text.encode("ascii", errors="ignore")))
