"""Episodes, and the file in which those of a step are saved."""

import base64
import json
import math
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from skylift.errors import SkyliftError, first_line
from skylift.files import fingerprint, step_name, write_text
from skylift.types import MediaItem, Sample, Sequence

VERSION = 1
LARGEST_REWARD = 1e150  # A standard deviation squares the rewards, and float64 ends at 1e308.
_NOT_STORED = ("version", "media")


@dataclass
class Episode:
    """One completion of a prompt or, with tools, all the turns that follow it."""

    group: int  # its prompt's index, or position in the stream of prompts
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)  # what follows the prompt, through the stop token
    sampled: list[int] = field(default_factory=list)  # for each of those: 1, or 0 if it is a tool's output
    logprobs: list[float] = field(default_factory=list)  # of the sampled ones, at the sampling temperature
    turns: list[dict[str, Any]] = field(default_factory=list)  # as chat messages
    stopped: bool = False  # False if it was cut off at the token limit
    reward: float | None = None  # None if it has not been scored, or could not be
    rewards: dict[str, float] = field(default_factory=dict)  # of each reward function
    fault: str | None = None  # why it could not be scored
    routes: np.ndarray | None = None
    question: str = ""  # the last turn of the prompt, for the first of a group. Older files have none
    version: int = 0  # of the weights that sampled it
    media: tuple[MediaItem, ...] = ()

    @property
    def text(self) -> str:
        """What the model said last, without its stop token."""
        return next(turn["content"] for turn in reversed(self.turns) if turn["role"] == "assistant")

    @cached_property
    def sample(self) -> Sample:
        """The prompt and the completion, with the sampled tokens supervised and the input `sampled_logprobs`."""
        tokens, mask = (
            np.array(self.prompt + self.tokens, np.int32),
            np.array([0] * len(self.prompt) + self.sampled, bool),
        )
        return Sample(
            [Sequence(tokens, mask, media=self.media, routes=self.routes).with_inputs(sampled_logprobs=self.logprobs)]
        )

    def record(self) -> dict[str, Any]:
        """As JSON can hold it."""
        record = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _NOT_STORED}
        if self.routes is not None:
            record["routes"] = [self.routes.shape, base64.b64encode(self.routes.astype("<i2").data).decode()]
        return record

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Episode":
        record = {"question": ""} | record
        episode = cls(**{each.name: record[each.name] for each in fields(cls) if each.name not in _NOT_STORED})
        if routes := record["routes"]:
            episode.routes = np.frombuffer(base64.b64decode(routes[1]), "<i2").reshape(routes[0])
        return episode


@dataclass
class Rollout:
    """What a step trains on."""

    episodes: list[Episode]
    prompts: int  # how many it took from the stream: more than it has, after dynamic sampling
    metrics: dict[str, float]

    @property
    def groups(self) -> list[list[Episode]]:
        """The episodes that have a reward, by prompt."""
        return by_prompt([episode for episode in self.episodes if episode.reward is not None])

    @property
    def tokens(self) -> int:
        """In all its episodes, prompts included."""
        return sum(len(episode.prompt) + len(episode.tokens) for episode in self.episodes)


def by_prompt(episodes: list[Episode]) -> list[list[Episode]]:
    return [list(group) for _, group in groupby(episodes, lambda episode: episode.group)]


def _file(folder: Path, step: int) -> Path:
    return folder / f"{step_name(step)}.jsonl"


def save(folder: Path, step: int, rollout: Rollout, with_routes: bool) -> None:
    folder.mkdir(exist_ok=True)
    lines: list[dict[str, Any]] = [{"version": VERSION, "prompts": rollout.prompts, "figures": rollout.metrics}]
    lines += [episode.record() | ({} if with_routes else {"routes": None}) for episode in rollout.episodes]
    lines[0]["checksum"] = _checksum(rollout.prompts, texts := [json.dumps(line) for line in lines[1:]])
    write_text(_file(folder, step), "".join(line + "\n" for line in [json.dumps(lines[0]), *texts]))


def _checksum(prompts: int, lines: list[str]) -> str:
    return fingerprint([prompts, lines])


def load(folder: Path, step: int, vocabulary: int) -> Rollout:
    file, number = _file(folder, step), 1
    if not file.exists():
        raise SkyliftError(f"--rl.replay: there is no {file}. Name a run's folder, and no more --steps than it took.")
    try:
        head, *lines = file.read_bytes().rstrip().splitlines()
        header = json.loads(head)
        if header["version"] > VERSION:
            raise SkyliftError(f"{file} has format version {header['version']}. Upgrade Skylift.")
        metrics = {str(name): float(value) for name, value in header["figures"].items()}
        rollout = Rollout([], int(header["prompts"]), metrics)
        for number, line in enumerate(lines, 2):  # noqa: B007
            rollout.episodes.append(_checked(Episode.of(json.loads(line)), vocabulary))
        if all(episode.reward is None for episode in rollout.episodes):
            raise ValueError("it has no scored sample")
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise SkyliftError(
            f"{file}, line {number} is damaged ({first_line(error)}). Copy it from its run again."
        ) from None
    if "checksum" in header and header["checksum"] != _checksum(rollout.prompts, [line.decode() for line in lines]):
        raise SkyliftError(
            f"{file} is damaged: it fails its checksum. Copy it from its run again or, if you edited it on purpose, "
            'remove "checksum" from its first line.'
        )
    return rollout


def _checked(episode: Episode, vocabulary: int) -> Episode:
    if not all(type(token) is int and 0 <= token < vocabulary for token in episode.prompt + episode.tokens):
        raise ValueError("a token is not in this model's vocabulary")
    counted = len(episode.sampled) == len(episode.tokens) and 0 < sum(episode.sampled) == len(episode.logprobs)
    if not (episode.prompt and counted and set(episode.sampled) <= {0, 1}):
        raise ValueError("its tokens, mask and log-probs do not match")
    if not math.isfinite(sum(episode.logprobs) + (episode.reward or 0.0) + episode.group):
        raise ValueError("a number is not finite")
    if abs(episode.reward or 0.0) > LARGEST_REWARD:
        raise ValueError("its reward is too large to train on")
    return episode
