"""The calls that an agent makes in one episode, and how they become sequences to train on."""

import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from skylift.data.rows import shapes
from skylift.data.rows.messages import without_media
from skylift.models.load import seed_for
from skylift.rl.episode import Episode
from skylift.sampling.base import Request, SamplingParams
from skylift.sampling.server.callers import Caller
from skylift.sampling.server.prompts import Exchange, Prompt
from skylift.sampling.server.protocol import ApiError
from skylift.types import prefix_keys

_DISTRIBUTION = ("temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty", "logit_bias")


class AgentCalls(Caller):
    """The server's thread makes the calls, and the run reads the result once the episode's key no longer works."""

    takes_any_model_name = True
    may_echo = False

    def __init__(
        self,
        seed: int,
        sampling: SamplingParams,
        max_new: int,
        max_calls: int,
        routed: bool,
        ignored: Callable[..., None],
    ) -> None:
        """`ignored` is told of each field of a request that the run's options override."""
        self._seed, self._sampling, self._ignored = seed, sampling, ignored
        self._max_new, self._max_calls, self._routed = max_new, max_calls, routed
        self.exchanges: list[Exchange] = []
        self._choices: list[Any] = []
        self._repeats, self._open, self._idle_since = Counter[int](), 0, time.monotonic()
        self.limit_reached = False

    @property
    def idle_seconds(self) -> float:
        """For how long the agent has not been waiting for the model."""
        return 0.0 if self._open else time.monotonic() - self._idle_since

    @contextmanager
    def calling(self) -> Iterator[None]:
        if self._repeats.total() >= self._max_calls:  # before the clock is touched, so that retrying is being idle
            self.limit_reached = True
            raise ApiError(400, f"The episode has made its {self._max_calls} calls. Raise --rl.max-calls.")
        before, self._open = self._repeats.total(), self._open + 1
        try:
            yield
        finally:
            self._open -= 1
            if self._repeats.total() > before:  # A refused request is no progress either.
                self._idle_since = time.monotonic()

    def sampling(self, asked: SamplingParams, body: Any) -> SamplingParams:
        """The loss needs the samples of the run's own distribution, and a group needs samples that differ."""
        for name in body.model_fields_set:
            if name == "seed" or (name in _DISTRIBUTION and getattr(asked, name) != getattr(self._sampling, name)):
                self._ignored(name)
        stop_texts = (*asked.stop_texts, *self._sampling.stop_texts)
        return replace(self._sampling, stop_texts=stop_texts, top_logprobs=asked.top_logprobs)

    def request(self, prompt: Prompt, body: Any, max_new: int | None, room: int) -> Request:
        """A seed depends on the prompt and not on the order of the calls, which an agent may make at the same time."""
        name = zlib.crc32(np.array(prompt.tokens, "<i4").tobytes())
        seeds = [seed_for(self._seed, f"{name}/{self._repeats[name] + number}") for number in range(body.n)]
        self._repeats[name] += body.n
        return Request(
            prompt.tokens, seeds, min(max_new or room, room, self._max_new), body.n * self._routed, prompt.media
        )

    def answered(self, choices: list[Any]) -> None:
        self._choices += choices
        self.exchanges += [choice.exchange() for choice in choices]

    def fill(self, episode: Episode, row: dict[str, Any]) -> None:
        """A call that goes on exactly where another ended extends its sequence. Any other starts a new one."""
        choices, sequences, homes = list(self._choices), list[Episode](), {}
        if not choices:
            episode.fault = episode.fault or "the agent made no call to the model at base_url"
            return
        for choice in sorted(choices, key=lambda x: (len(x.prompt.tokens), x.prompt.tokens, x.completion.tokens)):
            prompt, keys = choice.prompt, _keys(choice.prompt.tokens, choice.prompt.media)
            starts = [x for x in sequences if keys.startswith(_keys(x.prompt + x.tokens, x.media))]
            if not starts:
                sequences += (starts := [Episode(episode.group, prompt.tokens, has_own_media=True)])
            sequence = max(starts, key=lambda x: len(x.prompt + x.tokens))
            sequence.add_context(prompt.tokens[len(sequence.prompt + sequence.tokens) :])
            sequence.add_completion(choice.completion)
            sequence.media = prompt.media
            homes[choice] = sequence
        last = homes[choices[-1]]
        for name in ("prompt", "tokens", "sampled", "logprobs", "routes", "media"):
            setattr(episode, name, getattr(last, name))
        episode.branches = [x for x in sequences if x is not last]
        episode.stopped = all(choice.completion.stopped for choice in choices)
        episode.longest_call = max(len(choice.completion.tokens) for choice in choices)
        self._describe(episode, row, choices[0].prompt, self.exchanges[len(choices) - 1])

    def _describe(self, episode: Episode, row: dict[str, Any], first: Prompt, last: Exchange) -> None:
        """For rewards and for people: the first request is the prompt, and the last tells what followed."""
        turns = first.messages or [{"role": "user", "content": first.text}]
        goes_on = last.prompt.messages[: len(turns)] == turns
        reply: dict[str, Any] = {"role": "assistant", "content": last.reply.content}
        reply |= {"tool_calls": last.reply.tool_calls} if last.reply.tool_calls else {}
        episode.turns = [*without_media(last.prompt.messages[len(turns) :] if goes_on else []), reply]
        truth = next((row[name] for name in shapes.TRUTHS if row.get(name) is not None), None)
        episode.row = {"prompt": turns, "as_chat": True, "columns": row, "truth": truth, "media": first.media}


def _keys(tokens: list[int], media: Any) -> bytes:
    return prefix_keys(np.array(tokens, np.int64), media).tobytes()
