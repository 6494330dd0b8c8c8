"""Cutting a processed video into runs of frames that the vision tower encodes apart, with the same result.

The cut comes after the processor, since that may choose the resolution by the length of the whole video.
"""

from dataclasses import replace

import numpy as np
import torch

from skylift.data.media.processor import MediaBatch
from skylift.models.media_encoders import MediaEncoders

# The tower attends within one step in time of `video_grid_thw`: a frame, or the pair of frames that share a patch.
_BY_TIME_STEP = frozenset(
    "qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen2_5_omni_thinker qwen3_omni_moe_thinker "  # noqa: SIM905
    "glm4v glm4v_moe".split()
)
_BY_CLIP = frozenset({"kimi_k25"})  # It attends within a few frames, which are one row of `video_grid_thw`.
_BY_IMAGE = frozenset({"internvl"})  # Each frame is a row of `pixel_values`.
DIVISIBLE = _BY_TIME_STEP | _BY_CLIP | _BY_IMAGE


class Frames:
    """One video of a `DIVISIBLE` family, as `count` units that its tower keeps apart. Each gives as many features."""

    def __init__(self, encoders: MediaEncoders, video: MediaBatch) -> None:
        (self._item,), self._inputs, self._encoders = video.media, video.inputs, encoders
        self._placeholders = self._item.start + encoders.placeholder_offsets(self._item)
        self._pixels = "pixel_values" if encoders.family in _BY_IMAGE else "pixel_values_videos"
        grid = self._inputs.get("video_grid_thw")
        if grid is None:
            self._patches = np.ones(len(self._inputs[self._pixels]), int)
        elif encoders.family in _BY_CLIP:
            self._patches = grid.prod(dim=1).numpy()
        else:
            self._patches = np.full(int(grid[0, 0]), int(grid[0, 1:].prod()))
        self.count = len(self._patches)
        self.features_each = len(self._placeholders) // self.count

    def without_pixels(self) -> MediaBatch:
        """What the family needs to count the whole video's positions. On this, its forward pass runs no tower."""
        return MediaBatch([self._item], {name: x for name, x in self._inputs.items() if name != self._pixels})

    def cut(self, start: int, end: int) -> MediaBatch:
        """The units `start:end` as a video of their own, with nothing but placeholders between two tokens of text."""
        ids, bounds = self._inputs["input_ids"], np.cumsum([0, *self._patches])
        columns = [0, *self._placeholders[start * self.features_each : end * self.features_each], ids.shape[1] - 1]
        inputs = {name: x[:, columns] for name, x in self._inputs.items() if getattr(x, "shape", None) == ids.shape}
        inputs[self._pixels] = self._inputs[self._pixels][bounds[start] : bounds[end]]
        inputs["position_ids"] = torch.arange(len(columns))[None]  # Given these, the family counts none.
        if self._encoders.family in _BY_CLIP:
            inputs["video_grid_thw"] = self._inputs["video_grid_thw"][start:end]
        elif self._encoders.family in _BY_TIME_STEP:
            inputs["video_grid_thw"] = torch.tensor([[end - start, *self._inputs["video_grid_thw"][0, 1:]]])
        return MediaBatch([replace(self._item, start=1, tokens=inputs["input_ids"][0, 1:-1].numpy())], inputs)
