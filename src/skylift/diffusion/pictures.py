"""Rows of a prompt with its images or videos."""

import mimetypes
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image

from skylift.config import DataConfig, DiffusionConfig, MediaConfig
from skylift.console import warn
from skylift.data import tally
from skylift.data.dataset import InMemoryRows
from skylift.data.locate import locate
from skylift.data.media import decode, sources
from skylift.data.media.sources import MediaBytes
from skylift.data.origin import ROWS, Origin
from skylift.data.preprocess import CACHE_VERSION
from skylift.data.readers import read_rows, warn_of_notes
from skylift.data.readers.row import Passage, Row
from skylift.data.rows import columns
from skylift.data.rows.fields import Fields, is_filled
from skylift.data.rows.prompts import media_lists, take_media
from skylift.data.rows.values import as_text
from skylift.diffusion.conditioning import SourceEncoder
from skylift.diffusion.frames import DEFAULT_FPS, Framing, Sources, as_pixels, bucket, fitted
from skylift.diffusion.vae import Sizes
from skylift.errors import RowError, SkyliftError
from skylift.files import checksum, fingerprint

View = Literal["pictures", "pairs", "prompts"]
_SOURCE_IMAGES, _SOURCE_VIDEOS, _PAIR = (
    ("source_images", "source_image"),
    ("source_video", "mask_video"),
    ("chosen", "rejected"),
)


@dataclass(frozen=True)
class Picture:
    """A row. Its digests name entries of the cache of latents, and are empty for what the row does not have."""

    prompt: str
    digest: str = ""  # of its image or video, or of the chosen one of a pair
    rejected: str = ""
    source: str = ""  # of all that it is made from
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # of a prompt, for rewards

    @property
    def digests(self) -> list[str]:
        return list(filter(None, (self.digest, self.rejected, self.source)))


@dataclass(frozen=True)
class Decoded:
    framing: Framing
    pixels: list[torch.Tensor]  # [3, frames, height, width] of the picture, or of both of a pair
    sound: torch.Tensor | None  # [2, samples]
    sources: Sources


@dataclass(frozen=True)
class _Files:
    targets: list[MediaBytes]
    images: list[MediaBytes]  # a video among them gives its first frame
    videos: dict[str, MediaBytes]  # by their column

    def all(self) -> list[MediaBytes]:
        return [*self.targets, *self.images, *self.videos.values()]


def check_columns(mapping: dict[str, str]) -> None:
    columns.check_mapping({name: own for name, own in mapping.items() if name not in _SOURCE_IMAGES + _SOURCE_VIDEOS})


def rows(entry: str | InMemoryRows, options: DataConfig, training: bool = True, quiet: bool = False) -> Iterator[Row]:
    """`training` picks a folder's split. `quiet` is for a second pass, which would repeat the warnings."""
    if isinstance(entry, InMemoryRows):
        return islice(entry.read(), options.max_rows)
    found = locate(entry, options, training)
    if found.is_prepared:
        raise SkyliftError(f"{entry} holds tokens. Diffusion takes the files themselves.")
    for note in () if quiet else found.notes:
        warn(f"{entry}: {note}")
    files = ((file, read_rows(file, options)) for file in found.files)
    return islice(
        (row for file, own in files for row in (own if quiet else warn_of_notes(file, own))), options.max_rows
    )


def _fields(row: Row, options: DataConfig) -> dict[str, Any]:
    if row.problem:
        raise RowError(row.problem)
    return {"text": row.value.text} if isinstance(row.value, Passage) else columns.renamed(row.value, options.columns)


def _prompt_column(values: dict[str, Any]) -> str:
    if name := next((name for name in ("prompt", "caption", "text") if values.get(name) is not None), ""):
        return name
    raise RowError("the row has no prompt, caption or text. Map yours with --data.columns prompt=YOURS.")


@contextmanager
def _naming(file: MediaBytes) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise RowError(f"{file.label} {error}") from None


