"""PPO with a critic and GAE. One step is one rollout, and all the updates of both models that are made on it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any, Final

import numpy as np

import skylift

OPTIONS = {"ppo": ["rl", "rl.critic", "rl.critic_lr", "rl.gamma", "rl.gae_lambda", "rl.value_clip"]}
VIEW: Final = "prompts"


def configure(config: skylift.Config) -> skylift.Config:
    lr = (1e-5 if config.lora.rank else 1e-6) if config.lr is None else config.lr
    critic_lr = lr if config.rl.critic_lr is None else config.rl.critic_lr
    return config.updated({"lr": lr, "rl.critic_lr": critic_lr, "rl.group_size": config.rl.group_size or 1})


def check_effects(config: skylift.Config) -> None:
    """Name the options that this loop will not read."""
    if config.loss:
        terms = ["rl.clip", "rl.clip_high", "rl.entropy", "rl.correction_cap"]
        config.refuse_changed(terms, "is for the built-in loss, which --loss replaces")
    if config.rl.updates * config.rl.mini_batches == 1:
        reason = "needs --rl.updates or --rl.mini-batches above 1, since nothing has moved in a rollout's first update"
        config.warn_changed(["rl.clip", "rl.clip_high", "rl.value_clip"], reason)


def train(config: skylift.Config, rows: Any, loss: skylift.LossFunction | None, callbacks: list[Any]) -> None:
    check_effects(config)
    data = skylift.load_data(config, rows, view=VIEW)
    data.require(["prompts"], "ppo")
    policy, options = skylift.Trainer(config, data, balance_experts=False), config.rl
    critic = skylift.Trainer.from_pretrained(options.critic or policy.config.model, head="score", like=policy)
    cap = options.correction_cap if options.is_off_policy else None
    terms: dict[str, Any] = {"clip_high": options.clip_high, "kl": options.kl, "entropy": options.entropy}
    policy_loss = loss or partial(skylift.losses.ppo_clip, clip=options.clip, correction_cap=cap, **terms)
    value_loss = partial(skylift.losses.clipped_value, clip=options.value_clip)

    def sample_and_score(sampler: skylift.Sampler, next_prompts: Callable[[], Any], step: int) -> Any:
        own = sampler.generate(next_prompts(), options.group_size or 1, seed=config.seed)
        sampler.score(own, step)
        return (groups := sampler.gather(own)), skylift.rollout_metrics(groups)

    def validate() -> dict[str, float]:
        return skylift.greedy_validation(run)

    with skylift.Run(
        config.output, policy, data=data, state={"critic": critic}, validate=validate, callbacks=callbacks, export=True
    ) as run:
        rollouts = skylift.RolloutQueue(run, sample_and_score)
        for _ in run.steps():
            rollout, began = next(rollouts), time.perf_counter()
            actions, states = with_advantages([x for group in rollout.groups for x in group], critic, options)
            minibatches = split(rollout.groups, options.mini_batches) * options.updates
            if len(minibatches) > 1:  # in the only update, the old policy is the present one
                old = policy.logprobs(actions, temperature=options.temperature)
                actions = [sample.with_inputs(old_logprobs=x) for sample, x in zip(actions, old, strict=True)]
            if options.kl:
                first = policy.logprobs(actions, temperature=options.temperature, reference=True)
                actions = [sample.with_inputs(reference_logprobs=x) for sample, x in zip(actions, first, strict=True)]
            updates, value_losses = [], []
            critic_lr = (options.critic_lr or 0.0) * (run.lr / config.lr if config.lr else 1.0)
            for part in minibatches:
                policy.forward_backward(actions[part], policy_loss, normalize="tokens", temperature=options.temperature)
                updates.append(policy.optim_step(run.lr))
                critic.forward_backward(states[part], value_loss, normalize="tokens")
                value_losses.append(critic.optim_step(critic_lr)["loss"])
            run.log(skylift.Metrics.mean(updates) | {"value_loss": fmean(value_losses)} | rollout.metrics)
            run.log({"tokens": rollout.tokens, "computed_tokens": sum(update["computed_tokens"] for update in updates)})
            run.log({"lr": run.lr, "update_seconds": time.perf_counter() - began})


def with_advantages(
    episodes: list[skylift.Episode], critic: skylift.Trainer, options: skylift.RlConfig
) -> tuple[list[skylift.Sample], list[skylift.Sample]]:
    """The samples that the policy and the critic train on."""
    # The value of a token is read where the policy chose it, which is at the position before.
    states = [skylift.Sample(replace(x, mask=np.roll(x.mask, -1), routes=None) for x in y.sample) for y in episodes]
    values = [x.cpu().numpy() for x in critic.scores(states)]
    gae = partial(skylift.advantages.gae, gamma=options.gamma, lam=options.gae_lambda)
    advantages = [gae(episode.reward or 0.0, x) for episode, x in zip(episodes, values, strict=True)]
    whitened = skylift.advantages.whiten(advantages)
    actions = [episode.sample.with_inputs(advantage=x) for episode, x in zip(episodes, whitened, strict=True)]
    targets = zip(states, values, advantages, strict=True)
    return actions, [state.with_inputs(old_values=value, returns=value + x) for state, value, x in targets]


def split(groups: list[list[skylift.Episode]], parts: int) -> list[slice]:
    """Minibatches of whole groups, as slices of all the episodes."""
    starts = [0, *accumulate(map(len, groups))]
    return [slice(*bounds) for bounds in pairwise(sorted({starts[len(groups) * x // parts] for x in range(parts + 1)}))]
