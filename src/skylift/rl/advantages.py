"""From rewards to advantages."""

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["gae", "group_relative", "overlong_penalty", "whiten"]


def group_relative(rewards: ArrayLike, variant: str = "grpo") -> np.ndarray:
    """GRPO (arXiv:2402.03300), Dr. GRPO (2503.20783) and RLOO (2402.14740). Equal rewards give exact zeros."""
    rewards = np.asarray(rewards, dtype=float)
    if rewards.max() == rewards.min():
        return np.zeros_like(rewards)
    centred = rewards - rewards.mean()
    if variant == "rloo":  # each against the mean of the others
        return centred * len(rewards) / (len(rewards) - 1)
    return centred if variant == "dr_grpo" else centred / (rewards.std(ddof=1) + 1e-4)


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's (arXiv:2503.14476): it falls from 0 to -1 over the last `buffer` tokens before the limit."""
    return -max(0, length - (limit - buffer)) / buffer if buffer else 0.0


def gae(reward: float, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """GAE (arXiv:1506.02438) over an episode's sampled tokens. The reward comes with the last."""
    deltas = np.append(gamma * values[1:], reward) - values
    advantages, later = np.zeros(len(values)), 0.0
    for index in reversed(range(len(values))):
        later = advantages[index] = deltas[index] + gamma * lam * later
    return advantages


def whiten(advantages: list[np.ndarray]) -> list[np.ndarray]:
    """To a mean of 0 and a standard deviation of 1, over all tokens together."""
    together = np.concatenate(advantages)
    std = together.std(ddof=1) if len(together) > 1 else 0.0
    return [(each - together.mean()) / (std + 1e-8) for each in advantages]
