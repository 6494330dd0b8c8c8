"""Losses that imitate the data."""

from collections.abc import Mapping

import torch

from skylift.engine.base import LossFunction
from skylift.engine.outputs import ModelOutput


def cross_entropy(out: ModelOutput) -> torch.Tensor:
    """Next-token prediction, for SFT and pretraining. Normalise it by "tokens"."""
    return -out.total_logprob()


def with_token_accuracy(loss: LossFunction) -> LossFunction:
    """`loss` with the metric "token_accuracy": how often the model's likeliest token is the right one."""

    def both(out: ModelOutput) -> dict[str, torch.Tensor]:
        correct, result = out.is_correct.sum(), loss(out)
        return {"token_accuracy": correct, **(result if isinstance(result, Mapping) else {"loss": result})}

    return both
