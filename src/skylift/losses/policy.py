"""The losses of RL."""

from typing import Literal

import torch

from skylift.engine.outputs import ModelOutput


def ppo_clip(
    out: ModelOutput,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    ratio: Literal["token", "mean", "sum"] = "token",
    kl: float = 0.0,
    entropy: float = 0.0,
    correction_cap: float | None = None,
) -> dict[str, torch.Tensor]:
    """PPO's clipped surrogate (arXiv:1707.06347), on the `sample` of episodes. Normalise by "tokens".

    Its inputs are `advantage`; `old_logprobs`, unless the weights are still those that sampled; `reference_logprobs`,
    with `kl`; and optionally a `weight` for each token. `ratio` "mean" (GSPO, arXiv:2507.18071) and "sum" (RLOO) use
    one importance ratio for a whole sequence. `correction_cap` turns on truncated importance sampling, for a sampler
    with older weights or other kernels.
    """
    metrics = {"entropy": out.entropy} if entropy else {}
    old = out.inputs.get("old_logprobs", out.logprobs.detach())
    sampled, advantage, log_ratios = (
        out.inputs.get("sampled_logprobs", old),
        out.inputs["advantage"],
        out.logprobs - old,
    )
    if ratio != "token":
        log_ratios = out.repeat_by_token(out.sum_by_sequence(log_ratios) / (out.lengths if ratio == "mean" else 1))
    ratios = log_ratios.exp()
    unclipped, clipped = ratios * advantage, ratios.clamp(1 - clip, 1 + (clip_high or clip)) * advantage
    losses = -torch.minimum(unclipped, clipped)
    if correction_cap:
        losses = losses * (old - sampled).exp().clamp(max=correction_cap)
    metrics |= {"logprob_gap": (old - sampled).abs(), "clipped": (clipped < unclipped).float()}
    if kl:
        gap = out.inputs["reference_logprobs"] - out.logprobs
        metrics["kl"] = gap.exp() - gap - 1
        losses = losses + kl * metrics["kl"]
    if entropy:
        losses = losses - entropy * out.entropy
    return {"loss": (out.inputs.get("weight", 1.0) * losses).sum(), **{name: x.sum() for name, x in metrics.items()}}


def clipped_value(out: ModelOutput, *, clip: float = 0.2) -> torch.Tensor:
    """A critic's squared error against `returns`, with its move from `old_values` clipped. Normalise by "tokens"."""
    returns, old = out.inputs["returns"], out.inputs["old_values"]
    near = old + (out.scores - old).clamp(-clip, clip)
    return torch.maximum((out.scores - returns).square(), (near - returns).square()).sum() / 2
