"""Taking one step on all ranks, and taking it again if what spoiled it can be put right."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from skylift.console import warn
from skylift.distributed import signals
from skylift.engine.learner import Learner
from skylift.ops import kernels
from skylift.training.progress import Progress

_CALM_STEPS = 500  # without an overflow, after which the loss scale doubles
_LARGEST_SCALE = 2.0**24


@dataclass(frozen=True)
class Taken:
    values: dict[str, float]
    signal: int  # that any rank has had, or 0
    alarm: bool  # whether any rank has raised its own
    samples: int  # how far it moves the run's position


def take(engine: Learner, step: Any, lr: float, progress: Progress, caught: list[int], alarm: bool) -> Taken:
    """A step that is not finite changes no weight, so it can be repeated."""
    scaled = engine.dtype == torch.float16
    while True:
        engine.loss_scale = progress.loss_scale if scaled else 1.0
        taken = _once(engine, step, lr, caught, alarm)
        loss, norm = taken.values["loss"], taken.values["grad_norm"]
        if math.isfinite(loss + norm):
            break
        if scaled and math.isfinite(loss) and progress.loss_scale > 1:
            progress.loss_scale, progress.calm_steps = progress.loss_scale / 2, 0
        elif not any(engine.mesh.world.all_gather_object(kernels.recheck_finds_fault())):
            if not progress.skipped and (where := engine.culprit(step)):  # it costs a pass, so only the first time
                warn(f"in step {progress.step + 1}, the first value that is not finite is {where}.")
            break
        if engine.recorder:
            engine.recorder.take_back()
    if scaled:
        taken.values["loss_scale"] = progress.loss_scale
        progress.calm_steps += 1
        if progress.calm_steps == _CALM_STEPS:
            progress.loss_scale, progress.calm_steps = min(2 * progress.loss_scale, _LARGEST_SCALE), 0
    return taken


def _once(engine: Learner, step: Any, lr: float, caught: list[int], alarm: bool) -> Taken:
    terms, mesh = engine.train(step, lr), engine.mesh
    # Small numbers, so that their sums are exact in fp32.
    many, few = divmod(step.computed_tokens if mesh.pp.index == mesh.peers.index == 0 else 0, 1024)
    news = [many, few, alarm, *(number in caught for number in signals.STOPS)]
    names = [f"news {index}" for index in range(len(news))]
    terms |= zip(names, engine.device.put(torch.tensor(news, dtype=torch.float32)), strict=True)
    values = engine.totals(terms)  # the one wait
    many, few, alarms, *stops = (int(values.pop(name)) for name in names)
    stop = max((number for number, count in zip(signals.STOPS, stops, strict=True) if count), default=0)
    return Taken(
        {"loss": 0.0, **values, "tokens": step.tokens, "computed_tokens": 1024 * many + few},
        stop,
        alarms > 0,
        len(step.samples),
    )
