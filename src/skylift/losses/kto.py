"""KTO (arXiv:2402.01306), on answers labelled yes or no: the mean over the step's answers."""

from functools import partial

import numpy as np
import torch

from skylift.config import DpoConfig
from skylift.losses.base import Loss, Measure, Objective, Outputs, Terms
from skylift.losses.preference import Reference
from skylift.types import Sample, Sequence


class Kto(Objective):
    def __init__(self, options: DpoConfig, reference: Reference, max_length: int) -> None:
        assert options.beta is not None
        self._options, self._beta, self._reference, self._max_length = options, options.beta, reference, max_length

    def size(self, samples: list[Sample]) -> int:
        return len(samples)

    def needs_reference(self, samples: list[Sample]) -> list[Sequence]:
        return [sample[0] for sample in samples] + self._mismatched(samples)

    def for_step(self, samples: list[Sample], measure: Measure) -> Loss:
        """The KL baseline is a mean over the whole step, so that micro-batches do not change it."""
        mismatched = self._mismatched(samples)
        reference = sum(map(self._reference, mismatched))
        return partial(self.terms, baseline=((measure(mismatched).sum() - reference) / len(mismatched)).clamp(min=0))

    def terms(self, outputs: Outputs, baseline: torch.Tensor | float = 0.0) -> Terms:
        gains = outputs.logprobs() - outputs.constant(map(self._reference, outputs.sequences))
        signs = outputs.constant(2 * sequence.labels[0] - 1 for sequence in outputs.sequences)
        weights = torch.where(signs > 0, self._options.desirable_weight, self._options.undesirable_weight)
        margins = signs * self._beta * (gains - baseline)
        return {
            "loss": (weights * torch.sigmoid(-margins)).sum(),
            "reward_margin": margins.detach().sum(),
            "reward_accuracy": (margins > 0).sum(),
            "kl": (torch.ones_like(signs) * baseline).sum(),
        }

    def _mismatched(self, samples: list[Sample]) -> list[Sequence]:
        """Each prompt with the answer of the sample before it."""
        sequences = [sample[0] for sample in samples]
        crossed = []
        for own, other in zip(sequences, sequences[-1:] + sequences[:-1], strict=True):
            prompt, answer = slice(own.mask.argmax()), slice(other.mask.argmax(), None)
            tokens = np.concatenate([own.tokens[prompt], other.tokens[answer]])
            mask = np.concatenate([own.mask[prompt], other.mask[answer]])
            crossed.append(Sequence(tokens[: self._max_length], mask[: self._max_length], media=own.media))
        return crossed
