"""The features of encoded images, video and audio, and how they enter a packed micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from skylift.data.batching.batch import Put
from skylift.models.media_encoders import MediaEncoders
from skylift.ops.forest import Forest
from skylift.types import MediaItem

MediaPath = tuple[tuple[MediaItem, ...], np.ndarray]  # a sequence's media, and each of its tokens' index in the pack


@dataclass(frozen=True)
class MediaEmbeds:
    """The features that replace the embeddings of one micro-batch's placeholder tokens."""

    table: torch.Tensor  # [rows, width * (1 + DeepStack layers)]
    index: np.ndarray  # [tokens] each token's row in the table, or -1 for text
    width: int
    put: Put

    def inputs(self, body: Any, tokens: torch.Tensor, span: slice, local: Callable[[Any], Any]) -> dict[str, Any]:
        """The arguments of `body` for `tokens`, which are `span` of the pack. `local` selects this rank's tokens.

        The result depends on the table even if all the tokens are text, so that every rank runs the same backward pass.
        """
        index = torch.from_numpy(self.index[span])
        rows = self.put((index >= 0).nonzero()[:, 0])
        # A placeholder's id may lie outside the vocabulary.
        embeds = body.get_input_embeddings()(tokens.index_fill(0, rows, 0)[None])
        features = self.table[self.put(index[index >= 0]), : self.width]
        inputs: dict[str, Any] = {"inputs_embeds": embeds.index_copy(1, rows, features.to(embeds.dtype)[None])}
        if self.table.shape[1] > self.width:
            index = local(index)
            deepstack = self.table[self.put(index[index >= 0]), self.width :].split(self.width, dim=1)
            inputs |= {"visual_pos_masks": self.put(index >= 0)[None], "deepstack_visual_embeds": list(deepstack)}
        return inputs


@dataclass(frozen=True)
class MediaFeatures:
    """The features of several media items, in one table. The dicts are keyed by the items' names."""

    media_encoders: MediaEncoders
    table: torch.Tensor  # [rows, width * (1 + DeepStack layers)]
    starts: dict[str, int]  # each item's first row
    positions: dict[str, np.ndarray]  # from `MediaEncoders`, only for items with positions of their own (M-RoPE)

    def position_shift(self, media: tuple[MediaItem, ...]) -> float:
        """For the text that follows `media`: its position id minus its index in the sequence."""
        return sum(self.positions[x.name][0, -1].item() - len(x.tokens) for x in media if x.name in self.positions)

    def pack_positions(self, paths: list[MediaPath], plain: np.ndarray) -> np.ndarray:
        """The pack's position ids [axes, tokens], or `plain` [tokens] if no item has positions of its own."""
        custom = [self.positions[x.name] for media, _ in paths for x in media if x.name in self.positions]
        if not custom:
            return plain
        result = np.tile(plain, (len(custom[0]), 1)).astype(np.result_type(plain, custom[0]))
        for media, path in paths:
            for number, item in enumerate(media):
                if item.name in self.positions:
                    before, after = self.position_shift(media[:number]), self.position_shift(media[: number + 1])
                    result[:, path[item.start : item.end]] = item.start + before + self.positions[item.name][:, :-1]
                    result[:, path[item.end :]] = np.arange(item.end, len(path)) + after
        return result

    def attention_mask(self, paths: list[MediaPath], forest: Forest) -> Forest:
        """`forest` with a bidirectional span for each run of an image's placeholders, if the family has those."""
        spans = set()
        for media, path in paths if self.media_encoders.bidirectional else ():
            for item in media:
                tokens = path[item.start + self.media_encoders.placeholder_offsets(item)]
                runs = np.split(tokens, np.flatnonzero(np.diff(tokens) != 1) + 1)  # Pan and scan gives several crops.
                spans |= {(int(run[0]), int(run[-1]) + 1) for run in runs}
        return forest.with_bidirectional(spans)

    def media_embeds(self, paths: list[MediaPath], tokens: int, local: Any, put: Put) -> MediaEmbeds:
        """For a pack of `tokens` tokens. `local` indexes those that this rank feeds to the model."""
        index = np.full(tokens, -1)
        for media, path in paths:
            for item in media:
                offsets = self.media_encoders.placeholder_offsets(item)
                index[path[item.start + offsets]] = self.starts[item.name] + np.arange(len(offsets))
        return MediaEmbeds(self.table, index[local], self.media_encoders.width, put)


def table_starts(encoders: MediaEncoders, media: list[MediaItem]) -> dict[str, int]:
    """Each item's first row in a table that holds their features in this order."""
    starts = np.cumsum([0, *(len(encoders.placeholder_offsets(item)) for item in media)]).tolist()
    return {item.name: start for item, start in zip(media, starts, strict=False)}


def custom_positions(media: list[MediaItem], positions: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Keep the positions of only those items that do not simply count up as text does."""
    return {item.name: x for item, x in zip(media, positions, strict=True) if (x != np.arange(x.shape[1])).any()}
