"""A step's rollout: every rank plays and scores its share of the prompts, and then all have all the episodes."""

import time
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean
from typing import Any

from skylift.config import Config
from skylift.console import warn
from skylift.data.order import SampleOrder
from skylift.distributed.world import World
from skylift.errors import SkyliftError
from skylift.rl.episode import Episode, Rollout
from skylift.rl.episode_runner import EpisodeRunner
from skylift.rl.rewards import Rewards
from skylift.sampling.base import SamplingParams
from skylift.types import Sample


def by_prompt(episodes: list[Episode]) -> list[list[Episode]]:
    return [list(group) for _, group in groupby(episodes, lambda episode: episode.group)]


@dataclass(frozen=True)
class Collector:
    config: Config
    order: SampleOrder
    player: EpisodeRunner
    rewards: Rewards
    sampling: SamplingParams
    world: World

    def rollout(self, position: int, size: int, step: int) -> Rollout:
        """DAPO draws further prompts until `size` of them have samples that differ in reward, or its rounds are up."""
        options, began, dynamic = self.config.rl, time.perf_counter(), self.config.method == "dapo"
        assert options.group_size
        played: list[Episode] = []
        for start in range(position, position + size * (options.max_rounds if dynamic else 1), size):
            played += self._scored(self.order.samples(start, size), start, options.group_size, self.sampling, step)
            varied = [group for group in by_prompt(played) if len({x.reward for x in group} - {None}) > 1]
            if len(varied) >= size:
                break
        groups = varied if dynamic and varied else by_prompt(played)
        kept = [episode for group in groups[:size] for episode in group]
        figures = _figures(played) | {"rollout_seconds": time.perf_counter() - began}
        return Rollout(kept, len(played) // options.group_size, figures)

    def evaluate(self, prompts: list[Sample], step: int) -> dict[str, float]:
        """Of the likeliest answers."""
        return _figures(self._scored(prompts, 0, 1, replace(self.sampling, temperature=0.0), step))

    def _scored(
        self, prompts: list[Sample], start: int, samples: int, sampling: SamplingParams, step: int
    ) -> list[Episode]:
        world, tokenizer = self.world, self.player.tokenizer
        own = {start + index: prompts[index][0] for index in range(world.rank, len(prompts), world.size)}
        with world.propagate_errors():
            groups = self.player.run_episodes(own, samples, sampling)
            # A store that was prepared for no method has only the tokens of each prompt.
            facts: list[Any] = [
                x.metadata
                if "prompt" in x.metadata
                else {"prompt": [{"role": "user", "content": tokenizer.decode(x.tokens)}], **x.metadata}
                for x in own.values()
            ]
            facts = [each | {"media": x.media} for each, x in zip(facts, own.values(), strict=True)]
            for each, group in zip(facts, groups, strict=True):
                group[0].question = each["prompt"][-1]["content"]
            self.rewards.score(list(zip(facts, groups, strict=True)), step)
        episodes = [episode for group in groups for episode in group]
        if world.size > 1:
            records = world.all_gather_object([episode.record() for episode in episodes])
            episodes = sorted((Episode.of(x) for part in records for x in part), key=lambda episode: episode.group)
        if faults := [episode.fault for episode in episodes if episode.fault]:
            message = f"{len(faults)} of {len(episodes)} samples could not be scored. The first: {faults[0]}"
            if 2 * len(faults) > len(episodes):
                raise SkyliftError(f"{message}. Repair the reward, or raise --rl.timeout; the same command resumes.")
            warn(f"{message}. They are left out.")
        return episodes


def _figures(episodes: list[Episode]) -> dict[str, float]:
    scored = [episode for episode in episodes if episode.reward is not None]
    figures = {"reward": fmean(episode.reward or 0.0 for episode in scored)}
    names = dict.fromkeys(name for episode in scored for name in episode.rewards)
    for name in names if len(names) > 1 else ():
        figures[f"reward_{name}"] = fmean(x.rewards[name] for x in scored if name in x.rewards)
    figures["completion_tokens"] = sum(len(episode.logprobs) for episode in episodes)
    figures["completion_length"] = figures["completion_tokens"] / len(episodes)
    figures["truncated"] = fmean(not episode.stopped for episode in episodes)
    figures["failed_rewards"] = len(episodes) - len(scored)
    if calls := sum(turn["role"] == "tool" for episode in episodes for turn in episode.turns):
        figures["tool_calls"] = calls / len(episodes)
    return figures
