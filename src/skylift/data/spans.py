"""Tokenising a text, and finding which tokens hold given spans of its characters."""

import copy
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import tokenizers

from skylift.data.word_cache import WordCache, splits_at_words
from skylift.errors import RowError

Span = tuple[int, int]  # start and end, the end not included

# A tokenizer takes up to 200 bytes of memory for each byte of text, and aborts the process if it cannot have them.
MAX_CHAT_BYTES = 4 * 2**20
TOO_LONG = (
    f"the chat is longer than the limit of {MAX_CHAT_BYTES:,} bytes, about a million tokens. "
    "Split it, or look for an unclosed quote."
)
_CACHE_AFTER = 2**18  # characters. For less text, examining the tokenizer would take longer than the cache saves.


class SpanTokenizer:
    """A tokenizer that adds no special tokens, and neither pads nor truncates."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = backend = copy.deepcopy(tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None  # it also trims offsets
        self._words: WordCache | None = None
        self._characters = 0  # so far
        # Tracking offsets slows a tokenizer. A byte-level one needs none: each token has a fixed width.
        self._widths = None
        if isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            widths = {id: len(token) for token, id in backend.get_vocab().items()}
            widths |= {id: len(token.content.encode()) for id, token in backend.get_added_tokens_decoder().items()}
            self._widths = np.zeros(max(widths) + 1, dtype=np.int64)
            self._widths[list(widths)] = list(widths.values())

    def ids(self, text: str) -> list[int]:
        before, self._characters = self._characters, self._characters + len(text)
        if before < _CACHE_AFTER <= self._characters and splits_at_words(self._backend):
            self._words = WordCache(self._backend)
        return self._words.ids(text) if self._words else self._backend.encode_batch_fast([text])[0].ids

    def locate(self, text: str, spans: list[Span]) -> tuple[np.ndarray, list[Span], bool]:
        """The ids, and for each span of characters the span of the tokens that overlap it. The spans are in order.

        The last value is whether a span starts inside a token, which then also holds some of the text before it.
        """
        if (size := len(text.encode())) > MAX_CHAT_BYTES:
            raise RowError(TOO_LONG)
        if self._widths is not None:
            ids = np.array(self.ids(text), dtype=np.int32)
            ends = (widths := self._widths[ids]).cumsum()
            if len(ids) and ends[-1] == size:  # otherwise the tokenizer has normalised the text
                sizes = (len(text[start:end].encode()) for start, end in pairwise(chain([0], *spans)))
                return ids, *_overlapping(ends - widths, ends, np.fromiter(accumulate(sizes), np.int64))
        encoding = self._backend.encode(text)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        return np.array(encoding.ids, dtype=np.int32), *_overlapping(starts, ends, np.array(spans, np.int64).ravel())


def _overlapping(starts: np.ndarray, ends: np.ndarray, edges: np.ndarray) -> tuple[list[Span], bool]:
    """`starts` and `ends` are [tokens]. `edges` is [2 * spans]: each span's start and end in turn."""
    first, last = ends.searchsorted(edges[::2], "right"), starts.searchsorted(edges[1::2])
    if (first >= last).any():
        raise RowError("the tokenizer drops the whole answer. Check that it belongs to this model and language.")
    return list(zip(first.tolist(), last.tolist(), strict=True)), bool((starts[first] < edges[::2]).any())
