"""The model as a benchmark sees it: it scores continuations and generates text. Every rank gets every result."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from skylift.distributed.world import World
from skylift.monitoring.progress_bar import ProgressBar
from skylift.region import even_spans
from skylift.sampling.base import Request, SamplingParams
from skylift.sampling.local import LocalSampler

_CHUNK_TOKENS = 2**19  # What each rank scores between updates of the progress bar, before prefix sharing.
_DECODE_CONTEXT = 8  # A completion is decoded after this many prompt tokens, or its first token would lose its space.


class Span(NamedTuple):
    """A log-likelihood request: the tokens `targets` are scored as the continuation of `context`."""

    context: np.ndarray
    targets: np.ndarray

    @property
    def size(self) -> int:
        return len(self.context) + len(self.targets)


class Score(NamedTuple):
    logprob: float
    correct: int | None = None  # How many targets were the likeliest token, or None if that was not computed.


@dataclass(frozen=True)
class EvalModel:
    tokenizer: Any
    stop_ids: list[int]
    world: World
    # Both may run collectives, so all ranks call them together.
    scorer: Callable[[list[Span]], list[Score]]
    sampler: Callable[[], LocalSampler]
    thought_ids: frozenset[int] = frozenset()  # A completion with one of these keeps its special tokens, to be graded.

    def score(self, title: str, spans: list[Span]) -> list[Score]:
        """Adjacent spans are batched together, so those with a common prefix should be adjacent."""
        sizes = [span.size for span in spans]
        chunk_numbers = np.cumsum(sizes) // (_CHUNK_TOKENS * self.world.size)
        return _in_chunks(title, self.scorer, spans, sizes, [0, *(np.flatnonzero(np.diff(chunk_numbers)) + 1)])

    def generate(self, title: str, prompts: list[np.ndarray], max_new: int, sampling: SamplingParams) -> list[Any]:
        """Return a pair for each prompt: its completion up to the first stop, and whether it reached one."""
        sampler, eos = self.sampler(), self.tokenizer.eos_token_id
        sampling = replace(sampling, stop_ids=(*self.stop_ids, *([] if eos is None else [eos])))

        def on_this_rank(requests: list[Request]) -> list[Any]:
            pairs = zip(requests, sampler.generate(requests, sampling), strict=True)
            return [(self._decode(request.prompt, x.tokens, sampling), x.stopped) for request, (x,) in pairs]

        # Prompts share their prefix only if they are prefilled together, so a chunk is one full batch on each rank.
        starts = list(range(0, len(prompts), sampler.max_batch_size * self.world.size))
        requests = [Request(prompt.tolist(), [seed], max_new) for seed, prompt in enumerate(prompts)]
        sizes = list(map(len, prompts))
        return _in_chunks(title, lambda chunk: map_over_ranks(self.world, on_this_rank, chunk), requests, sizes, starts)

    def _decode(self, prompt: list[int], tokens: list[int], sampling: SamplingParams) -> str:
        options = {"skip_special_tokens": self.thought_ids.isdisjoint(tokens), "clean_up_tokenization_spaces": False}
        context, tokens = prompt[-_DECODE_CONTEXT:], tokens[:-1] if tokens[-1] in sampling.stop_ids else tokens
        text = self.tokenizer.decode(context + tokens, **options)[len(self.tokenizer.decode(context, **options)) :]
        return text[: min((text.index(stop) for stop in sampling.stop_texts if stop in text), default=None)]


def map_over_ranks(world: World, function: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
    """Run `function` on this rank's slice of `items`, and all-gather its results, which must be JSON values."""
    own = [items[index] for index in even_spans(len(items), world.size)[world.rank]]
    with world.long_task():
        results = function(own) if own else []
    return [result for part in world.all_gather_object(results) for result in part]


def _in_chunks(title: str, function: Any, items: list[Any], tokens: list[int], starts: list[int]) -> list[Any]:
    """Run `function` on the chunks of `items` that begin at `starts`, under a progress bar."""
    results = []
    with ProgressBar(title, len(starts)) as bar:
        for start, end in pairwise([*starts, len(items)]) if items else ():
            began = time.perf_counter()
            results += function(items[start:end])
            bar.advance(sum(tokens[start:end]), time.perf_counter() - began)
    return results
