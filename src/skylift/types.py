"""The tokenised data that a trainer takes: samples, their sequences, and the media in those."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from skylift.errors import SkyliftError

MEDIA_KINDS = ("image", "video", "audio")
View = Literal["all", "supervised", "scored", "prompts"]
"""How rows become samples.

- `all` keeps every answer, so a preference pair has two sequences.
- `supervised` keeps what SFT imitates: the chosen answer of a pair, and no answer that is labelled no.
- `scored` is `all` with the mask on the positions that a reward model scores.
- `prompts` drops the answer, and leaves a prompt to generate from.
"""


@dataclass(frozen=True, eq=False)
class MediaItem:
    """An image, a video or a sound, not yet decoded, and the tokens that the model's processor puts in its place."""

    kind: str
    digest: str  # of its bytes, in hex
    source: Path | bytes
    start: int  # where its tokens begin in the sequence
    tokens: np.ndarray

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def name(self) -> str:
        """Two items have the same name if the encoder gives them the same features."""
        return f"{self.digest} {self.kind}"


def prefix_keys(tokens: np.ndarray, media: tuple[MediaItem, ...]) -> np.ndarray:
    """`tokens` with a hash at the start of each media item, so that two different images never share a prefix."""
    if not media:
        return tokens
    keys = tokens.astype(np.int64)
    for item in media:
        keys[item.start] = 1 << 62 | int(item.digest[:15], 16) << 2 | MEDIA_KINDS.index(item.kind)
    return keys


@dataclass(frozen=True, eq=False)
class Sequence:
    """One run of tokens that attend to each other.

    `mask[t]` marks token t as supervised: it is a target that position t - 1 predicts or, for a model with a score
    head, a position that is scored. `labels` has 1 or 0 for an answer that is labelled yes or no, or one such label
    for each step of an answer. `metadata` has what the row held besides its tokens, such as a prompt's ground truth.
    """

    tokens: np.ndarray  # [length] integers
    mask: np.ndarray  # [length] bool
    labels: tuple[float, ...] = ()
    metadata: Any = None
    media: tuple[MediaItem, ...] = ()
    loss_inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # [], [supervised] or [supervised, k]
    routes: np.ndarray | None = None  # [tokens, layers, top k]: the experts that the sampler chose
    place: str = ""  # of a prompt that was read from a file: "FILE, line N", for messages

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def keys(self) -> np.ndarray:
        return prefix_keys(self.tokens, self.media)

    @cached_property
    def num_supervised(self) -> int:
        """How many of its tokens are supervised."""
        return int(np.count_nonzero(self.mask))

    def answer_spans(self) -> list[range]:
        """The runs of supervised tokens. A chat has one for each answer."""
        edges = np.flatnonzero(np.diff(self.mask, prepend=False, append=False))
        return [range(start, end) for start, end in edges.reshape(-1, 2).tolist()]

    def prompt(self) -> "Sequence":
        """What comes before its last answer, to generate from."""
        end = spans[-1].start if (spans := self.answer_spans()) else len(self)
        media = tuple(item for item in self.media if item.end <= end)
        return Sequence(self.tokens[:end], np.zeros(end, bool), metadata=self.metadata, media=media, place=self.place)

    def with_inputs(self, **inputs: Any) -> "Sequence":
        """A copy that carries inputs for the loss. Each is one number, or one or a row for each supervised token."""
        arrays = {name: _as_input(name, value, self.num_supervised) for name, value in inputs.items()}
        return replace(self, loss_inputs={**self.loss_inputs, **arrays})


class Sample(tuple[Sequence, ...]):
    """What one row trains, and what `batch_size` counts: a tuple of sequences.

    A chat is one sequence, or several if its template rewrites earlier turns. A preference pair is the chosen and then
    the rejected answer. A window of plain text has a sequence for each document in it.
    """

    @property
    def num_supervised(self) -> int:
        """How many tokens are supervised, over all of its sequences."""
        return sum(sequence.num_supervised for sequence in self)

    def with_inputs(self, **inputs: Any) -> "Sample":
        """A copy that carries inputs for the loss, which finds them in `out.inputs`.

        Each is one number, or a list, array or tensor with one for each supervised token or for each sequence.
        """
        ends, parts = np.cumsum([sequence.num_supervised for sequence in self]), {}
        for name, value in inputs.items():
            array = _as_input(name, value, int(ends[-1]), len(self))
            per_token = array.shape[:1] == (ends[-1],)
            parts[name] = np.split(array, ends[:-1]) if per_token else np.broadcast_to(array, len(self))
        return Sample(x.with_inputs(**{name: parts[name][index] for name in parts}) for index, x in enumerate(self))


def _as_input(name: str, value: Any, tokens: int, sequences: int | None = None) -> np.ndarray:
    value = value.detach().float().cpu().numpy() if hasattr(value, "detach") else value
    try:
        array = np.asarray(value).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
        raise SkyliftError(f"the loss input {name} must hold numbers, not {str(value)[:60]!r}.") from None
    if array.shape not in ((), (tokens,), (sequences,), (tokens, *array.shape[1:2])):
        raise SkyliftError(
            f"the loss input {name} has shape {list(array.shape)}. Give one number, or one for each of the {tokens} "
            f"supervised tokens{f' or each of the {sequences} sequences' if (sequences or 0) > 1 else ''}."
        )
    return array


def weighted_mean(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each metric over `parts`, each weighted by its `count` if it has one."""
    sums: Counter[str] = Counter()
    total = 0.0
    for part in parts:
        count = getattr(part, "count", 1.0)
        sums.update({name: value * count for name, value in part.items()})
        total += count
    return {name: value / total for name, value in sums.items()}
