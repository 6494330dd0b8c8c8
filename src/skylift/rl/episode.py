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
from skylift.sampling.base import Completion
from skylift.sampling.remote import media_from_json, media_to_json
from skylift.types import MediaItem, Sample, Sequence

VERSION = 2  # Version 1 has no branches, media or carried episodes.
LARGEST_REWARD = 1e150  # A standard deviation squares the rewards, and float64 ends at 1e308.
_ADDED_LATER: dict[str, Any] = {"question": "", "branches": [], "longest_call": 0, "paused": False}
_NOT_STORED = ("version", "media", "has_own_media", "row")


@dataclass
class Episode:
    """One completion of a prompt or, with tools, an environment or an agent, all the turns that follow it."""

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
    branches: list["Episode"] = field(default_factory=list)  # an agent's other sequences, where it forked or rewrote
    longest_call: int = 0  # for an agent: the most tokens that it sampled in one call
    paused: bool = False  # It has used up a step's tokens, and is carried over to the next.
    has_own_media: bool = False  # Its media are not its row's, and so are stored with it.
    row: dict[str, Any] = field(default_factory=dict)  # what rewards are told of its prompt, where that is its own

    @property
    def length(self) -> int:
        """The tokens that count against `rl.max_new_tokens`."""
        return self.longest_call or len(self.tokens)

    @property
    def sequences(self) -> list["Episode"]:
        return [*self.branches, self]

    def add_context(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.sampled += [0] * len(tokens)

    def add_completion(self, completion: Completion) -> None:
        self.tokens += completion.tokens
        self.sampled += [1] * len(completion.tokens)
        self.logprobs += completion.logprobs
        self.stopped = completion.stopped
        if completion.routes is not None:  # earlier turns were sampled under the routes that they had then
            earlier = completion.routes[:0] if self.routes is None else self.routes
            self.routes = np.concatenate([earlier, completion.routes[len(earlier) :]])

    @property
    def text(self) -> str:
        """What the model said last, without its stop token."""
        return next((turn["content"] for turn in reversed(self.turns) if turn["role"] == "assistant"), "")

    @cached_property
    def sample(self) -> Sample:
        """The prompt and the completion, with the sampled tokens supervised and the input `sampled_logprobs`."""
        return Sample(x._sequence() for x in self.sequences)

    def _sequence(self) -> Sequence:
        tokens, mask = (
            np.array(self.prompt + self.tokens, np.int32),
            np.array([0] * len(self.prompt) + self.sampled, bool),
        )
        return Sequence(tokens, mask, media=self.media, routes=self.routes).with_inputs(sampled_logprobs=self.logprobs)

    def record(self, with_routes: bool = True) -> dict[str, Any]:
        """As JSON can hold it."""
        record = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _NOT_STORED}
        record |= {"routes": None, "branches": [x.record(with_routes) for x in self.branches]}
        if self.routes is not None and with_routes:
            record["routes"] = [self.routes.shape, base64.b64encode(self.routes.astype("<i2").data).decode()]
        return record | ({"media": media_to_json(self.media)} if self.has_own_media else {})

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Episode":
        record = _ADDED_LATER | record
        episode = cls(**{each.name: record[each.name] for each in fields(cls) if each.name not in _NOT_STORED})
        episode.branches = list(map(cls.of, record["branches"]))
        if routes := record["routes"]:
            episode.routes = np.frombuffer(base64.b64decode(routes[1]), "<i2").reshape(routes[0])
        if "media" in record:
            episode.has_own_media, episode.media = (
                True,
                media_from_json(record["media"], episode.prompt + episode.tokens),
            )
        return episode


@dataclass
class Rollout:
    """What a step trains on."""

    episodes: list[Episode]
    prompts: int  # how many it took from the stream: more than it has, after dynamic sampling
    metrics: dict[str, float]
    carried: list[Episode] = field(default_factory=list)  # of the groups that are not whole yet, for the next step

    @property
    def groups(self) -> list[list[Episode]]:
        """The episodes that have a reward, by prompt."""
        return by_prompt([episode for episode in self.episodes if episode.reward is not None])

    @property
    def tokens(self) -> int:
        """In all its episodes, prompts included."""
        return sum(len(x.prompt) + len(x.tokens) for episode in self.episodes for x in episode.sequences)


def by_prompt(episodes: list[Episode]) -> list[list[Episode]]:
    return [list(group) for _, group in groupby(episodes, lambda episode: episode.group)]


def _file(folder: Path, step: int) -> Path:
    return folder / f"{step_name(step)}.jsonl"


def save(folder: Path, step: int, rollout: Rollout, with_routes: bool) -> None:
    folder.mkdir(exist_ok=True)
    lines: list[dict[str, Any]] = [{"version": VERSION, "prompts": rollout.prompts, "figures": rollout.metrics}]
    lines += [episode.record(with_routes) for episode in rollout.episodes]
    lines += [episode.record() | {"carried": True} for episode in rollout.carried]
    lines[0]["checksum"] = _checksum(rollout.prompts, texts := [json.dumps(line) for line in lines[1:]])
    write_text(_file(folder, step), "".join(line + "\n" for line in [json.dumps(lines[0]), *texts]))


def _checksum(prompts: int, lines: list[str]) -> str:
    return fingerprint([prompts, lines])


def load_carried(folder: Path, step: int, vocabulary: int) -> list[Episode]:
    if not (file := _file(folder, step)).exists():
        raise SkyliftError(f"{file} is gone, and with it the episodes that were carried over. Put it back.")
    return load(folder, step, vocabulary).carried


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
            episode = Episode.of(record := json.loads(line))
            for sequence in episode.sequences if episode.tokens or not episode.fault else ():
                _check(sequence, vocabulary)
            (rollout.carried if record.get("carried") else rollout.episodes).append(episode)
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


def _check(episode: Episode, vocabulary: int) -> None:
    if not all(type(token) is int and 0 <= token < vocabulary for token in episode.prompt + episode.tokens):
        raise ValueError("a token is not in this model's vocabulary")
    counted = len(episode.sampled) == len(episode.tokens) and 0 < sum(episode.sampled) == len(episode.logprobs)
    if not (episode.prompt and counted and set(episode.sampled) <= {0, 1}):
        raise ValueError("its tokens, mask and log-probs do not match")
    if not math.isfinite(sum(episode.logprobs) + (episode.reward or 0.0) + episode.group):
        raise ValueError("a number is not finite")
    if abs(episode.reward or 0.0) > LARGEST_REWARD:
        raise ValueError("its reward is too large to train on")
