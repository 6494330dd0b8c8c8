"""Tokenising word by word through a cache, for tokenizers that are known never to join two words.

Most of a byte-level tokenizer's time goes into its regular expression, which it runs again on every word that it meets.
"""

import json
import re
from itertools import chain
from typing import Any

# A space between two visible ASCII characters. GPT-2's pattern and those below all cut before it, and none looks back
# across a cut.
_WORD_START = re.compile(r" (?=[!-~])(?<=[!-~] )")
_PATTERNS = {
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # Qwen's; and that of Llama 3 and GLM
}
_MOST_WORDS, _LONGEST_WORD = 2**17, 96


def splits_at_words(backend: Any) -> bool:
    """Whether a text's tokens are those of its words, one after another."""
    described = json.loads(backend.to_str())
    model, first = described["model"], described["pre_tokenizer"] or {}
    if model["type"] != "BPE" or model["dropout"]:
        return False
    if described["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return False
    if any(x["rstrip"] or x["single_word"] or _may_hold_a_cut(x["content"]) for x in described["added_tokens"]):
        return False
    *steps, last = [x for x in first.get("pretokenizers", [first]) if x.get("type") != "Digits"] or [{}]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"] or not (steps or last["use_regex"]):
        return False
    known = [{"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated", "invert": False} for x in _PATTERNS]
    return not steps or (len(steps) == 1 and steps[0] in known)


def _may_hold_a_cut(token: str) -> bool:
    return " " in token and not (token.isspace() and len(token) > 1)


class WordCache:
    def __init__(self, backend: Any) -> None:
        """`backend` adds no special tokens, and `splits_at_words`."""
        self._backend, self._known = backend, dict[str, list[int]]()

    def ids(self, text: str) -> list[int]:
        first, *words = _WORD_START.split(text)  # The words have lost their space.
        if len(self._known) > _MOST_WORDS:
            self._known.clear()
        known = self._known
        new = list({word for word in words if word not in known})
        opening, *encodings = self._backend.encode_batch_fast([first, *(" " + word for word in new)])
        known.update(zip(new, (x.ids for x in encodings), strict=True))
        ids = [*opening.ids, *chain.from_iterable(map(known.__getitem__, words))]
        for word in new:
            if len(word) > _LONGEST_WORD:
                del known[word]
        return ids
