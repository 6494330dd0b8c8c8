"""Encoded media, and their places in a run of tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from skylift.data.batching.batch import Put
from skylift.models.towers import Towers
from skylift.types import MediaItem

Path = tuple[tuple[MediaItem, ...], np.ndarray]  # a sequence's media, and where each of its tokens lies in the run


@dataclass(frozen=True)
class Shown:
    """What a language model takes in place of some tokens' embeddings."""

    table: torch.Tensor  # [rows, width for the embedding and for each early layer]
    index: np.ndarray  # [tokens] the row of each, or -1
    width: int
    put: Put

    def inputs(self, body: Any, tokens: torch.Tensor, span: slice, own: Callable[[Any], Any]) -> dict[str, Any]:
        """For `tokens`, which are that `span` of the run. Between layers this rank has only its `own` of them.

        The result depends on the table even if no token does, so that every rank runs the same backward pass.
        """
        index = torch.from_numpy(self.index[span])
        rows = self.put((index >= 0).nonzero()[:, 0])
        embedded = body.get_input_embeddings()(tokens.index_fill(0, rows, 0)[None])  # a placeholder may have no row
        features = self.table[self.put(index[index >= 0]), : self.width]
        inputs: dict[str, Any] = {"inputs_embeds": embedded.index_copy(1, rows, features.to(embedded.dtype)[None])}
        if self.table.shape[1] > self.width:
            index = own(index)
            later = self.table[self.put(index[index >= 0]), self.width :].split(self.width, dim=1)
            inputs |= {"visual_pos_masks": self.put(index >= 0)[None], "deepstack_visual_embeds": list(later)}
        return inputs


@dataclass(frozen=True)
class Features:
    """Of some media, by their names."""

    towers: Towers
    table: torch.Tensor
    starts: dict[str, int]  # each one's first row in the table
    positions: dict[str, np.ndarray]  # as in `Encoded`; of those that the model does not count as it counts text

    def shift(self, media: tuple[MediaItem, ...]) -> float:
        """How far the position of the text after `media` is from its place in the sequence."""
        return sum(self.positions[x.name][0, -1].item() - len(x.tokens) for x in media if x.name in self.positions)

    def positions_of(self, paths: list[Path], plain: np.ndarray) -> np.ndarray:
        """[axes, tokens] for the run, or `plain` if they are the same."""
        own = [self.positions[x.name] for media, _ in paths for x in media if x.name in self.positions]
        if not own:
            return plain
        result = np.tile(plain, (len(own[0]), 1)).astype(np.result_type(plain, *own[:1]))
        for media, path in paths:
            for number, medium in enumerate(media):
                if medium.name in self.positions:
                    first = medium.start + self.shift(media[:number])
                    result[:, path[medium.start : medium.end]] = first + self.positions[medium.name][:, :-1]
                    result[:, path[medium.end :]] = np.arange(medium.end, len(path)) + self.shift(media[: number + 1])
        return result

    def shown(self, paths: list[Path], tokens: int, fed: Any, put: Put) -> Shown:
        """Of the run's `tokens`, this rank is `fed` some."""
        index = np.full(tokens, -1)
        for media, path in paths:
            for medium in media:
                slots = self.towers.slots(medium)
                index[path[medium.start + slots]] = self.starts[medium.name] + np.arange(len(slots))
        return Shown(self.table, index[fed], self.towers.width, put)


def starts_of(towers: Towers, media: list[MediaItem]) -> dict[str, int]:
    """If they lie one after another."""
    ends = np.cumsum([0, *(len(towers.slots(medium)) for medium in media)]).tolist()
    return {medium.name: start for medium, start in zip(media, ends, strict=False)}


def unusual(media: list[MediaItem], positions: list[np.ndarray]) -> dict[str, np.ndarray]:
    return {x.name: own for x, own in zip(media, positions, strict=True) if (own != np.arange(own.shape[1])).any()}
