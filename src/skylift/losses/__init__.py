"""The built-in losses. Each is a pure function of a `ModelOutput`, and returns sums over its micro-batch.

Bind a loss's options with `functools.partial`, and pass it to `Trainer.forward_backward`.
"""

from skylift.losses.diffusion import denoising_mse, diffusion_dpo, flow_grpo
from skylift.losses.divergences import aligned_distillation, distillation, top_k_distillation
from skylift.losses.policy import clipped_value, ppo_clip
from skylift.losses.preference import bradley_terry, dpo, kto, orpo, pointwise_reward
from skylift.losses.supervised import cross_entropy, with_token_accuracy

__all__ = [
    "aligned_distillation",
    "bradley_terry",
    "clipped_value",
    "cross_entropy",
    "denoising_mse",
    "diffusion_dpo",
    "distillation",
    "dpo",
    "flow_grpo",
    "kto",
    "orpo",
    "pointwise_reward",
    "ppo_clip",
    "top_k_distillation",
    "with_token_accuracy",
]
