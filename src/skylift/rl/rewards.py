"""Scoring episodes. One that cannot be scored is left out, and never counts as zero."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import torch

from skylift.config import MediaConfig, RlConfig
from skylift.config.rl_rules import JUDGE, label
from skylift.console import say, warn
from skylift.data.media.processor import MediaBatch, Processor
from skylift.data.rows.messages import without_media
from skylift.data.templates.template import Template
from skylift.data.templates.thoughts import Thoughts
from skylift.devices import Device
from skylift.engine.model_loader import ModelLoader
from skylift.errors import SkyliftError
from skylift.models import attention_interface, load, structure
from skylift.models.options import ModelOptions
from skylift.models.source import open_source
from skylift.rl.episode import LARGEST_REWARD, Episode
from skylift.rl.judge import CALLS_AT_ONCE, Judge
from skylift.rl.workers import WorkerPool
from skylift.sampling.remote import media_to_json
from skylift.types import MediaItem
from skylift.worker_process import WorkerFailed

Scorer = Callable[[list[dict[str, Any]], tuple[MediaItem, ...]], float]  # a reward model, on a whole chat
Group = tuple[dict[str, Any], list[Episode]]  # what the data has on a prompt, and its episodes
_TOO_LARGE_FOR_FP32 = 1e18  # The norm of a gradient is a sum of squares, and fp32 ends at 3e38.
_PROMPT_END = 64  # tokens, which is more than any generation prompt has


class Rewards:
    def __init__(
        self, options: RlConfig, workers: WorkerPool, models: dict[str, Scorer], tokenizer: Any = None
    ) -> None:
        """The policy's `tokenizer` tells the built-in rewards how a thought is marked, and if a prompt opens one."""
        self._options, self._workers, self._models, self._tokenizer = options, workers, models, tokenizer
        self._thoughts = Thoughts.of(tokenizer) if tokenizer is not None and options.reward else Thoughts()
        self._has_warned = False
        self.environments: Any = None  # with --rl.env, in whose processes the functions then run
        judges = [name for name in options.reward if name.startswith(JUDGE)]
        self._judges = {x: Judge(x.removeprefix(JUDGE), options.judge_prompt, options.timeout) for x in judges}
        for judge in self._judges.values():
            say(f"The judge is {judge.model}.")
        self._weights = dict(zip(options.reward, options.reward_weights or [1.0] * len(options.reward), strict=True))

    def score(self, groups: list[Group], step: int) -> None:
        """Sets each episode's `rewards` and `reward`, or its `fault`."""
        played = [(row, own) for row, episodes in groups if (own := [x for x in episodes if not x.fault])]
        each = [(row | episode.row, episode) for row, episodes in played for episode in episodes]
        for name in self._weights:
            if name in self._models:
                for row, episode in each:
                    record_score(episode, name, self._models[name](row["prompt"] + episode.turns, row.get("media", ())))
            elif name in self._judges:
                with ThreadPoolExecutor(CALLS_AT_ONCE) as threads:
                    list(threads.map(lambda pair: self._judge(name, *pair), each))  # noqa: B023
            else:
                self._workers.map(lambda group: self._call(name, group[0], group[1], step), played)  # noqa: B023
        for row, episodes in groups:
            for episode in episodes:
                if not episode.fault:
                    self._add_up(episode)
                episode.fault = episode.fault and f"{episode.fault.rstrip('.')} ({_which_row(row)})"
                episode.rewards = {label(name): score for name, score in episode.rewards.items()}

    def _add_up(self, episode: Episode) -> None:
        total = sum(self._weights.get(name, 1.0) * score for name, score in episode.rewards.items())
        if not episode.rewards:
            episode.fault = "every reward gave None"
        elif not abs(total) <= LARGEST_REWARD:
            episode.fault = f"with --rl.reward-weights, its rewards add up to {total:g}, which is too large to train on"
        else:
            episode.reward = total
            if abs(total) > _TOO_LARGE_FOR_FP32 and not self._has_warned:
                self._has_warned = True
                warn(
                    f"a sample earned {total:g}. That drowns every other reward, and overflows the gradient unless "
                    "the advantages are normalised. Keep rewards near 1."
                )

    def _judge(self, name: str, row: dict[str, Any], episode: Episode) -> None:
        """It is shown the reply without the thought, so that nothing presses on how the model thinks."""
        reply = {"role": "assistant", "content": self._thoughts.reply(self._opened_thought(episode) + episode.text)}
        try:
            answer = [*episode.turns[:-1], reply]
            record_score(
                episode, name, self._judges[name].score(row["prompt"], answer, row.get("truth"), row.get("media", ()))
            )
        except SkyliftError as error:
            episode.fault = str(error)

    def _opened_thought(self, episode: Episode) -> str:
        """The start of a thought that the template wrote before the last turn, in the prompt or after a tool call."""
        if self._tokenizer is None or self._options.agent:  # The server has taken an agent's thought apart.
            return ""
        start = max((index + 1 for index, sampled in enumerate(episode.sampled) if not sampled), default=0)
        before = episode.prompt[-_PROMPT_END:] + episode.tokens[:start]
        return self._thoughts.left_open(self._tokenizer.decode(before[-_PROMPT_END:]))

    def _call(self, name: str, row: dict[str, Any], episodes: list[Episode], step: int) -> None:
        """With TRL's arguments, for a whole group. If that fails, one at a time, to lose only the one at fault."""
        rows, count = [row | episode.row for episode in episodes], len(episodes)
        as_chat, as_turns = rows[0].get("as_chat"), rows[0].get("as_chat") or self._options.tools or self._options.env
        columns = {"ground_truth": rows[0].get("truth"), **rows[0].get("columns", {})}
        prompts = [without_media(x["prompt"]) for x in rows]
        given: dict[str, Any] = {key: [value] * count for key, value in columns.items()} | {
            "prompts": [turns if as_chat else turns[-1]["content"] for turns in prompts],
            "completions": [x.turns if as_turns else x.turns[-1]["content"] for x in episodes],
            "completion_ids": [episode.tokens for episode in episodes],
            "trainer_state": {"global_step": step},
        }
        if ":" not in name:
            opened = list(map(self._opened_thought, episodes))
            given["completions"] = [start + episode.text for start, episode in zip(opened, episodes, strict=True)]
            given["skylift_options"] = {
                "format": self._options.format,
                "max_new_tokens": self._options.max_new_tokens,
                "thoughts": asdict(self._thoughts),
                "opened": opened,
                "lengths": [episode.length for episode in episodes],
            }
        else:
            given["skylift_texts"] = [episode.text for episode in episodes]
            given["skylift_media"] = [[(y[0], y[2]) for y in media_to_json(x.get("media", ()))] for x in rows]
        try:
            if self.environments:
                scores = self.environments.reward(episodes, name, given)
            else:
                scores = self._workers.call("reward", name, given, seconds=self._options.timeout)
            if len(scores) != count:
                raise WorkerFailed(f"it gave {len(scores)} scores for {count} completions")
        except WorkerFailed as error:
            for episode in episodes:
                if count > 1:
                    self._call(name, row, [episode], step)
                else:
                    episode.fault = f"{label(name)}: {error}"
            return
        for episode, score in zip(episodes, scores, strict=True):
            record_score(episode, name, score)


