"""Losses for reward models."""

import torch.nn.functional as F

from skylift.losses.base import Objective, Outputs, Terms
from skylift.losses.preference import reward_terms
from skylift.types import Sample


class BradleyTerry(Objective):
    """The chosen answer should score above the rejected one: the mean over the step's pairs."""

    paired = True

    def size(self, samples: list[Sample]) -> int:
        return len(samples)

    def terms(self, outputs: Outputs) -> Terms:
        scores = outputs.scores().view(-1, 2)
        return {"loss": -F.logsigmoid(scores[:, 0] - scores[:, 1]).sum(), **reward_terms(scores)}


class Verdicts(Objective):
    """A score is the logit of "yes", for a whole answer or for each of its steps: the mean over the step's labels."""

    def size(self, samples: list[Sample]) -> int:
        return sum(len(sequence.labels) for sample in samples for sequence in sample)

    def terms(self, outputs: Outputs) -> Terms:
        scores = outputs.scores()
        labels = outputs.constant(label for sequence in outputs.sequences for label in sequence.labels)
        return {
            "loss": F.binary_cross_entropy_with_logits(scores, labels, reduction="sum"),
            "reward_accuracy": ((scores > 0) == (labels > 0.5)).sum(),
        }
