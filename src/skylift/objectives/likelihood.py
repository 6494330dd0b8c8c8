"""Next-token prediction, for fine-tuning and pretraining: the mean over the step's supervised tokens."""

from skylift.objectives.base import Objective, Outputs, Terms
from skylift.sample import Sample


class Likelihood(Objective):
    def size(self, samples: list[Sample]) -> int:
        return sum(int(sequence.mask.sum()) for sample in samples for sequence in sample)

    def terms(self, outputs: Outputs) -> Terms:
        return {"loss": -outputs.total_logprob()}
