"""Learning-rate schedules: linear warm-up, then constant, linear, cosine or warmup-stable-decay (WSD)."""

import math

from skylift.config import Config, OptimConfig


def learning_rate(step: int, steps: int, peak: float, options: OptimConfig) -> float:
    """`step` counts from 1. No step has rate zero: warm-up starts above it, and decay would reach it one step later."""
    start = options.warmup_steps(steps)
    if step <= start:
        return peak * step / start
    if options.schedule == "constant":
        return peak
    if options.decay_after is not None:
        start = max(start, options.decay_after)
    elif options.schedule == "wsd":
        start = max(start, steps - math.ceil(steps * options.decay_share))
    progress = max(0, step - 1 - start) / max(1, steps - start)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if options.schedule == "cosine" else 1 - progress
    return options.min_lr + (peak - options.min_lr) * remaining


def describe_longer_schedule(step: int, before: int, now: int, config: Config) -> str:
    """For a run that goes on after `step`, and whose length was raised from `before` steps."""
    old, new = (learning_rate(step, steps, config.lr or 0.0, config.optim) for steps in (before, now))
    longer = f"The run now has {now:,} steps, where it had {before:,}."
    if old == new:
        return f"{longer} The learning rate goes on from {old:.3g}."
    return (
        f"{longer} The schedule is that of the new length, so the learning rate jumps from {old:.3g} to "
        f"{learning_rate(step + 1, now, config.lr or 0.0, config.optim):.3g}. --fork can go on with another."
    )
