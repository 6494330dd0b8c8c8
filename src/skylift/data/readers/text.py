"""Bytes to text: compression, encoding and line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import pyarrow as pa

from skylift.console import say
from skylift.data.readers.row import MAX_ROW_SIZE
from skylift.errors import SkyliftError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
UNDECODABLE = "the text has bytes that are not valid in its encoding. Repair them, or set --data.encoding."
_BLOCK = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")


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
    with open_bytes(path) as stream:
        block = stream.read(_BLOCK)
        for mark, name in _MARKS.items():
            if block.startswith(mark):
                return name
        if given:
            return given
        if 0 in block[:4] or block[:4096].count(0) > len(block[:4096]) // 16:
            return _detected(path, block[: 2**16], ["utf_16_le", "utf_16_be"], sure=True)
        while block and block.isascii():
            block = stream.read(_BLOCK)
        block += stream.read(4096)
    # The first lines that are not ASCII decide. A few bad bytes among good UTF-8 are damage, not another encoding.
    start = next((match.start() for match in re.finditer(rb"[\x80-\xff]", block)), 0)
    sample = block[max(0, start - 200) : start + 2**16]
    if len(sample) >= 2**16:
        sample = sample[: next((end for end in range(len(sample), 0, -1) if sample[end - 1] < 0x30), len(sample))]
    utf8_errors, gb_errors = _error_rate(sample, "utf-8"), _error_rate(sample, "gb2312")
    if utf8_errors <= min(gb_errors, 0.5):
        return "utf-8"
    if gb_errors < 0.05:  # everyday simplified Chinese, unless it is Western letters that happen to come in pairs
        has_word = re.search(rb"[\xa1-\xfe]{4}", sample)
        return _detected(path, sample, ["gb18030"] if has_word else ["gb18030", "cp1252"], sure=True)
    return _detected(path, sample, ["gb18030", "big5", "cp1252"])


def _error_rate(sample: bytes, encoding: str) -> float:
    """The share of the sample's non-ASCII characters that do not decode."""
    text = sample.decode(encoding, errors="surrogateescape")
    return len(_UNDECODED.findall(text)) / max(1, len(text) - len(text.encode("ascii", errors="ignore")))


def _detected(path: Path, sample: bytes, candidates: list[str], sure: bool = False) -> str:
    """If `sure` that it is one of the candidates, take the best however odd its text looks."""
    options: dict[str, Any] = {"preemptive_behaviour": False, "threshold": 100.0 if sure else 0.2}
    best = charset_normalizer.from_bytes(sample, cp_isolation=candidates, **options).best()
    if best is None:
        raise SkyliftError(f"{path} is not UTF-8, and its encoding is unclear. Name it with --data.encoding.")
    say(f"{path} is not UTF-8: reading it as {best.encoding}. If that is wrong, set --data.encoding.")
    return best.encoding