@dataclass(frozen=True)
class PictureReader:
    data: DataConfig
    media: MediaConfig
    diffusion: DiffusionConfig
    sizes: Sizes
    source: SourceEncoder | None
    view: View = "pictures"

    def read(
        self,
        source: Iterator[Row],
        bad: Callable[[str], None],
        wanted: Callable[[Picture], bool],
        unused: Counter[str] | None = None,
    ) -> Iterator[tuple[Picture, Decoded | None]]:
        """Each row's picture and, if it is `wanted`, its pixels. `bad` is told of each row that is left out.

        `unused` gets the number of rows for each filled column that is not read.
        """
        for row in source:
            try:
                values = _fields(row, self.data)
                files = self._find(values, row.folder)
                picture = self._picture(values, files)
                decoded = self._decode(files) if wanted(picture) else None
            except RowError as error:
                if self.data.on_error == "stop":
                    raise SkyliftError(
                        f"{row.place}: {error} (--data.on-error skip goes on without such rows.)"
                    ) from None
                bad(f"{row.place}: {error}")
            else:
                if unused is not None:
                    tally.count(unused, self._unused_columns(row))
                yield picture, decoded

    def manifest(self, entry: str | InMemoryRows, pictures: list[Picture]) -> dict[str, Any]:
        """What a run needs to know of where `pictures` came from. A store's manifest has the same key."""
        if isinstance(entry, InMemoryRows):
            files = {ROWS: entry.checksum()}
        else:
            files = {str(file.absolute()): checksum(file) for file in locate(entry, self.data).files}

        def media_files() -> list[Path]:
            paths = []
            for row in rows(entry, self.data, quiet=True):
                with suppress(RowError):
                    paths += [file.path for file in self._find(_fields(row, self.data), row.folder).all()]
            return list(filter(None, paths))

        settings = fingerprint([self.data.columns, self.data.encoding, self.data.on_error])
        media = fingerprint(sorted({digest for picture in pictures for digest in picture.digests}))
        return {"origin": Origin(CACHE_VERSION, files, settings, media, media_files)}

    def _unused_columns(self, row: Row) -> set[str]:
        """The rewards get all of a prompt's columns."""
        if isinstance(row.value, Passage) or self.view == "prompts":
            return set()
        own = Fields(row.value, columns.standard_keys(row.value, self.data.columns)[0])
        own.take(_prompt_column(_fields(row, self.data)))
        if self.view == "pictures":
            take_media(own)
        if self.source:
            own.take(*_SOURCE_IMAGES)
        for name in _PAIR * (self.view == "pairs") + _SOURCE_VIDEOS * bool(self.source and self.source.takes_videos):
            own.take(name)
        return own.unused()

    def _find(self, values: dict[str, Any], folder: Path) -> _Files:
        def find(kind: str, value: Any) -> MediaBytes:
            return sources.find(kind, value, folder, self.media.urls)

        targets = [] if self.view == "prompts" else [find(*x) for x in self._targets(values)]
        if not self.source:
            return _Files(targets, [], {})
        named = media_lists({name.removeprefix("source_"): values.get(name) for name in _SOURCE_IMAGES})
        images = [find("image", value) for value in named.get("image", [])]
        if self.source.is_first_frame and not images:
            images = targets[:1] or [find(*x) for x in self._media(values)[:1]]
        least, most = self.source.least, self.source.most
        if not least <= len(images) <= most:
            takes = f"{least} to {most}" if most > least else least
            raise RowError(
                f"the row has {len(images)} source images, and this model takes {takes}. "
                "Give them in source_image, or map yours with --data.columns source_image=YOURS."
            )
        videos = (name for name in _SOURCE_VIDEOS if self.source.takes_videos and is_filled(values.get(name)))
        files = _Files(targets, images, {name: find("video", values[name]) for name in videos})
        if list(files.videos) == ["mask_video"]:
            raise RowError("the row has a mask_video and no source_video. Give the video that it masks.")
        return files

    def _media(self, values: dict[str, Any]) -> list[tuple[str, Any]]:
        return [(kind, value) for kind, own in media_lists(values).items() for value in own]

    def _targets(self, values: dict[str, Any]) -> list[tuple[str, Any]]:
        """The kind and the value of what the model is to draw."""
        if self.view == "pairs":
            if missing := [name for name in _PAIR if not is_filled(values.get(name))]:
                raise RowError(
                    f"the row has no {missing[0]} picture. Map yours with --data.columns {missing[0]}=YOURS."
                )
            return [(self._kind_of(values[name]), values[name]) for name in _PAIR]
        named, kinds = self._media(values), ("image", "video")[: 1 + self.sizes.video]
        if len(named) != 1 or named[0][0] not in kinds:
            has = " and ".join(kind for kind, _ in named[:3]) or "no media"
            raise RowError(f"the row has {has}, and this model takes one {' or '.join(kinds)}. Give it that.")
        return named

    def _kind_of(self, value: Any) -> str:
        """For a column that does not say. A video model takes an image if its name shows it to be one."""
        name = value.get("path") if isinstance(value, dict) else value
        guess = (mimetypes.guess_type(name)[0] or "") if isinstance(name, str) else ""
        return "image" if not self.sizes.video or (guess.startswith("image/") and guess != "image/gif") else "video"

    def _picture(self, values: dict[str, Any], files: _Files) -> Picture:
        """A digest covers all that decides an entry's pixels. Both of a pair have one size, as a video's sources do."""
        name, targets = _prompt_column(values), [sources.digest(file.data) for file in files.targets]
        if len(targets) == 2:
            targets = [fingerprint([role, *targets]) for role in _PAIR]
        source = ""
        if files.images or (self.source and self.source.takes_videos):
            videos = {column: sources.digest(file.data) for column, file in files.videos.items()}
            source = fingerprint([[sources.digest(x.data) for x in files.images], videos, targets * self.sizes.video])
        digest, rejected, *_ = *targets, "", ""
        others = {key: x for key, x in values.items() if key != name} if self.view == "prompts" else {}
        return Picture(as_text(values[name], name), digest, rejected, source, others)

    def _frames(self, file: MediaBytes, most: int) -> tuple[list[Image.Image], float]:
        """Its first frames, and their rate."""
        interval = self.diffusion.frame_interval
        with _naming(file):
            if file.kind == "image":
                return [decode.decode_image(file.data, self.media.limit)], DEFAULT_FPS
            clip = decode.decode_video(file.data, self.media.limit, None, (most - 1) * interval + 1)
        return list(map(Image.fromarray, clip.frames[::interval])), clip.fps / interval

    def _bucket(self, size: tuple[int, int]) -> tuple[int, int]:
        return bucket(*(size if self.diffusion.buckets else (1, 1)), self.diffusion.resolution, self.sizes.step)

    def _decode(self, files: _Files) -> Decoded:
        """The size is that of the picture or, if it is still to be drawn, of its source."""
        most, source = self.diffusion.frames, self.source
        targets = [self._frames(file, most) for file in files.targets]
        videos = {name: self._frames(file, most) for name, file in files.videos.items()}
        images = [self._frames(file, 1)[0][0] for file in files.images]
        clips = [*targets, *videos.values()]
        count = self.sizes.whole_frames(min((len(frames) for frames, _ in clips), default=most))
        if source and source.is_first_frame and count == 1:
            raise RowError(f"a video needs at least {1 + self.sizes.frame_step} frames to start from its first.")
        first = clips[0][0][0] if clips else images[0] if images and not (source and source.takes_videos) else None
        size = self._bucket(first.size if first else (1, 1))
        framing = Framing(first.size if first else size, size, count, clips[0][1] if clips else DEFAULT_FPS)
        images = source.fit(images, size, [self._bucket(image.size) for image in images]) if source else []
        control, mask = (fitted(videos[name][0][:count], size) if name in videos else None for name in _SOURCE_VIDEOS)
        pixels = [as_pixels(fitted(frames[:count], size)) for frames, _ in targets]
        return Decoded(framing, pixels, self._sound(files.targets, framing), Sources(images, control, mask))

    def _sound(self, targets: list[MediaBytes], framing: Framing) -> torch.Tensor | None:
        if not self.sizes.sample_rate or [file.kind for file in targets] != ["video"]:
            return None
        with _naming(targets[0]):
            sound = decode.decode_sound_track(targets[0].data, self.sizes.sample_rate, framing.frames / framing.fps)
        return None if sound is None else torch.from_numpy(sound)
