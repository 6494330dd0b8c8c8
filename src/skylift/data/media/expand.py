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
        pieces: list[tuple[np.ndarray, np.ndarray]] = []  # (tokens, mask)
        at, placed = 0, []
        for index, item in zip(indices.tolist(), media, strict=False):
            before, after = self.processor.replaced_context[item.kind]
            around = slice(index - len(before), index + 1 + len(after))
            if tokens[around].tolist() != [*before, tokens[index], *after]:
                raise RowError(f"the processor's text for the {item.kind} runs into the row's. Start a line with it.")
            self._append(pieces, tokens[at : around.start], mask[at : around.start])
            opening, core, closing = self._without_margins(item.tokens.astype(tokens.dtype))
            self._append(pieces, opening, np.zeros(len(opening), bool))
            placed.append(replace(item, start=sum(len(x) for x, _ in pieces), tokens=core.astype(item.tokens.dtype)))
            pieces += [(x, np.zeros(len(x), bool)) for x in (core, closing) if len(x)]
            at = around.stop
        self._append(pieces, tokens[at:], mask[at:])
        return np.concatenate([x for x, _ in pieces]), np.concatenate([x for _, x in pieces]), placed

    def _without_margins(self, tokens: np.ndarray) -> list[np.ndarray]:
        """Gemma 3's processor writes a blank line before an image and after it. Those are text, and not the item's."""
        start = next(n for n, x in enumerate(tokens) if not self.processor.blank_text(x))
        end = next(n for n in range(len(tokens), 0, -1) if not self.processor.blank_text(tokens[n - 1]))
        return np.split(tokens, [start, end])

    def _append(self, pieces: list[tuple[np.ndarray, np.ndarray]], tokens: np.ndarray, mask: np.ndarray) -> None:
        """Where blank space meets blank space, the tokenizer may have one token for both."""
        if not len(tokens):
            return
        if pieces and self.processor.blank_text(last := pieces[-1][0][-1]) and self.processor.blank_text(tokens[0]):
            joined = np.array(self.processor.joined(last, tokens[0]), tokens.dtype)
            if joined.tolist() != [last, tokens[0]]:
                pieces[-1] = pieces[-1][0][:-1], pieces[-1][1][:-1]
                tokens, mask = np.append(joined, tokens[1:]), np.append(np.zeros(len(joined), bool), mask[1:])
        pieces.append((tokens, mask))
