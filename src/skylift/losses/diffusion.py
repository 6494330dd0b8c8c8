"""The losses of image and video generators. Each takes a `DiffusionOutput`, and is normalised by "samples"."""

from typing import Any

import torch
import torch.nn.functional as F


def denoising_mse(out: Any) -> torch.Tensor:
    """Each picture's mean squared error, from a `DiffusionOutput`. Normalise it by "samples"."""
    return (out.weight * out.mean_square("prediction", "target")).sum()


def diffusion_dpo(out: Any, *, beta: float = 5000.0, label_smoothing: float = 0.0) -> dict[str, torch.Tensor]:
    """Diffusion-DPO (arXiv:2311.12908) on pairs, with `reference=True`. Normalise by "samples".

    A picture's reward is `beta` / 2 times what its mean squared error is below the reference's.
    """
    gain = out.mean_square("reference", "target") - out.mean_square("prediction", "target")
    chosen, rejected = (beta / 2 * out.weight * gain).view(-1, 2).unbind(dim=1)
    margins = chosen - rejected
    losses = -(1 - label_smoothing) * F.logsigmoid(margins) - label_smoothing * F.logsigmoid(-margins)
    metrics = {"margin": margins, "accuracy": margins > 0, "chosen": chosen, "rejected": rejected}
    return {"loss": losses.sum(), **{f"reward_{name}": x.detach().sum() for name, x in metrics.items()}}


def flow_grpo(out: Any, *, clip: float = 1e-4, kl: float = 0.0) -> dict[str, torch.Tensor]:
    """DanceGRPO's clipped surrogate (arXiv:2505.07818), on the `steps` of drawings. Normalise by "samples".

    Its input is `advantage`. A step's log-probability is a mean over its latents, and so is its KL divergence from the
    reference, for which `kl` needs `reference=True`.
    """
    precision, advantage = out.inputs["precision"], out.inputs["advantage"]
    log_ratios = -precision * out.mean_square("prediction", "target") - out.inputs["sampled_logprob"]
    ratios = log_ratios.exp()
    unclipped, clipped = ratios * advantage, ratios.clamp(1 - clip, 1 + clip) * advantage
    losses = -torch.minimum(unclipped, clipped)
    metrics = {"logprob_gap": log_ratios.abs(), "clipped": (clipped < unclipped).float()}
    if kl:
        metrics["kl"] = precision * out.mean_square("prediction", "reference")
        losses = losses + kl * metrics["kl"]
    return {"loss": losses.sum(), **{name: x.sum() for name, x in metrics.items()}}
