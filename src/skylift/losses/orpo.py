"""ORPO (arXiv:2403.07691): the likelihood of the chosen chats, plus a penalty on the odds of the rejected answers.

As in TRL, the likelihood term is a mean over all the tokens of the step's chosen chats, prompts included.
"""

from functools import partial

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from skylift.config import DpoConfig
from skylift.losses.base import Loss, Measure, Objective, Outputs, Terms
from skylift.losses.preference import reward_terms
from skylift.types import Sample, Sequence


class Orpo(Objective):
    paired = True

    def __init__(self, options: DpoConfig) -> None:
        assert options.beta is not None
        self._beta = options.beta

    def size(self, samples: list[Sample]) -> int:
        return len(samples)

    def adapt(self, sample: Sample) -> Sample:
        """Supervise all of the chosen chat, and label the tokens that are its answer."""
        chosen, rejected = sample
        return Sample((Sequence(chosen.tokens, np.arange(len(chosen)) > 0, tuple(chosen.mask[1:].tolist())), rejected))

    def for_step(self, samples: list[Sample], measure: Measure) -> Loss:
        return partial(self.terms, tokens_per_pair=sum(len(chosen) - 1 for chosen, _ in samples) / len(samples))

    def terms(self, outputs: Outputs, tokens_per_pair: float = 1.0) -> Terms:
        logprobs = outputs.token_logprobs()
        means = []
        for chosen, whole, rejected in zip(outputs.sequences[::2], logprobs[::2], logprobs[1::2], strict=True):
            means += [(whole * outputs.constant(chosen.labels)).sum() / sum(chosen.labels), rejected.mean()]
        per_token = torch.stack(means).view(-1, 2)
        log_odds = per_token - torch.log(-torch.expm1(per_token.clamp(max=-1e-7)))
        likelihood = torch.cat(logprobs[::2]).sum() / tokens_per_pair
        loss = -likelihood - self._beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1]).sum()
        return {"loss": loss, **reward_terms(self._beta * per_token)}
