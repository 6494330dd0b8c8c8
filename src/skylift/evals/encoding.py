"""Tokenising benchmark text, with the same splits and left truncation as lm-eval."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skylift.console import warn
from skylift.errors import SkyliftError
from skylift.evals.eval_model import Span

_TAIL = 128  # At most this many characters of a context can affect how its continuation is tokenised.
_BATCH_SIZE = 256


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    length: int  # The most tokens that the model is given at once.

    def encode(self, texts: list[str], special: bool = True) -> list[np.ndarray]:
        batches = (texts[start : start + _BATCH_SIZE] for start in range(0, len(texts), _BATCH_SIZE))
        encoded = (self.tokenizer(batch, add_special_tokens=special, verbose=False)["input_ids"] for batch in batches)
        return [np.array(ids, dtype=np.int32) for batch in encoded for ids in batch]

    def start_tokens(self) -> np.ndarray:
        """The context of a document's first token: what the tokenizer puts before a text, or else BOS or EOS."""
        special = [x for x in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if x is not None]
        if not (tokens := self.tokenizer.encode("") or special[:1]):
            raise SkyliftError("this tokenizer has no token to start a text with. Give it a bos_token or an eos_token.")
        return np.array(tokens, dtype=np.int32)

    def spans(self, pairs: list[tuple[str, str]]) -> list[Span]:
        """Encode (context, continuation) pairs. Whitespace at the end of a context moves to its continuation."""
        pairs = [(kept := context.rstrip(), context[len(kept) :] + rest) for context, rest in pairs]
        contexts = self._encode_distinct([context for context, _ in pairs], True) | {"": self.start_tokens()}
        tails = self._encode_distinct([text[-_TAIL:] + end for text, rest in pairs for end in ("", rest)], False)
        spans = []
        for context, rest in pairs:
            targets = tails[context[-_TAIL:] + rest][len(tails[context[-_TAIL:]]) :]
            targets = targets if len(targets) else self.encode([rest], False)[0]  # It has merged into the context.
            if not 0 < len(targets) <= self.length:
                raise SkyliftError(f"the choice {rest[:40]!r} has {len(targets)} tokens, and 1 to {self.length} fit.")
            spans.append(Span(contexts[context], targets))
        cut = {id(span.context) for span in spans if span.size > self.length + 1}
        self._warn_truncated(len(cut), len({id(span.context) for span in spans}))
        return [Span(x.context[len(x.targets) - self.length - 1 :], x.targets) for x in spans]

    def prompts(self, texts: list[str], max_new: int) -> list[np.ndarray]:
        if (room := self.length - max_new) < 1:
            raise SkyliftError(
                f"{max_new} new tokens leave no room for a prompt within {self.length}. "
                "Lower --max-new-tokens, or raise --max-length."
            )
        prompts = [tokens if len(tokens) else self.start_tokens() for tokens in self.encode(texts)]
        self._warn_truncated(sum(len(prompt) > room for prompt in prompts), len(prompts))
        return [prompt[-room:] for prompt in prompts]

    def windows(self, prefix: np.ndarray, text: np.ndarray) -> list[Span]:
        """Make each token of `text` a target once. The last window takes more context, to be as long as the others."""
        tokens = np.concatenate([prefix, text])
        ends = [end for end in (*range(self.length + 1, len(tokens), self.length), len(tokens)) if end > len(prefix)]
        starts = zip([len(prefix), *ends], ends, strict=False)
        return [Span(tokens[max(0, end - self.length - 1) : start], tokens[start:end]) for start, end in starts]

    def _encode_distinct(self, texts: list[str], special: bool) -> dict[str, np.ndarray]:
        distinct = list(dict.fromkeys(texts))
        return dict(zip(distinct, self.encode(distinct, special), strict=True))

    def _warn_truncated(self, cut: int, count: int) -> None:
        if cut:
            warn(f"{cut:,} of {count:,} prompts do not fit in {self.length:,} tokens, and lose their beginning.")
