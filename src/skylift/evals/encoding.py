"""Text to the tokens that are scored, cut as lm-eval cuts them. `length` is the most that the model is given."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skylift.console import warn
from skylift.errors import SkyliftError
from skylift.evals.eval_model import Span

_TAIL = 128  # characters of a context that can decide how its continuation is split
_AT_ONCE = 256


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    length: int

    def encode(self, texts: list[str], special: bool = True) -> list[np.ndarray]:
        lots = (texts[start : start + _AT_ONCE] for start in range(0, len(texts), _AT_ONCE))
        encoded = (self.tokenizer(lot, add_special_tokens=special, verbose=False)["input_ids"] for lot in lots)
        return [np.array(ids, dtype=np.int32) for lot in encoded for ids in lot]

    def opening(self) -> np.ndarray:
        """What a document's first token follows."""
        own = [x for x in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if x is not None]
        if not (tokens := self.tokenizer.encode("") or own[:1]):
            raise SkyliftError("this tokenizer has no token to start a text with. Give it a bos_token or an eos_token.")
        return np.array(tokens, dtype=np.int32)

    def spans(self, pairs: list[tuple[str, str]]) -> list[Span]:
        """For each (context, continuation). Space at the end of a context counts as the continuation's."""
        pairs = [(kept := context.rstrip(), context[len(kept) :] + rest) for context, rest in pairs]
        contexts = self._each([context for context, _ in pairs], True) | {"": self.opening()}
        tails = self._each([text[-_TAIL:] + end for text, rest in pairs for end in ("", rest)], False)
        spans = []
        for context, rest in pairs:
            targets = tails[context[-_TAIL:] + rest][len(tails[context[-_TAIL:]]) :]
            targets = targets if len(targets) else self.encode([rest], False)[0]  # it has merged into the context
            if not 0 < len(targets) <= self.length:
                raise SkyliftError(f"the choice {rest[:40]!r} has {len(targets)} tokens, and 1 to {self.length} fit.")
            spans.append(Span(contexts[context], targets))
        cut = {id(span.context) for span in spans if span.size > self.length + 1}
        self._tell(len(cut), len({id(span.context) for span in spans}))
        return [Span(x.context[len(x.targets) - self.length - 1 :], x.targets) for x in spans]

    def prompts(self, texts: list[str], max_new: int) -> list[np.ndarray]:
        if (room := self.length - max_new) < 1:
            raise SkyliftError(
                f"{max_new} new tokens leave no room for a prompt within {self.length}. "
                "Lower --max-new-tokens, or raise --max-length."
            )
        prompts = [tokens if len(tokens) else self.opening() for tokens in self.encode(texts)]
        self._tell(sum(len(prompt) > room for prompt in prompts), len(prompts))
        return [prompt[-room:] for prompt in prompts]

    def windows(self, opening: np.ndarray, text: np.ndarray) -> list[Span]:
        """Every token of `text` is a target once. The last window reaches back, so that it is as long as the others."""
        tokens = np.concatenate([opening, text])
        ends = [end for end in (*range(self.length + 1, len(tokens), self.length), len(tokens)) if end > len(opening)]
        starts = zip([len(opening), *ends], ends, strict=False)
        return [Span(tokens[max(0, end - self.length - 1) : start], tokens[start:end]) for start, end in starts]

    def _each(self, texts: list[str], special: bool) -> dict[str, np.ndarray]:
        distinct = list(dict.fromkeys(texts))
        return dict(zip(distinct, self.encode(distinct, special), strict=True))

    def _tell(self, cut: int, count: int) -> None:
        if cut:
            warn(f"{cut:,} of {count:,} prompts do not fit in {self.length:,} tokens, and lose their beginning.")
