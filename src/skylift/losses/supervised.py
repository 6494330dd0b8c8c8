"""Losses that imitate the data."""

from typing import Any

import torch

from skylift.engine.outputs import ModelOutput


def cross_entropy(out: ModelOutput) -> torch.Tensor:
    """Next-token prediction, for SFT and pretraining. Normalise it by "tokens"."""
    return -out.total_logprob()


def denoising_mse(out: Any) -> torch.Tensor:
    """Each picture's mean squared error, from a `DiffusionOutput`. Normalise it by "samples"."""
    return (out.prediction - out.target).square().flatten(1).mean(dim=1).sum()
