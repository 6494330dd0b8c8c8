"""Decoding bytes to an upright 8-bit RGB image, to video frames, or to a waveform.

Each RowError here is a sentence without its subject. The caller puts the name of the media item before it.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from skylift.errors import RowError, first_line, require_extra

# No other decoder is tried: EPS runs Ghostscript, and a playlist makes FFmpeg open the files and hosts that it names.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,flv,asf,gif,ogg,wav,mp3,flac,aac,aiff"
_MAX_SECONDS = 3600  # of one sound; silence compresses to almost nothing
_MAX_CLIP_PIXELS = 2**29  # in all the frames that are taken from one video: 64 frames of 4K


@dataclass(frozen=True)
class Clip:
    frames: np.ndarray  # [frames, height, width, 3]
    indices: list[int]  # of those frames in the whole video
    total: int
    fps: float


def _check_size(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise RowError(f"has {width} x {height} pixels, past the limit of {limit:,}. Shrink it or raise --media.limit.")


def decode_image(data: bytes, limit: int) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns of damaged EXIF, and of sizes, which we limit ourselves
            Image.init()
            image: Image.Image = Image.open(io.BytesIO(data), formats=[x for x in _IMAGE_FORMATS if x in Image.OPEN])
            _check_size(*image.size, limit)
            return _rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise RowError("has more pixels than the limit of what can be decoded. Shrink it.") from None
    except Image.UnidentifiedImageError:
        raise RowError(f"is broken, or is none of {', '.join(_IMAGE_FORMATS)}. Replace it.") from None
    except (EOFError, OSError, SyntaxError, ValueError) as error:
        raise RowError(f"is broken ({first_line(error)}). Replace it.") from None


def as_png(image: Image.Image) -> bytes:
    """A file that `picture` decodes to the same pixels as it would decode the file that `image` came from."""
    file = io.BytesIO()
    try:
        _rgb(ImageOps.exif_transpose(image)).save(file, "PNG", compress_level=1)
    except (EOFError, OSError, SyntaxError, ValueError) as error:
        raise RowError(f"the row's image is broken or closed ({first_line(error)}). Replace it.") from None
    return file.getvalue()


def _rgb(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep values at 255, and shows whatever colour lies under transparency."""
    if image.mode.startswith("I") or image.mode == "F":
        white = 1.0 if image.mode == "F" else 65535.0
        levels = np.nan_to_num(np.asarray(image, dtype=np.float32)) * (255 / white)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(data: bytes, kind: str) -> Iterator[tuple[Any, Any]]:
    require_extra("av", f"Reading {kind}", "video")
    import av

    try:
        with av.open(io.BytesIO(data), options={"format_whitelist": _CONTAINERS}) as container:
            if not (streams := getattr(container.streams, kind)):
                raise RowError(f"has no {kind} track. Replace it.")
            yield container, streams[0]
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise RowError(f"is broken, or in no common format ({reason}). Replace it.") from None


def decode_video(data: bytes, limit: int, fps: float | None, most: int) -> Clip:
    """About `fps` evenly spread frames a second, from 2 to `most` in all. With no `fps`, the first `most` frames."""
    with _opened(data, "video") as (container, stream):
        _check_size(stream.width, stream.height, limit)
        size = stream.width * stream.height
        total, rate = sum(bool(x.size) for x in container.demux(stream)), float(stream.average_rate or 24)
    count = min(max(2, round(total / rate * fps)) if fps else most, most, total)
    if count * size > _MAX_CLIP_PIXELS:
        raise RowError(
            f"has {count * size:,} pixels in {count} frames, past the limit of {_MAX_CLIP_PIXELS:,}. "
            "Shrink it, or take fewer frames."
        )
    wanted, frames = set(np.linspace(0, (total if fps else count) - 1, count).round().astype(int).tolist()), {}
    with _opened(data, "video") as (container, stream):
        for index, frame in enumerate(container.decode(stream)):
            if index in wanted:
                pixels = frame.to_ndarray(format="rgb24", width=stream.width, height=stream.height)
                frames[index] = np.rot90(pixels, round(frame.rotation / 90))
            if len(frames) == count:
                break
        if not frames:
            raise RowError("has no frames. Replace it.")
        return Clip(np.stack(list(frames.values())), list(frames), total, rate)


def decode_audio(data: bytes, rate: int) -> np.ndarray:
    """[samples] the mean of the channels, in fp32, at `rate` samples a second."""
    with _opened(data, "audio") as (container, stream):
        import av

        resampler = av.AudioResampler("fltp", rate=rate)
        parts, samples, stated = [], 0, (container.duration or 0) / av.time_base
        for frame in chain(container.decode(stream), [None]):
            for part in resampler.resample(frame):
                parts.append(part.to_ndarray().mean(axis=0))
                samples += part.samples
            if max(stated, samples / rate) > _MAX_SECONDS:
                raise RowError(f"lasts longer than the limit of {_MAX_SECONDS:,} s. Cut it.")
        if not parts:
            raise RowError("has no sound. Replace it.")
        return np.concatenate(parts)


def decode_sound_track(data: bytes, rate: int, seconds: float) -> np.ndarray | None:
    """[2, samples] the first `seconds` of a video's sound in stereo, or None if it has no sound."""
    with _opened(data, "video") as (container, _):
        import av

        resampler, wanted = av.AudioResampler("fltp", "stereo", rate), round(seconds * rate)
        parts, samples = [], 0
        for frame in chain(container.decode(audio=0), [None]) if container.streams.audio else ():
            for part in resampler.resample(frame):
                parts.append(part.to_ndarray())
                samples += part.samples
            if samples >= wanted:
                break
        return np.concatenate(parts, axis=1)[:, :wanted] if parts else None
