"""Tokenising a text, and finding which tokens hold given spans of its characters."""

import copy
from typing import Any

import numpy as np
import tokenizers

from skylift.errors import RowError

Span = tuple[int, int]  # start and end, the end not included


class SpanTokenizer:
    """A tokenizer that adds no special tokens, and neither pads nor truncates."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = backend = copy.deepcopy(tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None  # it also trims offsets
        # Tracking offsets slows a tokenizer. A byte-level one needs none: each token has a fixed width.
        self._widths = None
        if isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            widths = {id: len(token) for token, id in backend.get_vocab().items()}
            widths |= {id: len(token.content.encode()) for id, token in backend.get_added_tokens_decoder().items()}
            self._widths = np.zeros(max(widths) + 1, dtype=np.int64)
            self._widths[list(widths)] = list(widths.values())

    def ids(self, text: str) -> list[int]:
        return self._backend.encode_batch_fast([text])[0].ids

    def locate(self, text: str, spans: list[Span]) -> tuple[np.ndarray, list[Span]]:
        """The ids, and for each span of characters the span of the tokens that overlap it."""
        if self._widths is not None:
            ids = np.array(self.ids(text), dtype=np.int32)
            ends = self._widths[ids].cumsum()
            if len(ids) and ends[-1] == len(text.encode()):  # otherwise the tokenizer has normalised the text
                offsets = [(len(text[:start].encode()), len(text[:end].encode()) - 1) for start, end in spans]
                return ids, [(first, last + 1) for first, last in ends.searchsorted(offsets, "right").tolist()]
        encoding = self._backend.encode(text)
        found = [
            (_token_at(encoding, range(start, end)), _token_at(encoding, range(end - 1, start - 1, -1), last=True) + 1)
            for start, end in spans
        ]
        return np.array(encoding.ids, dtype=np.int32), found


def _token_at(encoding: Any, characters: range, last: bool = False) -> int:
    """The first, or last, token of the first of `characters` that the tokenizer kept."""
    for character in characters:
        if (token := encoding.char_to_token(character)) is not None:
            while last and token + 1 < len(encoding) and encoding.token_to_chars(token + 1)[0] <= character:
                token += 1
            return token
    raise RowError("the tokenizer drops the whole answer. Check that it belongs to this model and language.")
