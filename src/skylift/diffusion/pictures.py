"""Rows of a prompt and an image or a video, and those brought to the size of their bucket."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from skylift.config import DataConfig, DiffusionConfig, MediaConfig
from skylift.console import warn
from skylift.data import tally
from skylift.data.dataset import InMemoryRows
from skylift.data.locate import locate
from skylift.data.media import decode, sources
from skylift.data.origin import ROWS, Origin
from skylift.data.preprocess import CACHE_VERSION
from skylift.data.readers import read_rows, warn_of_notes
from skylift.data.readers.row import Passage, Row
from skylift.data.rows import columns
from skylift.data.rows.fields import Fields
from skylift.data.rows.prompts import media_lists, take_media
from skylift.data.rows.values import as_text
from skylift.errors import RowError, SkyliftError
from skylift.files import checksum, fingerprint

_RATIOS = (1 / 2, 9 / 16, 2 / 3, 3 / 4, 1.0, 4 / 3, 3 / 2, 16 / 9, 2.0)


@dataclass(frozen=True)
class Picture:
    prompt: str
    digest: str


@dataclass(frozen=True)
class Sizes:
    """What a pipeline's VAE and patches allow."""

    video: bool
    step: int  # height and width are multiples of this
    frame_step: int  # a video has one frame, and a multiple of this more


def rows(entry: str | InMemoryRows, options: DataConfig, training: bool = True, quiet: bool = False) -> Iterator[Row]:
    """`training` picks a folder's split. `quiet` is for a second pass, which would repeat the warnings."""
    if isinstance(entry, InMemoryRows):
        return entry.read()
    found = locate(entry, options, training)
    if found.is_prepared:
        raise SkyliftError(f"{entry} holds tokens. Diffusion takes the files themselves.")
    if quiet:
        return (row for file in found.files for row in read_rows(file, options))
    for note in found.notes:
        warn(f"{entry}: {note}")
    return (row for file in found.files for row in warn_of_notes(file, read_rows(file, options)))


def fields(row: Row, options: DataConfig) -> dict[str, Any]:
    if row.problem:
        raise RowError(row.problem)
    return {"text": row.value.text} if isinstance(row.value, Passage) else columns.renamed(row.value, options.columns)


def _unused_columns(row: Row, options: DataConfig) -> set[str]:
    if isinstance(row.value, Passage):
        return set()
    own = Fields(row.value, columns.standard_keys(row.value, options.columns)[0])
    own.take(_prompt_column(fields(row, options)))
    take_media(own)
    return own.unused()


def _prompt_column(values: dict[str, Any]) -> str:
    return next((name for name in ("prompt", "caption", "text") if values.get(name) is not None), "")


def prompt_of(values: dict[str, Any]) -> str:
    if not (name := _prompt_column(values)):
        raise RowError("the row has no prompt, caption or text. Map yours with --data.columns prompt=YOURS.")
    return as_text(values[name], name)


def bucket(width: int, height: int, resolution: int, step: int) -> tuple[int, int]:
    ratio = min(_RATIOS, key=lambda ratio: abs(math.log(ratio * height / width)))
    wide, high = (max(step, round(resolution * ratio**power / step) * step) for power in (0.5, -0.5))
    return wide, high


@dataclass(frozen=True)
class PictureReader:
    data: DataConfig
    media: MediaConfig
    diffusion: DiffusionConfig
    sizes: Sizes

    def read(
        self,
        source: Iterator[Row],
        bad: Callable[[str], None],
        wanted: Callable[[str], bool],
        unused: Counter[str] | None = None,
    ) -> Iterator[tuple[Picture, torch.Tensor | None]]:
        """Each row's picture and, if its digest is `wanted`, its pixels. `bad` is told of each row that is left out.

        `unused` gets the number of rows for each filled column that is not read.
        """
        for row in source:
            try:
                values = fields(row, self.data)
                found = self._find(values, row.folder)
                picture = Picture(prompt_of(values), sources.digest(found.data))
                try:
                    pixels = self._pixels(found) if wanted(picture.digest) else None
                except RowError as error:
                    raise RowError(f"{found.label} {error}") from None
            except RowError as error:
                if self.data.on_error == "stop":
                    raise SkyliftError(
                        f"{row.place}: {error} (--data.on-error skip goes on without such rows.)"
                    ) from None
                bad(f"{row.place}: {error}")
            else:
                if unused is not None:
                    tally.count(unused, _unused_columns(row, self.data))
                yield picture, pixels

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
                    paths.append(self._find(fields(row, self.data), row.folder).path)
            return list(filter(None, paths))

        settings = fingerprint([self.data.columns, self.data.encoding, self.data.on_error])
        media = fingerprint(sorted({picture.digest for picture in pictures}))
        return {"origin": Origin(CACHE_VERSION, files, settings, media, media_files)}

    def _find(self, values: dict[str, Any], folder: Path) -> sources.MediaBytes:
        named = [(kind, value) for kind, own in media_lists(values).items() for value in own]
        kinds = ("image", "video")[: 1 + self.sizes.video]
        if len(named) != 1 or named[0][0] not in kinds:
            has = " and ".join(kind for kind, _ in named[:3]) or "no media"
            raise RowError(f"the row has {has}, and this model takes one {' or '.join(kinds)}. Give it that.")
        return sources.find(*named[0], folder, self.media.urls)

    def _pixels(self, found: sources.MediaBytes) -> torch.Tensor:
        """[3, height, width] or for a video model [3, frames, height, width], within [-1, 1]. The edges are cropped."""
        options, limit = self.diffusion, self.media.limit
        if found.kind == "image":
            frames = [decode.decode_image(found.data, limit)]
        else:
            frames = list(map(Image.fromarray, decode.decode_video(found.data, limit, None, options.frames).frames))
            frames = frames[: 1 + (len(frames) - 1) // self.sizes.frame_step * self.sizes.frame_step]
        size = bucket(*(frames[0].size if options.buckets else (1, 1)), options.resolution, self.sizes.step)
        fitted = np.stack([np.asarray(ImageOps.fit(frame, size, Image.Resampling.BICUBIC)) for frame in frames])
        pixels = torch.from_numpy(fitted).permute(3, 0, 1, 2) / 127.5 - 1
        return pixels if self.sizes.video else pixels[:, 0]
