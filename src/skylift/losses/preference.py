"""Losses on preferences. Those on pairs rely on `keep_together`, which puts a rejected answer after its chosen."""

from typing import Literal

import torch
import torch.nn.functional as F

from skylift.engine.outputs import ModelOutput


def dpo(
    out: ModelOutput,
    *,
    beta: float = 0.1,
    variant: Literal["sigmoid", "ipo", "hinge", "simpo"] = "sigmoid",
    label_smoothing: float = 0.0,
    margin: float = 0.5,
    sft_weight: float = 0.0,
) -> dict[str, torch.Tensor]:
    """DPO (arXiv:2305.18290), IPO (2310.12036), hinge (2309.06657) or SimPO (2405.14734). Normalise by "samples".

    All but SimPO read the input `reference_logprob`: each sequence's summed log-probability under the reference.
    `sft_weight` adds the chosen answer's mean cross-entropy, as in RPO (2404.19733).
    """
    logprobs = out.sum_by_sequence(out.logprobs)
    log_ratios = logprobs / out.lengths if variant == "simpo" else logprobs - out.sequence_inputs["reference_logprob"]
    rewards = beta * log_ratios
    margins = _chosen_minus_rejected(rewards) - (margin if variant == "simpo" else 0.0)
    if variant == "hinge":
        losses = torch.relu(1 - margins)
    elif variant == "ipo":  # per token, as in its authors' experiments
        losses = (_chosen_minus_rejected(log_ratios / out.lengths) - 1 / (2 * beta)) ** 2
    else:
        losses = -(1 - label_smoothing) * F.logsigmoid(margins) - label_smoothing * F.logsigmoid(-margins)
    if not sft_weight:
        return {"loss": losses.sum(), **_reward_metrics(rewards)}
    sft_loss = -(logprobs / out.lengths)[0::2].sum()
    return {"loss": losses.sum() + sft_weight * sft_loss, "sft_loss": sft_loss, **_reward_metrics(rewards)}


def orpo(out: ModelOutput, *, tokens_per_pair: float, beta: float = 0.1) -> dict[str, torch.Tensor]:
    """ORPO (arXiv:2403.07691). Normalise by "samples".

    As in TRL, the likelihood term is a mean over all tokens of the step's chosen chats, prompts included. So the whole
    chosen chat is supervised, `tokens_per_pair` is its mean length over the step, and the inputs `is_chosen` and
    `is_answer` mark the tokens with 1.
    """
    is_answer = out.inputs["is_answer"]
    means = out.sum_by_sequence(out.logprobs * is_answer) / out.sum_by_sequence(is_answer)
    log_odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))
    likelihood = (out.logprobs * out.inputs["is_chosen"]).sum() / tokens_per_pair
    loss = -likelihood - beta * F.logsigmoid(_chosen_minus_rejected(log_odds)).sum()
    return {"loss": loss, **_reward_metrics(beta * means)}


def kto(
    out: ModelOutput,
    *,
    kl: torch.Tensor | float,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> dict[str, torch.Tensor]:
    """KTO (arXiv:2402.01306), with the inputs `label` (1 or 0) and `reference_logprob`. Normalise by "samples".

    `kl` is the baseline. It is estimated over the whole step, so that micro-batches do not change it.
    """
    log_ratios = out.sum_by_sequence(out.logprobs) - out.sequence_inputs["reference_logprob"]
    signs = 2 * out.sequence_inputs["label"] - 1
    margins = signs * beta * (log_ratios - kl)
    return {
        "loss": (torch.where(signs > 0, desirable_weight, undesirable_weight) * torch.sigmoid(-margins)).sum(),
        "reward_margin": margins.sum(),
        "reward_accuracy": (margins > 0).sum(),
        "kl": (torch.ones_like(signs) * kl).sum(),
    }


def bradley_terry(out: ModelOutput) -> dict[str, torch.Tensor]:
    """For a reward model on pairs: the chosen answer should score higher. Normalise by "samples"."""
    return {"loss": -F.logsigmoid(_chosen_minus_rejected(out.scores)).sum(), **_reward_metrics(out.scores)}


def pointwise_reward(out: ModelOutput) -> dict[str, torch.Tensor]:
    """For a reward model on the input `label` (1 or 0) of whole answers or of their steps. Normalise by "tokens"."""
    labels = out.inputs["label"]
    return {
        "loss": F.binary_cross_entropy_with_logits(out.scores, labels, reduction="sum"),
        "reward_accuracy": ((out.scores > 0) == (labels > 0.5)).sum(),
    }


def _chosen_minus_rejected(values: torch.Tensor) -> torch.Tensor:
    return values[0::2] - values[1::2]


def _reward_metrics(rewards: torch.Tensor) -> dict[str, torch.Tensor]:
    chosen, rejected = rewards.detach().view(-1, 2).unbind(dim=1)
    return {
        "reward_margin": (chosen - rejected).sum(),
        "reward_accuracy": (chosen > rejected).sum(),
        "reward_chosen": chosen.sum(),
        "reward_rejected": rejected.sum(),
    }
