"""Bringing an image or a video's frames within a range of pixels, in the same way for every family."""

import math
from dataclasses import replace

import numpy as np
from PIL import Image

from skylift.data.media.decode import Clip

PixelRange = tuple[int | None, int | None]  # the least and the most pixels


def image(original: Image.Image, pixels: PixelRange) -> Image.Image:
    """The image at the nearest area within `pixels`, in the same proportions."""
    area = original.width * original.height
    scale = math.sqrt(min(max(area, pixels[0] or 0), pixels[1] or math.inf) / area)
    rounded = math.floor if scale < 1 else math.ceil
    width, height = (max(1, rounded(side * scale)) for side in original.size)
    return original if scale == 1 else original.resize((width, height))


def clip(original: Clip, pixels: PixelRange) -> Clip:
    if not any(pixels):
        return original
    return replace(original, frames=np.stack([np.asarray(image(Image.fromarray(x), pixels)) for x in original.frames]))
