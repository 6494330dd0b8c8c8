"""Expanding each media placeholder to the tokens that the model's processor gives for its item."""

from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import numpy as np

from skylift.data.media import sources
from skylift.data.media.markers import MediaRef
from skylift.data.media.processor import Processor
from skylift.errors import RowError
from skylift.types import MediaItem

_CACHED_ITEMS = 4096


class Expander:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._seen: OrderedDict[tuple[str, str], np.ndarray] = OrderedDict()  # neighbouring rows often share one

    def media(self, refs: list[MediaRef], folder: Path) -> list[MediaItem]:
        result = []
        for kind, value in refs:
            found = sources.find(kind, value, folder, self.processor.options.urls)
            key = kind, sources.digest(found.data)
            if key not in self._seen:
                self._seen[key] = self.processor.tokens(found)
            result.append(MediaItem(*key, found.path or found.data, 0, self._seen[key]))
            if len(self._seen) > _CACHED_ITEMS:
                self._seen.popitem(last=False)
        return result

    def expanded(
        self, tokens: np.ndarray, mask: np.ndarray, media: list[MediaItem]
    ) -> tuple[np.ndarray, np.ndarray, list[MediaItem]]:
        """Return `tokens` and `mask`, both [length], with each item's tokens inserted unsupervised, and the items.

        A text that ends at an early turn holds only the first few of the row's `media`.
        """
        placeholders = [self.processor.placeholder(item.kind) for item in media]
        indices = np.flatnonzero(np.isin(tokens, placeholders))
        if tokens[indices].tolist() != placeholders[: len(indices)]:
            raise RowError("the row quotes the model's own placeholder for media. Use <image>, <video> or <audio>.")
        widths = np.ones(len(tokens), dtype=int)
        for index, item in zip(indices, media, strict=False):
            before, after = self.processor.replaced_context[item.kind]
            around = slice(index - len(before), index + 1 + len(after))
            if tokens[around].tolist() != [*before, tokens[index], *after]:
                raise RowError(f"the processor's text for the {item.kind} runs into the row's. Start a line with it.")
            widths[around], widths[index] = 0, len(item.tokens)
        starts = (widths.cumsum() - widths)[indices]
        placed = [replace(item, start=int(start)) for item, start in zip(media, starts, strict=False)]
        tokens, mask = tokens.repeat(widths), mask.repeat(widths)
        for item in placed:
            tokens[item.start : item.end], mask[item.start : item.end] = item.tokens, False
        return tokens, mask, placed
