"""The interface of every sampler: requests of token ids go in, and completions with log-probabilities come out."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from skylift.config import RlConfig
from skylift.types import MediaItem


@dataclass(frozen=True)
class SamplingParams:
    """The log-probabilities that a sampler returns are taken after the temperature, and before top-k and top-p."""

    temperature: float = 1.0  # 0 means greedy decoding, whose log-probabilities are taken at temperature 1.
    top_k: int = 0
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop_texts: tuple[str, ...] = ()
    # The rest are as in OpenAI's API, and only `skylift serve` sets them.
    top_logprobs: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()

    @classmethod
    def of(cls, options: RlConfig, stop_ids: list[int]) -> "SamplingParams":
        return cls(options.temperature, options.top_k, options.top_p, tuple(dict.fromkeys(stop_ids)), options.stop)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seeds: list[int]  # One for each sample. A sample depends on its seed alone, and not on the rest of the batch.
    max_new: int
    routed: int = 0  # The first `routed` samples also return the experts that each token was routed to.
    media: tuple[MediaItem, ...] = ()


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # They include the stop token or stop text, if there was one.
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False  # False if it was cut off at the length limit.
    routes: np.ndarray | None = None  # [prompt and completion tokens - 1, MoE layers, top k]
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)  # for each token, if they are asked for

    def add(self, token: int, logprob: float, sampling: SamplingParams, tokenizer: Any) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.stopped = token in sampling.stop_ids
        for text in () if self.stopped else sampling.stop_texts:
            self.stopped |= text in tokenizer.decode(self.tokens[-len(text.encode()) - 1 :])


@dataclass(eq=False)
class Job:
    """A request in an engine. The callbacks run on the engine's thread, and any thread may set `cancelled`."""

    request: Request
    sampling: SamplingParams
    on_token: Callable[[Completion], None] = lambda _: None  # An engine that gets whole answers never calls it.
    on_done: Callable[[], None] = lambda: None
    cancelled: bool = False
    cached_tokens: int = 0  # how many of the prompt's came from the prefix cache
    scored_prompt: Completion | None = None  # If it is given, the local sampler fills it with the prompt's log-probs.

    def __post_init__(self) -> None:
        self.completions = [Completion() for _ in self.request.seeds]
        self.unfinished = len(self.completions)


class Engine(Protocol):
    """Takes jobs at any time, and works on them in steps. Only one thread may call it."""

    @property
    def busy(self) -> bool: ...

    def add(self, job: Job) -> None: ...

    def step(self) -> None: ...

    def may_close(self, is_done: bool) -> bool:
        """Called before each step with whether this rank will add no more jobs. True once no rank needs the engine."""


class SamplerBackend(Protocol):
    def generate(self, requests: list[Request], sampling: SamplingParams) -> list[list[Completion]]: ...

    def session(self, with_routes: bool = False) -> AbstractContextManager[Engine]:
        """For requests that follow from the answers to earlier ones, whose common prefixes are then cached."""

    def load(self, weights: Any) -> None:
        """Take new weights and drop every cache. The local sampler takes named tensors, and the others a folder."""
