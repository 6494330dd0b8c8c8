"""Tokens in, tokens out."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from skylift.config import RlConfig
from skylift.types import MediaItem


@dataclass(frozen=True)
class SamplingParams:
    """Log-probabilities are those of the whole vocabulary at this temperature, before top-k and top-p cut it."""

    temperature: float = 1.0  # 0 takes the likeliest token, and gives log-probabilities at 1
    top_k: int = 0
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop_texts: tuple[str, ...] = ()

    @classmethod
    def of(cls, options: RlConfig, stop_ids: list[int]) -> "SamplingParams":
        return cls(options.temperature, options.top_k, options.top_p, tuple(dict.fromkeys(stop_ids)), options.stop)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seeds: list[int]  # one for each sample, which is all that its randomness depends on
    max_new: int
    routed: int = 0  # for how many of the samples to record the experts that were chosen
    media: tuple[MediaItem, ...] = ()


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # through the stop token or stop text, if it came to one
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False  # and not cut off
    routes: np.ndarray | None = None  # [prompt and tokens but the last, layers with experts, k]

    def add(self, token: int, logprob: float, sampling: SamplingParams, tokenizer: Any) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.stopped = token in sampling.stop_ids
        for text in () if self.stopped else sampling.stop_texts:
            self.stopped |= text in tokenizer.decode(self.tokens[-len(text.encode()) - 1 :])


class SamplerBackend(Protocol):
    def generate(self, requests: list[Request], sampling: SamplingParams) -> list[list[Completion]]: ...

    def load(self, weights: Any) -> None:
        """Take new weights, in the form that this kind of generator is published. Nothing cached outlives this."""
