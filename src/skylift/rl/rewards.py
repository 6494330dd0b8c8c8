"""Scoring episodes. One that cannot be scored is left out, and never counts as zero."""

import math
from collections.abc import Callable
from typing import Any

from skylift.config import RlConfig
from skylift.config.rl_rules import label
from skylift.data.messages import without_media
from skylift.rl.episode import Episode
from skylift.rl.workers import WorkerPool
from skylift.types import MediaItem
from skylift.worker_process import WorkerFailed

Scorer = Callable[[list[dict[str, Any]], tuple[MediaItem, ...]], float]  # a reward model, on a whole chat
Group = tuple[dict[str, Any], list[Episode]]  # what the data has on a prompt, and its episodes


class Rewards:
    def __init__(self, options: RlConfig, workers: WorkerPool, models: dict[str, Scorer]) -> None:
        self._options, self._workers, self._models = options, workers, models
        self._weights = dict(zip(options.reward, options.reward_weights or [1.0] * len(options.reward), strict=True))

    def score(self, groups: list[Group], step: int) -> None:
        """Sets each episode's `rewards` and `reward`, or its `fault`."""
        for name in self._weights:
            if name in self._models:
                for facts, episodes in groups:
                    for episode in episodes:
                        _note(
                            episode, name, self._models[name](facts["prompt"] + episode.turns, facts.get("media", ()))
                        )
            else:
                self._workers.map(lambda group: self._call(name, group[0], group[1], step), groups)  # noqa: B023
        for episode in (episode for _, episodes in groups for episode in episodes if not episode.fault):
            if episode.rewards:
                episode.reward = sum(self._weights[name] * score for name, score in episode.rewards.items())
            else:
                episode.fault = "every reward gave None"
        for episode in (episode for _, episodes in groups for episode in episodes):
            episode.rewards = {label(name): score for name, score in episode.rewards.items()}

    def _call(self, name: str, facts: dict[str, Any], episodes: list[Episode], step: int) -> None:
        """With TRL's arguments, for a whole group. If that fails, one at a time, so that only the culprit is lost."""
        as_chat, count = facts.get("as_chat"), len(episodes)
        columns = {"ground_truth": facts.get("truth"), **facts.get("columns", {})}
        turns = without_media(facts["prompt"])
        given = {key: [value] * count for key, value in columns.items()} | {
            "prompts": [turns if as_chat else turns[-1]["content"]] * count,
            "completions": [x.turns if as_chat or self._options.tools else x.turns[-1]["content"] for x in episodes],
            "completion_ids": [episode.tokens for episode in episodes],
            "trainer_state": {"global_step": step},
        }
        if ":" not in name:
            given["skylift_options"] = {"format": self._options.format, "max_new_tokens": self._options.max_new_tokens}
        try:
            scores = self._workers.call("reward", name, given, seconds=self._options.timeout)
            if len(scores) != count:
                raise WorkerFailed(f"it gave {len(scores)} scores for {count} completions")
        except WorkerFailed as error:
            for episode in episodes:
                if count > 1:
                    self._call(name, facts, [episode], step)
                else:
                    episode.fault = f"{label(name)}: {error}"
            return
        for episode, score in zip(episodes, scores, strict=True):
            _note(episode, name, score)


def _note(episode: Episode, name: str, score: float | None) -> None:
    """None means, as in TRL, that this reward does not apply."""
    if score is not None and math.isfinite(score):
        episode.rewards[name] = score
    elif score is not None:
        episode.fault = f"{label(name)}: it gave {score}"
