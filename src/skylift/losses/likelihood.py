"""Next-token prediction, for fine-tuning and pretraining: the mean over the step's supervised tokens."""

from skylift.losses.base import Objective, Outputs, Terms
from skylift.types import Sample


class Likelihood(Objective):
    def size(self, samples: list[Sample]) -> int:
        return sum(int(sequence.mask.sum()) for sample in samples for sequence in sample)

    def terms(self, outputs: Outputs) -> Terms:
        return {"loss": -outputs.total_logprob()}
