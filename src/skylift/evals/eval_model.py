"""A model, as an evaluation sees it: tokens to score, and prompts to continue. Every rank gets every result."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from skylift.distributed.world import World
from skylift.monitoring.progress_bar import ProgressBar
from skylift.sampling.base import Request, SamplingParams
from skylift.sampling.local import LocalSampler

T = TypeVar("T")
_TOKENS_AT_ONCE = 2**19  # for each rank, before sharing
_SEAM = 8  # tokens of a prompt that its continuation is decoded after, since a first token loses its space


class Span(NamedTuple):
    """`targets` are scored, as what follows `context`."""

    context: np.ndarray
    targets: np.ndarray

    @property
    def size(self) -> int:
        return len(self.context) + len(self.targets)


class Score(NamedTuple):
    logprob: float
    greedy: bool | None = None  # whether every target was the likeliest token, if that was looked at


@dataclass(frozen=True)
class EvalModel:
    tokenizer: Any
    stop_ids: list[int]
    world: World
    scorer: Callable[[list[Span]], list[Score]]  # all ranks call it together
    generator: Callable[[], LocalSampler]  # likewise

    def score(self, title: str, spans: list[Span]) -> list[Score]:
        """Neighbours run together, so those with a common prefix should be neighbours."""
        sizes = [span.size for span in spans]
        lots = np.cumsum(sizes) // (_TOKENS_AT_ONCE * self.world.size)
        return _in_lots(title, spans, sizes, [0, *(np.flatnonzero(np.diff(lots)) + 1), len(spans)], self.scorer)

    def write(
        self, title: str, prompts: list[np.ndarray], max_new: int, sampling: SamplingParams
    ) -> list[tuple[str, bool]]:
        """Each one's continuation up to its first stop, and whether it came to one."""
        generator = self.generator()
        stop_ids = (*self.stop_ids, *filter(lambda x: x is not None, [self.tokenizer.eos_token_id]))
        sampling = replace(sampling, stop_ids=stop_ids)

        def own(requests: list[Request]) -> list[Any]:
            pairs = zip(requests, generator.generate(requests, sampling), strict=True)
            return [(self._text(request.prompt, x.tokens, sampling), x.stopped) for request, (x,) in pairs]

        # Only prompts that start together share their prefix, so each lot is as many as the generator takes at once.
        cuts = [*range(0, len(prompts), generator.most_samples * self.world.size), len(prompts)]
        requests = [Request(prompt.tolist(), [seed], max_new) for seed, prompt in enumerate(prompts)]
        return _in_lots(title, requests, list(map(len, prompts)), cuts, lambda lot: spread(self.world, own, lot))

    def _text(self, prompt: list[int], tokens: list[int], sampling: SamplingParams) -> str:
        def decoded(ids: list[int]) -> str:
            return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

        seam, tokens = prompt[-_SEAM:], tokens[:-1] if tokens[-1] in sampling.stop_ids else tokens
        text = decoded(seam + tokens)[len(decoded(seam)) :]
        return text[: min((text.index(stop) for stop in sampling.stop_texts if stop in text), default=None)]


def spread(world: World, work: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
    """`work`'s result for each item, which JSON must be able to hold. Each rank does one run of them on its own."""
    start, end = (len(items) * rank // world.size for rank in (world.rank, world.rank + 1))
    with world.long_task():
        results = work(items[start:end]) if end > start else []
    return [result for part in world.all_gather_object(results) for result in part]


def _in_lots(
    title: str, items: list[Any], sizes: list[int], cuts: list[int], work: Callable[[Any], list[T]]
) -> list[T]:
    results: list[T] = []
    with ProgressBar(title, len(cuts) - 1) as bar:
        for end in cuts[1:] if items else ():
            start, began = len(results), time.perf_counter()
            results += work(items[start:end])
            bar.advance(sum(sizes[start:end]), time.perf_counter() - began)
    return results
