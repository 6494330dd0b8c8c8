"""GRPO, with Dr. GRPO, GSPO and RLOO as variants, and DAPO. One step is one rollout, and all the updates made on it."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Final

import skylift

OPTIONS = {"grpo": ["rl", "rl.variant"], "dapo": ["rl", "rl.max_rounds", "rl.overlong"]}
VIEW: Final = "prompts"
_DAPO_CLIP_HIGH = 0.28


def configure(config: skylift.Config) -> skylift.Config:
    options = config.rl
    if options.group_size == 1:
        raise skylift.SkyliftError(f"--method {config.method} compares the samples of a prompt. Raise --rl.group-size.")
    if (options.overlong or 0) > options.max_new_tokens:
        raise skylift.SkyliftError("--rl.overlong is more than --rl.max-new-tokens. Lower it.")
    defaults: dict[str, Any] = {"rl.group_size": options.group_size or 8}
    if config.lr is None:
        defaults["lr"] = 1e-5 if config.lora.rank else 1e-6
    if config.method == "dapo":
        overlong = options.max_new_tokens // 5 if options.overlong is None else options.overlong
        defaults |= {"rl.clip_high": options.clip_high or _DAPO_CLIP_HIGH, "rl.overlong": overlong}
    return config.updated(defaults)


def check_effects(config: skylift.Config) -> None:
    """Name the options that this loop will not read."""
    options = config.rl
    clips = (
        ["rl.clip"] if (config.method, options.clip_high) == ("dapo", _DAPO_CLIP_HIGH) else ["rl.clip", "rl.clip_high"]
    )
    if config.loss:
        terms = [*clips, "rl.entropy", "rl.correction_cap"]
        config.refuse_changed(terms, "is for the built-in loss, which --loss replaces")
    if options.updates * options.mini_batches == 1:
        reason = "needs --rl.updates or --rl.mini-batches above 1, since the ratio is 1 in a rollout's first update"
        config.warn_changed([*clips, "rl.variant"] if options.variant == "gspo" else clips, reason)
    normalised = options.variant in ("grpo", "gspo") and not options.overlong
    if normalised and len(options.reward_weights) == 1 and 0 < options.reward_weights[0] != 1:
        config.warn_changed(["rl.reward_weights"], "needs a second reward, since advantages are normalised")


def train(config: skylift.Config, rows: Any, loss: skylift.LossFunction | None, callbacks: list[Any]) -> None:
    check_effects(config)
    data = skylift.load_data(config, rows, view=VIEW)
    data.require(["prompts"], config.method)
    # Balancing the experts would pull on a policy that has its reward to follow.
    trainer, options = skylift.Trainer(config, data, balance_experts=False), config.rl
    # A sample without advantage has no gradient, unless another term needs it.
    balances = config.moe.aux_weight or config.moe.seq_aux_weight or config.moe.z_weight or config.moe.bias_rate
    trains_all = loss or options.kl or options.entropy or balances
    loss = loss or partial(
        skylift.losses.ppo_clip,
        clip=options.clip,
        clip_high=options.clip_high,
        ratio="mean" if options.variant == "gspo" else "sum" if options.variant == "rloo" else "token",
        kl=options.kl,
        entropy=options.entropy,
        correction_cap=options.correction_cap if options.is_off_policy else None,
    )

    def validate() -> dict[str, float]:
        return skylift.greedy_validation(run)

    with skylift.Run(config.output, trainer, data=data, validate=validate, callbacks=callbacks, export=True) as run:
        rollouts = skylift.RolloutQueue(run, partial(sample_and_score, config))
        for _ in run.steps():
            rollout, began = next(rollouts), time.perf_counter()
            groups = [with_advantages(group, options) for group in rollout.groups]
            minibatches = [
                with_weights(samples, config, bool(trains_all)) for samples in split(groups, options.mini_batches)
            ]
            if len(minibatches) * options.updates > 1:  # in the only update, the old policy is the present one
                minibatches = [with_logprobs(trainer, samples, "old_logprobs") for samples in minibatches]
            if options.kl:
                minibatches = [with_logprobs(trainer, samples, "reference_logprobs") for samples in minibatches]
            updates = []
            for samples in minibatches * options.updates:
                trainer.forward_backward(samples, loss, normalize="tokens", temperature=options.temperature)
                updates.append(trainer.optim_step(run.lr))
            run.log(skylift.Metrics.mean(updates) | rollout.metrics)
            run.log({"tokens": rollout.tokens, "computed_tokens": sum(update["computed_tokens"] for update in updates)})
            run.log({"lr": run.lr, "update_seconds": time.perf_counter() - began})


def sample_and_score(
    config: skylift.Config, sampler: skylift.Sampler, next_prompts: Callable[[], dict[int, skylift.Sample]], step: int
) -> tuple[list[list[skylift.Episode]], dict[str, float]]:
    """DAPO's dynamic sampling draws further batches, until a batch's worth of prompts have rewards that differ."""
    dynamic, groups = config.method == "dapo", []
    for _ in range(config.rl.max_rounds if dynamic else 1):
        prompts = next_prompts()
        own = sampler.generate(prompts, config.rl.group_size or 1, seed=config.seed)
        sampler.score(own, step)
        groups += sampler.gather(own)
        varied = [group for group in groups if len({episode.reward for episode in group} - {None}) > 1]
        if len(varied) >= len(prompts):
            break
    return ((varied or groups)[: len(prompts)] if dynamic else groups), skylift.rollout_metrics(groups)


def with_advantages(group: list[skylift.Episode], options: skylift.RlConfig) -> list[skylift.Sample]:
    penalty = partial(skylift.advantages.overlong_penalty, limit=options.max_new_tokens, buffer=options.overlong or 0)
    rewards = [(episode.reward or 0.0) + penalty(episode.length) for episode in group]
    advantages = skylift.advantages.group_relative(rewards, options.variant)
    return [episode.sample.with_inputs(advantage=x) for episode, x in zip(group, advantages, strict=True)]


def split(groups: list[list[skylift.Sample]], parts: int) -> list[list[skylift.Sample]]:
    """Into minibatches of whole groups."""
    bounds = sorted({len(groups) * part // parts for part in range(parts + 1)})
    return [[sample for group in groups[start:end] for sample in group] for start, end in pairwise(bounds)]


def with_weights(samples: list[skylift.Sample], config: skylift.Config, trains_all: bool) -> list[skylift.Sample]:
    """Those worth training, weighted so that the mean over their tokens is the method's mean over all of `samples`."""
    trained = [x for x in samples if trains_all or x[0].loss_inputs["advantage"]] or [
        min(samples, key=lambda x: len(x[0]))
    ]
    tokens, all_tokens = (sum(sample.num_supervised for sample in each) for each in (trained, samples))
    if config.method == "dapo":
        return [sample.with_inputs(weight=tokens / all_tokens) for sample in trained]
    fixed_length = config.rl.max_new_tokens if config.rl.variant == "dr_grpo" else None
    return [x.with_inputs(weight=tokens / (len(samples) * (fixed_length or x.num_supervised))) for x in trained]


def with_logprobs(trainer: skylift.Trainer, samples: list[skylift.Sample], name: str) -> list[skylift.Sample]:
    reference = name == "reference_logprobs"
    logprobs = trainer.logprobs(samples, temperature=trainer.config.rl.temperature, reference=reference)
    return [sample.with_inputs(**{name: values}) for sample, values in zip(samples, logprobs, strict=True)]
