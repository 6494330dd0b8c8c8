"""Learning-rate schedules: linear warm-up, then constant, linear, cosine or warmup-stable-decay (WSD)."""

import math

from skylift.config import OptimConfig


def learning_rate(step: int, steps: int, peak: float, options: OptimConfig) -> float:
    """`step` counts from 1. No step has rate zero: warm-up starts above it, and decay would reach it one step later."""
    if step <= options.warmup:
        return peak * step / options.warmup
    if options.schedule == "constant":
        return peak
    start = options.warmup
    if options.schedule == "wsd":
        start = max(start, steps - math.ceil(steps * options.decay_share))
    progress = max(0, step - 1 - start) / max(1, steps - start)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if options.schedule == "cosine" else 1 - progress
    return options.min_lr + (peak - options.min_lr) * remaining
