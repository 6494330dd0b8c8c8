"""One sample of one prompt, and the file in which a step's are saved."""

import base64
import json
import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from skylift.errors import SkyliftError, first_line
from skylift.files import step_name, write_text

VERSION = 1


@dataclass
class Episode:
    group: int  # its prompt's position in the stream of prompts
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)  # what follows the prompt
    sampled: list[int] = field(default_factory=list)  # for each of those: 1, or 0 if a tool's output
    logprobs: list[float] = field(default_factory=list)  # of the sampled ones, as the generator had them
    turns: list[dict[str, Any]] = field(default_factory=list)  # as text
    stopped: bool = False
    reward: float | None = None  # None if it could not be scored
    rewards: dict[str, float] = field(default_factory=dict)
    fault: str | None = None
    routes: np.ndarray | None = None
    question: str = ""  # the last turn of the prompt, for the first of a group. Older files have none

    def record(self) -> dict[str, Any]:
        """As JSON can hold it."""
        routes = self.routes is not None and [
            self.routes.shape,
            base64.b64encode(self.routes.astype("<i2").data).decode(),
        ]
        return vars(self) | {"routes": routes or None}

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Episode":
        record = {"question": ""} | record
        episode = cls(**{each.name: record[each.name] for each in fields(cls)})
        if routes := record["routes"]:
            episode.routes = np.frombuffer(base64.b64decode(routes[1]), "<i2").reshape(routes[0])
        return episode


@dataclass
class Rollout:
    """What a step trains on."""

    episodes: list[Episode]
    prompts: int  # how many it took from the stream: more than it has, after dynamic sampling
    figures: dict[str, float]


def _file(folder: Path, step: int) -> Path:
    return folder / f"{step_name(step)}.jsonl"


def save(folder: Path, step: int, rollout: Rollout, with_routes: bool) -> None:
    folder.mkdir(exist_ok=True)
    lines = [{"version": VERSION, "prompts": rollout.prompts, "figures": rollout.figures}]
    lines += [episode.record() | ({} if with_routes else {"routes": None}) for episode in rollout.episodes]
    write_text(_file(folder, step), "".join(json.dumps(line) + "\n" for line in lines))


def load(folder: Path, step: int, vocabulary: int) -> Rollout:
    file, number = _file(folder, step), 1
    if not file.exists():
        raise SkyliftError(f"--rl.replay: there is no {file}. Name a run's folder, and no more --steps than it took.")
    try:
        head, *lines = file.read_bytes().rstrip().splitlines()
        header = json.loads(head)
        if header["version"] > VERSION:
            raise SkyliftError(f"{file} has format version {header['version']}. Upgrade Skylift.")
        figures = {str(name): float(value) for name, value in header["figures"].items()}
        rollout = Rollout([], int(header["prompts"]), figures)
        for number, line in enumerate(lines, 2):  # noqa: B007
            rollout.episodes.append(_checked(Episode.of(json.loads(line)), vocabulary))
        if all(episode.reward is None for episode in rollout.episodes):
            raise ValueError("it has no scored sample")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SkyliftError(
            f"{file}, line {number} is damaged ({first_line(error)}). Copy it from its run again."
        ) from None
    return rollout


def _checked(episode: Episode, vocabulary: int) -> Episode:
    if not all(type(token) is int and 0 <= token < vocabulary for token in episode.prompt + episode.tokens):
        raise ValueError("a token is not in this model's vocabulary")
    counted = len(episode.sampled) == len(episode.tokens) and 0 < sum(episode.sampled) == len(episode.logprobs)
    if not (episode.prompt and counted and set(episode.sampled) <= {0, 1}):
        raise ValueError("its tokens, marks and log-probs do not match")
    if not math.isfinite(sum(episode.logprobs) + (episode.reward or 0.0) + episode.group):
        raise ValueError("a number is not finite")
    return episode
