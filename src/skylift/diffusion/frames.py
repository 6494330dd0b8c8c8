"""Bringing images and videos to the size of their bucket."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image, ImageOps

DEFAULT_FPS = 24.0  # of a picture that has no rate of its own
_RATIOS = (1 / 2, 9 / 16, 2 / 3, 3 / 4, 1.0, 4 / 3, 3 / 2, 16 / 9, 2.0)


@dataclass(frozen=True)
class Framing:
    """What a picture was before it was resized and cropped, and what it is now. Sizes are (width, height)."""

    original: tuple[int, int]
    size: tuple[int, int]
    frames: int = 1
    fps: float = DEFAULT_FPS


@dataclass(frozen=True)
class Sources:
    """What a picture is made from, besides its prompt."""

    images: list[Image.Image] = field(default_factory=list)  # to edit, to start a video from, or as VACE's references
    video: list[Image.Image] | None = None  # VACE's control video
    mask: list[Image.Image] | None = None  # white where VACE is to generate


def bucket(width: int, height: int, resolution: int, step: int) -> tuple[int, int]:
    ratio = min(_RATIOS, key=lambda ratio: abs(math.log(ratio * height / width)))
    wide, high = (max(step, round(resolution * ratio**power / step) * step) for power in (0.5, -0.5))
    return wide, high


def fitted(frames: Sequence[Image.Image], size: tuple[int, int]) -> list[Image.Image]:
    """Resized to cover `size`, and cropped about the centre."""
    return [ImageOps.fit(frame, size, Image.Resampling.BICUBIC) for frame in frames]


def as_pixels(frames: Sequence[Image.Image]) -> torch.Tensor:
    """[3, frames, height, width] within [-1, 1]."""
    return torch.from_numpy(np.stack([np.asarray(frame) for frame in frames])).permute(3, 0, 1, 2) / 127.5 - 1


def as_frames(pixels: torch.Tensor) -> np.ndarray:
    """The inverse of `as_pixels`: [frames, height, width, 3] bytes."""
    levels = ((pixels.float().nan_to_num() + 1) * 127.5).round().clamp(0, 255)
    return levels.to(torch.uint8).permute(1, 2, 3, 0).contiguous().cpu().numpy()
