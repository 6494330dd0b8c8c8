"""The built-in losses. Each is a pure function of a `ModelOutput`, and returns sums over its micro-batch.

Bind a loss's options with `functools.partial`, and pass it to `Trainer.forward_backward`.
"""

from skylift.losses.policy import clipped_value, ppo_clip
from skylift.losses.preference import bradley_terry, dpo, kto, orpo, pointwise_reward
from skylift.losses.supervised import cross_entropy, denoising_mse

__all__ = [
    "bradley_terry",
    "clipped_value",
    "cross_entropy",
    "denoising_mse",
    "dpo",
    "kto",
    "orpo",
    "pointwise_reward",
    "ppo_clip",
]
