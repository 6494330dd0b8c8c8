"""The losses of RL. A sequence's `facts` hold what is known before the pass, its share of the step's mean included."""

from dataclasses import dataclass

import numpy as np
import torch

from skylift.config import RlConfig
from skylift.losses.base import Objective, Outputs, Terms
from skylift.types import Sample


@dataclass
class Experience:
    """Each array has an entry for each sampled token."""

    sampled: np.ndarray  # the generator's log-probabilities
    advantages: np.ndarray
    routes: np.ndarray | None = None
    old: np.ndarray | None = None  # the trainer's, before this rollout's first update; None during the only one
    reference: np.ndarray | None = None
    weight: float = 0.0  # of each token's loss
    share: float = 0.0  # of each token in the logged means


@dataclass(frozen=True)
class Target:
    returns: np.ndarray
    old: np.ndarray  # the critic's values before this rollout's first update
    weight: float


def _joined(outputs: Outputs, name: str, lengths: list[int]) -> torch.Tensor:
    parts = (getattr(sequence.metadata, name) for sequence in outputs.sequences)
    return outputs.constant(np.concatenate([np.broadcast_to(x, n) for x, n in zip(parts, lengths, strict=True)]))


class Policy(Objective):
    """PPO's clipped surrogate (arXiv:1707.06347). GSPO (2507.18071) and RLOO have one ratio for a whole sample."""

    def __init__(self, options: RlConfig) -> None:
        self._options = options
        # The generator's weights were older, or its kernels are another program's.
        self._corrects = options.staleness > 0 or options.engine == "vllm"

    def size(self, samples: list[Sample]) -> int:
        return 1

    def terms(self, outputs: Outputs) -> Terms:
        options, first = self._options, outputs.sequences[0].metadata
        lengths = [len(sequence.metadata.sampled) for sequence in outputs.sequences]
        logprobs, entropies = (
            outputs.with_entropies() if options.entropy else (torch.cat(outputs.token_logprobs()), None)
        )
        advantages, sampled, weight, share = (
            _joined(outputs, x, lengths) for x in ("advantages", "sampled", "weight", "share")
        )
        old = logprobs.detach() if first.old is None else _joined(outputs, "old", lengths)
        change = logprobs - old
        if options.variant in ("gspo", "rloo"):
            whole = (part.mean() if options.variant == "gspo" else part.sum() for part in change.split(lengths))
            change = torch.cat([value.expand(length) for value, length in zip(whole, lengths, strict=True)])
        ratio = change.exp()
        gain, capped = (
            ratio * advantages,
            ratio.clamp(1 - options.clip, 1 + (options.clip_high or options.clip)) * advantages,
        )
        losses = -torch.minimum(gain, capped)
        if self._corrects:  # truncated importance sampling
            losses = losses * (old - sampled).exp().clamp(max=options.correction_cap)
        logged = {"logprob_gap": (old - sampled).abs(), "clipped": (capped < gain).float()}
        if options.kl:
            gap = _joined(outputs, "reference", lengths) - logprobs
            logged["kl"] = gap.exp() - gap - 1
            losses = losses + options.kl * logged["kl"]
        if entropies is not None:
            logged["entropy"], losses = entropies, losses - options.entropy * entropies
        return {"loss": (weight * losses).sum(), **{name: (share * x.detach()).sum() for name, x in logged.items()}}


class Value(Objective):
    """The critic's squared error, with its change clipped."""

    def __init__(self, options: RlConfig) -> None:
        self._clip = options.value_clip

    def size(self, samples: list[Sample]) -> int:
        return 1

    def terms(self, outputs: Outputs) -> Terms:
        values, lengths = outputs.scores(), [len(sequence.metadata.old) for sequence in outputs.sequences]
        returns, old, weight = (_joined(outputs, name, lengths) for name in ("returns", "old", "weight"))
        near = old + (values - old).clamp(-self._clip, self._clip)
        return {"loss": (weight * torch.maximum((values - returns).square(), (near - returns).square())).sum() / 2}
