"""A greedy answer of the server, beside the model's own log-probs for the same tokens."""

from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from skylift.tools.verify.client import Reply
from skylift.tools.verify.reference import Reference

NEAR_TIE = 1.0  # nats. Quantisation can swap two tokens that are closer than this.


@dataclass(frozen=True)
class Answer:
    name: str
    reply: Reply
    prompt: list[int]  # the server's own where it shows them, so that a wrong template does not spoil this comparison
    tokens: list[int]
    top: list[dict[int, float]]  # the server's log-probs, for each token; empty if it gives none
    table: np.ndarray  # [tokens + 1, vocabulary] the model's log-probs
    is_whole: bool  # whether `tokens` go on to the answer's end

    @classmethod
    def of(cls, reference: Reference, name: str, prompt: list[int], reply: Reply) -> "Answer":
        readable = reply.text.partition("\ufffd")[0]  # Nothing tells which bytes that character stands for.
        given = reply.tokens or _retokenised(reference, prompt, readable)
        tokens = [x for x in takewhile(lambda x: x is not None, map(reference.id_of, given)) if x is not None]
        top = [
            {number: x for token, x in each.items() if (number := reference.id_of(token)) is not None}
            for each in reply.top[: len(tokens)]
        ]
        is_all_text = readable == reply.text and bool(readable or (reply.completion_count or 0) <= 1)
        is_whole = len(tokens) == len(given) and bool(reply.tokens or is_all_text)
        return cls(name, reply, prompt, tokens, top, reference.logprobs(prompt, tokens), is_whole)

    def regrets(self, table: np.ndarray) -> np.ndarray:
        """[tokens] how far each is below the likeliest token there, in nats."""
        return table[:-1].max(axis=1) - table[np.arange(len(self.tokens)), self.tokens]

    def gap(self, table: np.ndarray) -> float:
        """The mean distance of the server's log-probs from `table`, in nats a token; without them, the mean regret.

        At each position it is a mean over the server's likeliest tokens, weighted by their probability.
        """
        gaps = []
        for row, theirs in zip(table, self.top, strict=False):
            if theirs:
                ours, served = row[list(theirs)], np.array(list(theirs.values()))
                gaps.append(np.average(np.abs(ours - served), weights=np.exp(ours) + np.exp(served) + 1e-30))
        return float(np.mean(gaps or self.regrets(table)))


def _retokenised(reference: Reference, prompt: list[int], text: str) -> list[int]:
    """`text` is tokenised after the prompt's last token, since some tokenizers treat the start of a text specially."""
    last = reference.decode(prompt[-1:])
    before, both, alone = (reference.tokenizer.encode(x, add_special_tokens=False) for x in (last, last + text, text))
    return both[len(before) :] if both[: len(before)] == before else alone
