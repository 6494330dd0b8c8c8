"""From prompts to episodes: one turn, or several with tools between them. Sampled tokens are never tokenised again."""

from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

from skylift.config import RlConfig
from skylift.models.load import seed_for
from skylift.rl.episode import Episode
from skylift.rl.tools import ToolTurns
from skylift.sampling.base import Completion, Request, SamplerBackend, SamplingParams
from skylift.types import Sequence


@dataclass(eq=False)
class _Playing:
    episode: Episode
    number: int  # in its group
    budget: int  # how many more tokens it may sample before it is carried over


def new_episodes(prompts: dict[int, Sequence], samples: int) -> list[list[Episode]]:
    """`prompts` are keyed by their position in the stream, which with the run's seed decides their randomness."""
    return [[Episode(key, x.tokens.tolist(), media=x.media) for _ in range(samples)] for key, x in prompts.items()]


@dataclass(frozen=True)
class EpisodeRunner:
    backend: SamplerBackend
    tokenizer: Any
    tools: ToolTurns | None
    options: RlConfig
    max_length: int
    seed: int

    def run_episodes(self, prompts: dict[int, Sequence], samples: int, sampling: SamplingParams) -> list[list[Episode]]:
        self.play(groups := new_episodes(prompts, samples), sampling)
        return groups

    def play(self, groups: list[list[Episode]], sampling: SamplingParams, budget: int | None = None) -> None:
        """Start the new episodes and go on with the paused. One that needs more than `budget` tokens is paused."""
        active = [
            _Playing(episode, number, budget or self.max_length)
            for group in groups
            for number, episode in enumerate(group)
            if not episode.fault and (episode.paused or not episode.tokens)
        ]
        # The ranks of a sharded generator must make the same calls, so this goes on even with nothing to ask.
        for _ in range(self.options.max_turns if self.tools else 1):
            alike = [list(x) for _, x in groupby(active, _shared_request)]
            answers = self.backend.generate(list(map(self._request, alike)), sampling)
            for playing, completion in zip(active, (x for group in answers for x in group), strict=True):
                self._add(playing, completion, sampling)
            active = self._after_tools(self.tools, active, sampling) if self.tools else []

    def _room(self, episode: Episode) -> int:
        return min(self.options.max_new_tokens, self.max_length - len(episode.prompt)) - len(episode.tokens)

    def _request(self, members: list[_Playing]) -> Request:
        first, episode = members[0], members[0].episode
        turn = f"{_turns(episode)}/{len(episode.tokens)}" if _this_turn(episode) else _turns(episode)
        seeds = [seed_for(self.seed, f"{episode.group}/{x.number}/{turn}") for x in members]
        # One sample of a group is enough to log how far the routing differs.
        routed = len(members) if self.options.replay_routing else int(first.number == 0)
        return Request(
            episode.prompt + episode.tokens, seeds, min(self._room(episode), first.budget), routed, episode.media
        )

    def _add(self, playing: _Playing, completion: Completion, sampling: SamplingParams) -> None:
        episode = playing.episode
        if sampling.stop_texts and (earlier := _this_turn(episode)):
            _cut_at_stop(completion, earlier, sampling, self.tokenizer)
        episode.add_completion(completion)
        playing.budget -= len(completion.tokens)
        episode.paused = not completion.stopped and self._room(episode) > 0
        if not episode.paused:
            spoken = _this_turn(episode)[: -1 if completion.tokens[-1] in sampling.stop_ids else None]
            episode.turns.append({"role": "assistant", "content": self.tokenizer.decode(spoken)})

    def _after_tools(self, tools: ToolTurns, answered: list[_Playing], sampling: SamplingParams) -> list[_Playing]:
        """Those that called a tool and have room to go on."""
        ended = [x for x in answered if x.episode.tokens[-1] in sampling.stop_ids]
        calling = [(x, calls) for x in ended if (calls := tools.calls(x.episode, _this_turn(x.episode)))]
        if any(_turns(x.episode) >= self.options.max_turns for x, _ in calling):
            tools.note_turn_limit(self.options.max_turns)
        calling, active = [pair for pair in calling if _turns(pair[0].episode) < self.options.max_turns], []
        for (playing, calls), results in zip(calling, tools.run([(x.episode, y) for x, y in calling]), strict=True):
            if (episode := playing.episode).fault:
                continue
            tokens, episode.stopped = tools.tokens(calls, results, episode.tokens[-1]), False
            if len(tokens) < self._room(episode):
                episode.add_context(tokens)
                for (name, _), result in zip(calls, results, strict=True):
                    episode.turns.append({"role": "tool", "name": name, "content": result})
                episode.paused = not playing.budget
                active += [playing] * (not episode.paused)
        return active


def _shared_request(playing: _Playing) -> Any:
    """Equal for the samples of a group that have yet to part."""
    episode = playing.episode
    return playing if episode.tokens else (episode.group, episode.prompt, [item.name for item in episode.media])


def _turns(episode: Episode) -> int:
    return sum(turn["role"] == "assistant" for turn in episode.turns)


def _this_turn(episode: Episode) -> list[int]:
    """The tokens that have been sampled since the last of the prompt or of a tool."""
    return episode.tokens[len(episode.tokens) - sum(takewhile(bool, reversed(episode.sampled))) :]


def _cut_at_stop(completion: Completion, earlier: list[int], sampling: SamplingParams, tokenizer: Any) -> None:
    """A stop text may have begun before the episode was paused, where the sampler did not see it."""
    whole = Completion(list(earlier))
    for count, token in enumerate(completion.tokens, 1):
        whole.add(token, 0.0, sampling, tokenizer)
        if whole.stopped:
            if completion.routes is not None:
                completion.routes = completion.routes[: len(completion.routes) - len(completion.tokens) + count]
            completion.tokens, completion.logprobs = completion.tokens[:count], completion.logprobs[:count]
            completion.stopped = True
            return
