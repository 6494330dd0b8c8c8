"""Losses on a chosen and a rejected answer: the mean over the step's pairs."""

from collections.abc import Callable

import torch
from torch.nn.functional import logsigmoid

from skylift.config import DpoConfig
from skylift.losses.base import Objective, Outputs, Terms
from skylift.types import Sample, Sequence

Reference = Callable[[Sequence], float]  # a sequence's summed log-probability under the starting model


def reward_terms(rewards: torch.Tensor) -> Terms:
    """What to log of `rewards` [pairs, 2]."""
    chosen, rejected = rewards.detach().unbind(dim=1)
    return {
        "reward_margin": (chosen - rejected).sum(),
        "reward_accuracy": (chosen > rejected).sum(),
        "reward_chosen": chosen.sum(),
        "reward_rejected": rejected.sum(),
    }


def _gap(values: torch.Tensor) -> torch.Tensor:
    return values[:, 0] - values[:, 1]


class Preference(Objective):
    """DPO (arXiv:2305.18290), IPO (2310.12036), hinge (2309.06657) and SimPO (2405.14734)."""

    paired = True

    def __init__(self, options: DpoConfig, reference: Reference) -> None:
        assert options.beta is not None
        self._options, self._beta, self._reference = options, options.beta, reference
        self._has_reference = options.loss != "simpo"

    def size(self, samples: list[Sample]) -> int:
        return len(samples)

    def needs_reference(self, samples: list[Sample]) -> list[Sequence]:
        return [sequence for sample in samples for sequence in sample] if self._has_reference else []

    def terms(self, outputs: Outputs) -> Terms:
        logprobs = outputs.logprobs().view(-1, 2)
        lengths = outputs.constant(sequence.mask.sum() for sequence in outputs.sequences).view(-1, 2)
        if self._has_reference:
            gains = logprobs - outputs.constant(map(self._reference, outputs.sequences)).view(-1, 2)
        else:
            gains = logprobs / lengths
        rewards = self._beta * gains
        match self._options.loss:
            case "sigmoid":
                losses = self._smoothed(_gap(rewards))
            case "simpo":
                losses = self._smoothed(_gap(rewards) - self._options.margin)
            case "hinge":
                losses = torch.relu(1 - _gap(rewards))
            case _:  # ipo: per token, as in its authors' experiments
                losses = (_gap(gains / lengths) - 1 / (2 * self._beta)) ** 2
        return {"loss": losses.sum(), **reward_terms(rewards)}

    def _smoothed(self, margins: torch.Tensor) -> torch.Tensor:
        wrong = self._options.label_smoothing
        return -(1 - wrong) * logsigmoid(margins) - wrong * logsigmoid(-margins)
