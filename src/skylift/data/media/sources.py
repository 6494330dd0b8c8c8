"""Loading a media item's bytes from a path, a data URI, the row itself, or a URL if the user allows that."""

import base64
import hashlib
import http.client
import re
import unicodedata
import urllib.parse
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skylift.errors import RowError, SkyliftError, first_line
from skylift.types import MediaItem

_MAX_BYTES = 2**31
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class MediaBytes:
    kind: str
    label: str  # for messages
    data: bytes
    path: Path | None = None  # None unless the bytes can be read again from a local file


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def find(kind: str, value: Any, folder: Path, urls: bool) -> MediaBytes:
    """A relative path starts at `folder`."""
    if isinstance(value, dict):  # as the datasets library and OpenAI's API write them
        if isinstance(value.get("data"), str):
            return MediaBytes(kind, f"the embedded {kind}", _decode_data_uri(f";base64,{value['data']}", kind))
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return MediaBytes(kind, f"the embedded {kind}", value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise RowError(f"the {kind} is {str(value)[:40]!r}. Give a path, a data URI or its bytes.")
    value = value.strip()
    if value.startswith("data:"):
        return MediaBytes(kind, f"the {kind} in the data URI", _decode_data_uri(value, kind))
    if re.match("https?://", value, re.IGNORECASE):
        return MediaBytes(kind, f"the {kind} {value}", _download(value, kind, urls))
    name = urllib.parse.unquote(value[7:]) if value.startswith("file://") else value
    path = (folder / name).absolute()
    try:
        path = next(filter(Path.is_file, ((folder / x).absolute() for x in _spellings(name))), path)
        if not path.is_file():
            raise RowError(f"the {kind} {path} does not exist. Paths are relative to the data file.")
        if path.stat().st_size > _MAX_BYTES:
            raise RowError(f"the {kind} {path} is larger than {_MAX_BYTES >> 30} GiB. Cut it.")
        return MediaBytes(kind, f"the {kind} {path}", path.read_bytes(), path)
    except OSError as error:
        raise RowError(f"the {kind} {name[:200]} cannot be read: {error.strerror}.") from None


def _spellings(name: str) -> Iterator[str]:
    """Windows writes backslashes, and macOS stores an accent apart from its letter."""
    for spelling in (name, name.replace("\\", "/")):
        yield from (spelling, unicodedata.normalize("NFC", spelling), unicodedata.normalize("NFD", spelling))


def _decode_data_uri(uri: str, kind: str) -> bytes:
    head, _, body = uri.partition(",")
    try:
        return base64.b64decode(body) if head.endswith(";base64") else urllib.parse.unquote_to_bytes(body)
    except ValueError:
        raise RowError(f"the {kind}'s data is not whole base64. Encode it again.") from None


def _download(url: str, kind: str, allowed: bool) -> bytes:
    if not allowed:
        raise RowError(f"the {kind} is a URL, {url[:200]}. If you trust the file's hosts, add --media.urls true.")
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply:
            data = reply.read(_MAX_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RowError(f"the {kind} {url[:200]} cannot be fetched: {first_line(error)}.") from None
    if len(data) > _MAX_BYTES:
        raise RowError(f"the {kind} {url[:200]} is larger than {_MAX_BYTES >> 30} GiB. Cut it.")
    return data


def read(item: MediaItem) -> bytes:
    """The item's bytes. Fails if its file has changed since it was tokenised."""
    if isinstance(item.source, bytes):
        return item.source
    data = item.source.read_bytes() if item.source.is_file() else b""
    if digest(data) != item.digest:
        raise SkyliftError(f"{item.source} has changed or gone since the data was tokenised. Put it back.")
    return data
