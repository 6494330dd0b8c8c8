"""What data hands to batching and objectives."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

MEDIA_KINDS = ("image", "video", "audio")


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
        """Equal for two that the encoder gives the same features."""
        return f"{self.digest} {self.kind}"


def prefix_keys(tokens: np.ndarray, media: tuple[MediaItem, ...]) -> np.ndarray:
    """`tokens`, made to differ from those of any sequence that has another medium in the same place."""
    if not media:
        return tokens
    marked = tokens.astype(np.int64)
    for medium in media:
        marked[medium.start] = 1 << 62 | int(medium.digest[:15], 16) << 2 | MEDIA_KINDS.index(medium.kind)
    return marked


@dataclass(frozen=True, eq=False)
class Sequence:
    """One run of tokens that attend to each other.

    `mask[t]` marks token t as supervised: a target that position t - 1 predicts or, for a reward model, a position
    that is scored. `labels` holds the verdict on a yes/no-labelled answer, or a number for each supervised token.
    """

    tokens: np.ndarray  # [length] integers
    mask: np.ndarray  # [length] bool
    labels: tuple[float, ...] = ()
    facts: Any = None  # for RL: what the data has on a prompt, or what the loss needs to know of an episode
    media: tuple[MediaItem, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def keys(self) -> np.ndarray:
        """What a prefix is shared by."""
        return prefix_keys(self.tokens, self.media)


# What --batch-size counts: a chat (several sequences if its template rewrites earlier turns), a window of
# documents, or a chosen and a rejected answer, in that order.
Sample = tuple[Sequence, ...]
