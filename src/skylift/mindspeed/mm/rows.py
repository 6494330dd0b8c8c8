"""Rewrites the data of MindSpeed-MM's programs as one JSONL file of Skylift's rows, with absolute paths to media."""

import base64
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from skylift.config import DataConfig
from skylift.console import warn
from skylift.data.cache import cache_folder
from skylift.data.locate import locate
from skylift.data.readers import read_rows, warn_of_notes
from skylift.data.readers.row import Row
from skylift.data.rows import columns
from skylift.errors import RowError, SkyliftError
from skylift.files import checksum
from skylift.mindspeed.translation import Rows

VERSION = 1  # of the cache's folder
_IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_CAPTIONS = ("prompt", "cap", "captions", "caption", "text")
_TARGETS = ("path", "media_path", "video", "image", "file_name", "file")
# What else a generator is given, in their names and in Skylift's.
_SOURCES = {"src_video": "source_video", "src_video_mask": "mask_video", "src_ref_images": "source_images"}
_SOURCES |= {"edit_image": "source_images", "source_image": "source_images"}
# What their lists record of a video, and Skylift reads from the video itself.
_MEASURED = re.compile(r"fps|resolution|(sample_)?(num_frames|height|width|frame_index)|start_frame_idx|file")
_SPEECH = re.compile(r"<\|startofspeech\|>!(.*?)<\|endofspeech\|>")  # FunASR
_OCR_ROLES = {"<|User|>": "user", "<|Assistant|>": "assistant"}


def write(rows: Rows, output: Path, options: DataConfig) -> int:
    """The number of rows. `output` appears only when it is complete."""
    count = 0
    with TemporaryDirectory(prefix=".rows-", dir=output.parent) as folder:
        with (partial := Path(folder, "rows.jsonl")).open("w", encoding="ascii") as file:
            for count, value in enumerate(_rewritten(rows, options), 1):  # noqa: B007
                file.write(json.dumps(value, default=_as_text) + "\n")
        if not count:
            raise SkyliftError(f"{', '.join(rows.sources)} holds no rows.")
        partial.replace(output)
    return count


def cached(rows: Rows, options: DataConfig) -> Path:
    """The rows in the cache, under the name of their checksum. Many processes may ask at once."""
    cache = cache_folder(options, f"rows-v{VERSION}")
    with TemporaryDirectory(prefix=".rows-", dir=cache) as folder:
        write(rows, fresh := Path(folder, "rows.jsonl"), options)
        if not (file := cache / f"{checksum(fresh)[:32]}.jsonl").is_file():
            fresh.replace(file)
    return file


def _as_text(value: Any) -> str:
    return f"data:;base64,{base64.b64encode(value).decode()}" if isinstance(value, bytes) else str(value)


def _rewritten(rows: Rows, options: DataConfig) -> Iterator[dict[str, Any]]:
    several_captions = 0
    for source in rows.sources:
        for row, media in _source_rows(source, rows, options):
            try:
                if row.problem:
                    raise RowError(row.problem)
                values, folders = _renamed(row.value, rows.columns), [Path(media).expanduser()] * bool(media)
                folders += [row.folder, Path()]
                if rows.layout == "chats":
                    yield _chat(values, folders)
                else:
                    several_captions += any(isinstance(x := values.get(key), list) and x[1:] != [] for key in _CAPTIONS)
                    yield _picture(values, folders, rows.prompt)
            except RowError as error:
                if options.on_error == "stop":
                    raise SkyliftError(f"{row.place}: {error} (--data.on-error skip goes on without it.)") from None
                warn(f"{row.place} is left out: {error}")
    if several_captions:
        warn(f"{several_captions} rows have several captions. MindSpeed-MM draws one, and Skylift takes the first.")


def _renamed(value: Any, names: dict[str, str]) -> dict[str, Any]:
    return {key: x for key, x in columns.renamed(value, names).items() if x is not None}


