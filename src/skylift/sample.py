"""What data hands to batching and objectives."""

from dataclasses import dataclass
from typing import Any

import numpy as np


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

    def __len__(self) -> int:
        return len(self.tokens)


# What --batch-size counts: a chat (several sequences if its template rewrites earlier turns), a window of
# documents, or a chosen and a rejected answer, in that order.
Sample = tuple[Sequence, ...]