def record_score(episode: Episode, name: str, score: float | None) -> None:
    """None means, as in TRL, that this reward does not apply."""
    if score is not None and abs(score) <= LARGEST_REWARD:
        episode.rewards[name] = score
    elif score is not None:
        episode.fault = f"{label(name)}: it gave {score}, and a reward must lie within ±{LARGEST_REWARD:g}"


def _which_row(row: dict[str, Any]) -> str:
    """The prompt is quoted too, since a row that was not read from a file has no line."""
    if "row" in row:
        return f"for {row.get('place') or 'the row'}, which starts {json.dumps(row['row'], ensure_ascii=False)[:60]}"
    start = str(without_media(row["prompt"])[-1]["content"])[:60]
    return f"for {row.get('place') or 'the row'}, whose prompt starts {start!r}"


def load_reward_model(name: str, policy: ModelOptions, media: MediaConfig, max_length: int, device: Device) -> Scorer:
    """It reads a chat through its own template and tokenizer, so it may be of another family than the policy."""
    source = open_source(name, {})
    if not source.adapter and not source.is_scorer:
        raise SkyliftError(f"--rl.reward: {name} is not a reward model. Train one with --method reward.")
    load.configure_reward_model(source)
    options = ModelOptions(
        is_reward=True, precision=policy.precision, seed=policy.seed, allow_pickle=policy.allow_pickle
    )
    loader, template, processor = ModelLoader(options, source, max_length, device), Template(source.tokenizer), None
    loader.stored.required()
    attention_interface.use_stock_attention(model := loader.load_replica().model)
    if structure.is_composite(source.config):
        processor = Processor(source.processor_folder, source.config, source.tokenizer, replace(media, processor={}))

    @torch.no_grad()
    def score(chat: list[Any], items: tuple[MediaItem, ...]) -> float:
        if items and processor:
            inputs = MediaBatch([], processor.whole(template.render(chat), items)).on(device.put)
        else:  # a text model reads the media's markers
            text = template.render(without_media(chat))
            inputs = {"input_ids": device.put(torch.tensor([source.tokenizer.encode(text, add_special_tokens=False)]))}
        return model(**inputs, use_cache=False).logits.item()

    return score
