"""Putting each medium's tokens in the place of its placeholder."""

from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import numpy as np

from skylift.data.media import sources
from skylift.data.media.markers import Named
from skylift.data.media.processor import Processor
from skylift.errors import RowError
from skylift.types import MediaItem

_REMEMBERED = 4096


class Expander:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._seen: OrderedDict[tuple[str, str], np.ndarray] = OrderedDict()  # neighbouring rows often share one

    def media(self, named: list[Named], folder: Path) -> list[MediaItem]:
        result = []
        for kind, value in named:
            found = sources.find(kind, value, folder, self.processor.options.urls)
            key = kind, sources.digest(found.data)
            if key not in self._seen:
                self._seen[key] = self.processor.tokens(found)
            result.append(MediaItem(*key, found.path or found.data, 0, self._seen[key]))
            if len(self._seen) > _REMEMBERED:
                self._seen.popitem(last=False)
        return result

    def expanded(
        self, tokens: np.ndarray, mask: np.ndarray, media: list[MediaItem]
    ) -> tuple[np.ndarray, np.ndarray, list[MediaItem]]:
        """A text that ends at an early turn has only the first of the row's `media`. Theirs are never supervised."""
        placeholders = [self.processor.placeholder(medium.kind) for medium in media]
        places = np.flatnonzero(np.isin(tokens, placeholders))
        if tokens[places].tolist() != placeholders[: len(places)]:
            raise RowError("the row quotes the model's own placeholder for media. Use <image>, <video> or <audio>.")
        widths = np.ones(len(tokens), dtype=int)
        for place, medium in zip(places, media, strict=False):
            before, after = self.processor.swallowed[medium.kind]
            around = slice(place - len(before), place + 1 + len(after))
            if tokens[around].tolist() != [*before, tokens[place], *after]:
                raise RowError(f"the processor's text for the {medium.kind} runs into the row's. Start a line with it.")
            widths[around], widths[place] = 0, len(medium.tokens)
        starts = (widths.cumsum() - widths)[places]
        placed = [replace(medium, start=int(start)) for medium, start in zip(media, starts, strict=False)]
        tokens, mask = tokens.repeat(widths), mask.repeat(widths)
        for medium in placed:
            tokens[medium.start : medium.end], mask[medium.start : medium.end] = medium.tokens, False
        return tokens, mask, placed
