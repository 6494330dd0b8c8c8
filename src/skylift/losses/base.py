"""What an objective sees, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from skylift.types import Sample, Sequence


class Outputs(Protocol):
    """The model's results on some of a step's sequences. The two answers of a pair are neighbours, chosen first."""

    @property
    def sequences(self) -> list[Sequence]: ...

    def total_logprob(self) -> torch.Tensor:
        """`logprobs().sum()`, for less work."""

    def logprobs(self) -> torch.Tensor:
        """[sequences] the summed log-probabilities of each one's supervised tokens."""

    def token_logprobs(self) -> list[torch.Tensor]:
        """For each sequence, the log-probability of each supervised token."""

    def with_entropies(self) -> tuple[torch.Tensor, torch.Tensor]:
        """[supervised tokens] the log-probability of each, and the entropy of the choice."""

    def scores(self) -> torch.Tensor:
        """[supervised tokens] a reward model's score at each, in order."""

    def constant(self, values: Iterable[float]) -> torch.Tensor:
        """Host numbers as an fp32 tensor beside the others."""


# Sums over the sequences at hand. Divided by the objective's `size` of the whole step, "loss" is what is minimised,
# and the rest are logged.
Terms = dict[str, torch.Tensor]
Loss = Callable[[Outputs], Terms]
Measure = Callable[[list[Sequence]], torch.Tensor]  # `logprobs` of any sequences, without gradients


class Objective(ABC):
    paired = False  # whether a sample's sequences must be in one micro-batch

    @abstractmethod
    def size(self, samples: list[Sample]) -> int:
        """What the loss of these samples is a mean over."""

    @abstractmethod
    def terms(self, outputs: Outputs) -> Terms: ...

    def adapt(self, sample: Sample) -> Sample:
        """The sample as `terms` wants to see it."""
        return sample

    def for_step(self, samples: list[Sample], measure: Measure) -> Loss:
        """The loss of one step. Override this if it depends on a statistic of the whole step."""
        return self.terms

    def needs_reference(self, samples: list[Sample]) -> list[Sequence]:
        """The sequences whose log-probabilities under the starting model a step on `samples` will ask for."""
        return []