def _source_rows(source: str, rows: Rows, options: DataConfig) -> Iterator[tuple[Row, str]]:
    """Each row, with the folder of its media."""
    path, is_pictures = Path(source).expanduser(), rows.layout == "pictures"
    if is_pictures and path.suffix.lower() == ".txt" and path.is_file():
        entries = _listed_sets(path)
    elif is_pictures and path.is_dir() and (listings := sorted(path.rglob("metadata.*")) or [*path.rglob("*.parquet")]):
        entries = [(rows.media, str(file)) for file in sorted(listings)]
    elif is_pictures and path.is_dir():
        yield from ((row, "") for row in _image_folder(path))
        return
    else:
        entries = [(rows.media, source)]
    for media, entry in entries:
        found = locate(entry, options)
        for note in found.notes:
            warn(f"{entry}: {note}")
        for file in found.files:
            yield from ((row, media) for row in warn_of_notes(file, read_rows(file, options, every_column=True)))


def _listed_sets(path: Path) -> list[tuple[str, str]]:
    """data.txt has a line `FOLDER,LIST.json` for each data set."""
    sets = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        folder, _, listing = (part.strip() for part in line.partition(","))
        if line.strip() and not Path(listing).expanduser().is_file():
            raise SkyliftError(f"{path}, line {number}: {listing!r} is not a file. Write FOLDER,LIST.json.")
        sets += [(folder, listing)] if listing else []
    return sets


def _image_folder(folder: Path) -> Iterator[Row]:
    """An image's caption, if it has one, is the .txt file of its name."""
    for image in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in image.relative_to(folder).parts)
        if image.suffix.lower() in _IMAGES and not hidden:
            text = image.with_suffix(".txt")
            caption = text.read_text(encoding="utf-8-sig", errors="replace").strip() if text.is_file() else None
            yield Row(str(image), {"image": str(image.absolute()), "caption": caption})


def _absolute(value: Any, folders: list[Path]) -> Any:
    """A path in the first of `folders` that has the file. One that none has is reported when the row is trained on."""
    if isinstance(value, list):
        return [_absolute(item, folders) for item in value]
    if not isinstance(value, str) or re.match("data:|https?://|file://", value):
        return value
    paths = [os.path.abspath(folder / value.strip().replace("\\", "/")) for folder in folders]  # noqa: PTH100
    return next(filter(os.path.isfile, paths), paths[0])


def _chat(values: dict[str, Any], folders: list[Path]) -> dict[str, Any]:
    for name in ("messages", "conversations"):
        turns = values.get(name)
        if isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
            media: dict[str, list[Any]] = {"images": [], "audios": []}
            values[name] = [_turn(dict(turn), media) for turn in turns]
            values |= {kind: items for kind, items in media.items() if items}
    return {name: _absolute(value, folders) if name in columns.MEDIA else value for name, value in values.items()}


def _turn(turn: dict[str, Any], media: dict[str, list[Any]]) -> dict[str, Any]:
    """DeepSeek-OCR and FunASR name a turn's media in the turn. Those move to `media`."""
    if str(turn.get("role")) in _OCR_ROLES:
        turn["role"] = _OCR_ROLES[turn["role"]]
        images = turn.pop("images", None) or []
        media["images"] += images if isinstance(images, list) else [images]
    if isinstance(text := turn.get("content"), str):
        media["audios"] += _SPEECH.findall(text)
        turn["content"] = _SPEECH.sub("<audio>", text)
    return turn


def _picture(values: dict[str, Any], folders: list[Path], prompt: str) -> dict[str, Any]:
    caption = _take(values, _CAPTIONS)
    caption = prompt or (next(iter(caption), None) if isinstance(caption, list) else caption)
    if caption is None:
        raise RowError(f"it has no caption, in a .txt file or in one of the columns {', '.join(_CAPTIONS)}.")
    if (target := _take(values, _TARGETS)) is None:
        raise RowError(f"it names no image or video, in any of the columns {', '.join(_TARGETS)}.")
    if isinstance(target, str) and target.endswith(".pt"):
        raise RowError("it names only features, which are a pickle. Give the list of videos that they were made from.")
    row = {"prompt": caption}
    if "file_rejected" in values:
        row |= {"chosen": _absolute(target, folders), "rejected": _absolute(values.pop("file_rejected"), folders)}
    else:
        is_video = isinstance(target, str) and not target.strip().lower().endswith(_IMAGES)
        row["video" if is_video else "image"] = _absolute(target, folders)
    row |= {ours: _absolute(x, folders) for theirs, ours in _SOURCES.items() if (x := values.pop(theirs, None))}
    return {name: value for name, value in values.items() if not _MEASURED.fullmatch(name)} | row


def _take(values: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((values.pop(name) for name in names if name in values), None)
