"""From prompts to episodes: one turn, or several with tools between them. Sampled tokens are never tokenised again."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skylift.config import RlConfig
from skylift.models.load import seed_for
from skylift.rl.episode import Episode
from skylift.rl.tools import Tools, calls_in
from skylift.sampling.base import Completion, Request, SamplerBackend, SamplingParams
from skylift.types import Sequence


@dataclass(frozen=True)
class EpisodeRunner:
    backend: SamplerBackend
    tokenizer: Any
    tools: Tools | None
    options: RlConfig
    max_length: int
    seed: int

    def run_episodes(self, prompts: dict[int, Sequence], samples: int, sampling: SamplingParams) -> list[list[Episode]]:
        """`prompts` are keyed by their position in the stream, which with the run's seed decides their randomness."""
        groups = [
            [Episode(position, x.tokens.tolist(), media=x.media) for _ in range(samples)]
            for position, x in prompts.items()
        ]
        # The episodes of each request, with their numbers in their group. At first a group shares its prompt.
        active = [list(enumerate(group)) for group in groups]
        for turn in range(self.options.max_turns if self.tools else 1):
            requests = [self._request(members, turn, prompts[members[0][1].group]) for members in active]
            answers = self.backend.generate(requests, sampling)
            answered = [pair for members in active for pair in members]
            for (_, episode), completion in zip(answered, (x for group in answers for x in group), strict=True):
                self._add(episode, completion, sampling)
            if not self.tools or turn + 1 == self.options.max_turns:
                break
            active = [[pair] for pair in self._after_tools(self.tools, answered, sampling)]
        return groups

    def _room(self, episode: Episode) -> int:
        return min(self.options.max_new_tokens, self.max_length - len(episode.prompt)) - len(episode.tokens)

    def _request(self, members: list[tuple[int, Episode]], turn: int, prompt: Sequence) -> Request:
        number, first = members[0]
        seeds = [seed_for(self.seed, f"{episode.group}/{number}/{turn}") for number, episode in members]
        # One sample of a group is enough to log how far the routing differs.
        routed = len(members) if self.options.replay_routing else int(number == 0)
        return Request(first.prompt + first.tokens, seeds, self._room(first), routed, prompt.media)

    def _add(self, episode: Episode, completion: Completion, sampling: SamplingParams) -> None:
        episode.tokens += completion.tokens
        episode.sampled += [1] * len(completion.tokens)
        episode.logprobs += completion.logprobs
        episode.stopped = completion.stopped
        if completion.routes is not None:  # earlier turns were sampled under the routes that they had then
            earlier = completion.routes[:0] if episode.routes is None else episode.routes
            episode.routes = np.concatenate([earlier, completion.routes[len(earlier) :]])
        spoken = completion.tokens[: -1 if completion.tokens[-1] in sampling.stop_ids else None]
        episode.turns.append({"role": "assistant", "content": self.tokenizer.decode(spoken)})

    def _after_tools(self, tools: Tools, answered: list[tuple[int, Episode]], sampling: SamplingParams) -> list[Any]:
        """Those that called a tool and have room to go on."""
        ended = [pair for pair in answered if pair[1].tokens[-1] in sampling.stop_ids]
        calling = [(pair, calls) for pair in ended if (calls := calls_in(pair[1].turns[-1]["content"]))]
        active = []
        for ((number, episode), calls), results in zip(calling, tools.run([x for _, x in calling]), strict=True):
            tokens = tools.tokens(results, episode.tokens[-1])
            episode.stopped = False
            if len(tokens) < self._room(episode):
                episode.tokens += tokens
                episode.sampled += [0] * len(tokens)
                for (name, _), result in zip(calls, results, strict=True):
                    episode.turns.append({"role": "tool", "name": name, "content": result})
                active.append((number, episode))
        return active
