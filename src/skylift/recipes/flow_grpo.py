"""GRPO for flow models, as in DanceGRPO. One step draws a group of pictures for each prompt, and makes all the updates.

The policy is a sampler whose steps add noise, and each of a picture's steps gets that picture's advantage.
"""

from __future__ import annotations

import time
from functools import partial
from itertools import chain, pairwise
from typing import Any, Final

import numpy as np

import skylift

_OWN = ["diffusion.eta", "diffusion.timestep_fraction", "diffusion.same_noise", "diffusion.clip"]
OPTIONS = {"flow-grpo": ["diffusion", "rl", *_OWN]}
VIEW: Final = None  # it has no tokens
_LARGEST_ADVANTAGE = 5.0


def configure(config: skylift.Config) -> skylift.Config:
    options, steps = config.rl, config.diffusion.denoising_steps or 16
    group_size = options.group_size or 8
    if not options.reward:
        raise skylift.SkyliftError("--method flow-grpo needs --rl.reward: model:CLIP or FILE.py:FUNCTION.")
    if group_size == 1:
        raise skylift.SkyliftError("--method flow-grpo compares the pictures of a prompt. Raise --rl.group-size.")
    if steps == 1:
        raise skylift.SkyliftError("the last denoising step is not trained on. Raise --diffusion.denoising-steps.")
    if options.mini_batches > (*config.batch_ramp, config.batch_size)[0] * group_size:
        raise skylift.SkyliftError("--rl.mini-batches is more than the pictures in a step. Lower it.")
    config.refuse_changed(["diffusion.denoiser"], "would leave some steps of each picture untrained")
    config.refuse_changed(["diffusion.scheduler_shift"], "is how pictures are drawn anyway, without --diffusion.shift")
    if config.loss:
        config.refuse_changed(["diffusion.clip"], "is for the built-in loss, which --loss replaces")
    elif options.updates * options.mini_batches == 1:
        reason = "needs --rl.updates or --rl.mini-batches above 1, since the ratio is 1 in a rollout's first update"
        config.warn_changed(["diffusion.clip"], reason)
    lr = (1e-4 if config.lora.rank else 1e-5) if config.lr is None else config.lr
    return config.updated({"lr": lr, "rl.group_size": group_size, "diffusion.denoising_steps": steps})


def train(config: skylift.Config, rows: Any, loss: skylift.LossFunction | None, callbacks: list[Any]) -> None:
    trainer, options, drawing = skylift.DiffusionTrainer(config), config.rl, config.diffusion
    data = trainer.load_data(rows, view="prompts")
    surrogate = loss or partial(skylift.losses.flow_grpo, clip=drawing.clip, kl=options.kl)

    def validate() -> dict[str, float]:
        """Without the policy's noise, as the pipeline would draw, and from the same start every time."""
        trainer.log_samples(run)
        groups = (group for batch in data.validation_batches() for group in trainer.score(trainer.sample(batch)))
        return skylift.Metrics.mean(chain.from_iterable(groups))

    with skylift.Run(config.output, trainer, data=data, validate=validate, callbacks=callbacks, export=True) as run:
        for step in run.steps():
            began, size = time.perf_counter(), options.group_size or 1
            groups = trainer.sample(data.next_batch(), size, eta=drawing.eta, same_noise=drawing.same_noise)
            scores, sampled = trainer.score(groups), time.perf_counter()
            rewards = [[each["reward"] for each in group] for group in scores]
            pictures = with_advantages(groups, rewards, drawing.timestep_fraction, [config.seed, step])
            updates = []
            for samples in split(pictures, options.mini_batches) * options.updates:
                trainer.forward_backward(samples, surrogate, reference=bool(options.kl))
                updates.append(trainer.optim_step(run.lr))
            run.log(skylift.Metrics.mean(updates) | skylift.Metrics.mean(chain.from_iterable(scores)))
            run.log({name: sum(update[name] for update in updates) for name in ("tokens", "computed_tokens")})
            run.log({"reward_std": np.std(rewards, axis=1).mean(), "lr": run.lr})
            run.log({"rollout_seconds": sampled - began, "update_seconds": time.perf_counter() - sampled})


def with_advantages(
    groups: list[list[skylift.Drawing]], rewards: list[list[float]], fraction: float, seed: list[int]
) -> list[list[skylift.DiffusionSample]]:
    """For each picture, a random `fraction` of its steps, with its reward relative to its group's."""
    random, pictures = np.random.default_rng(seed), []
    for group, own in zip(groups, rewards, strict=True):
        advantages = skylift.advantages.group_relative(own).clip(-_LARGEST_ADVANTAGE, _LARGEST_ADVANTAGE)
        for picture, advantage in zip(group, advantages.tolist(), strict=True):
            chosen = random.permutation(len(picture.steps))[: max(1, int(fraction * len(picture.steps)))]
            pictures.append([picture.steps[index].with_inputs(advantage=advantage) for index in sorted(chosen)])
    return pictures


def split(pictures: list[list[skylift.DiffusionSample]], parts: int) -> list[list[skylift.DiffusionSample]]:
    """Into minibatches of whole pictures."""
    bounds = [len(pictures) * part // parts for part in range(parts + 1)]
    return [list(chain.from_iterable(pictures[start:end])) for start, end in pairwise(bounds)]
