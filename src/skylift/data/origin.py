"""Where a run's tokens came from, so that a resume can tell other files from the same files read in another way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skylift.data.store import MANIFEST, VERSION
from skylift.errors import SkyliftError
from skylift.files import fingerprint, read_versioned

ROWS = "<rows in memory>"  # in the place of a path


@dataclass(frozen=True)
class Origin:
    """What one part of the data was made from. An open part's manifest has it as "origin", unless it came prepared."""

    reading: int  # the version of the code that reads rows
    files: dict[str, str]  # the checksum of each, by its path
    settings: str  # a fingerprint of the tokenizer and of the options for reading
    media: str | None  # a fingerprint of the images, videos and sounds that the rows name
    media_files: Callable[[], list[Path]] = list
    first_release_store: Path | None = None  # where the cache has these files as the first release read them


def describe(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """What a run records of the parts of its data, given their manifests."""
    origins = _origins(parts)
    return {
        "prepared": [[part["content"], part.get("tokens_checksum")] for part in parts if "origin" not in part],
        "reading": max((origin.reading for origin in origins), default=None),
        "files": {path: value for origin in origins for path, value in origin.files.items()},
        "settings": [origin.settings for origin in origins],
        "media": [origin.media for origin in origins],
    }


def change(recorded: dict[str, Any], parts: list[dict[str, Any]], since: float) -> str | None:
    """For data whose tokens differ from the run's: what has changed, or None if it is only how the files are read.

    `since` is when `recorded` was written. A later release may read other files of a folder, and more of a row's media.
    """
    now = describe(parts)
    same_release = recorded["reading"] == now["reading"]
    if not now["files"] or recorded["prepared"] != now["prepared"]:
        return "its tokens differ"
    for path, value in recorded["files"].items():
        if now["files"].get(path, value) != value:
            return "the rows differ" if path == ROWS else f"{path} was edited"
        if path not in now["files"] and (same_release or not Path(path).exists()):
            return f"{path} is gone"
    for path in now["files"]:
        if path not in recorded["files"] and (same_release or path == ROWS or newer([Path(path)], since)):
            return f"{path} is new"
    if recorded["media"] != now["media"] and (same_release or newer(_media_files(parts), since)):
        return "an image, video or sound differs"
    if same_release and (recorded["settings"], list(recorded["files"])) != (now["settings"], list(now["files"])):
        return "it is read with another tokenizer, template or order"
    return None


def unrecorded_change(
    content: str, parts: list[dict[str, Any]], entries: list[Path], tokenizer_files: list[Path], since: float
) -> str | None:
    """`change` for a run of the first release, which recorded only `content`, the fingerprint of its tokens.

    That release's cache, keyed by the files' checksums, settles the question. Without it, the files' times must do.
    """
    origins = _origins(parts)
    if not origins:
        return "its tokens differ"
    files = [Path(path) for origin in origins for path in origin.files if path != ROWS]
    then = [_content(x["origin"].first_release_store) if "origin" in x else x["content"] for x in parts]
    if all(then):
        if fingerprint(then) != content:
            return "its rows differ"
        suspects = _media_files(parts)
    else:
        # If the cache has the run's tokens under another key, those came from other files or from more of them.
        store = origins[0].first_release_store
        was_cached = store and any(fingerprint([_content(x)]) == content for x in store.parent.iterdir())
        # An older file that was moved into place keeps its modification time, but not its status change time.
        if was_cached and files == entries and (not files or any(file.stat().st_ctime > since for file in files)):
            return "its rows differ"
        # A folder's time shows that a file was taken from it. That of a pattern's folder may move for any reason.
        folders = [x for file in files for x in file.parents if any(map(x.is_relative_to, entries))]
        folders += [file.parent for file in files if was_cached and file not in entries]
        suspects = [*files, *entries, *folders, *tokenizer_files, *_media_files(parts)]
    if modified := newer(suspects, since):
        return f"{modified[0]} is newer than run.json; if it was only copied, touch run.json"
    return None


def newer(files: Iterable[Path], since: float) -> list[Path]:
    return [file for file in files if file.exists() and file.stat().st_mtime > since]


def _origins(parts: list[dict[str, Any]]) -> list[Origin]:
    return [part["origin"] for part in parts if "origin" in part]


def _media_files(parts: list[dict[str, Any]]) -> list[Path]:
    return [file for origin in _origins(parts) for file in origin.media_files()]


def _content(store: Path | None) -> str | None:
    """The fingerprint of a cached store's tokens, if it is there."""
    try:
        return read_versioned(store / MANIFEST, VERSION)["content"] if store else None
    except (KeyError, OSError, SkyliftError, ValueError):
        return None
