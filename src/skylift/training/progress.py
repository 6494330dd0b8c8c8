"""How far a run has come, which samples each step takes, and whether the run is still sound."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from skylift.config import Config
from skylift.console import warn
from skylift.errors import SkyliftError
from skylift.training.inputs import Data
from skylift.types import Sample

_DIVERGED = 10  # times the first step's loss, or times 1 if that was less


@dataclass
class Progress:
    """Saved with each checkpoint."""

    step: int = 0
    position: int = 0  # samples taken so far
    skipped: int = 0
    bad_in_a_row: int = 0
    first_loss: float | None = None
    loss_scale: float = 2.0**16  # for fp16
    calm_steps: int = 0  # since it last changed

    def advance(self, samples: int, loss: float, grad_norm: float, falls: bool) -> None:
        """`falls` is whether this kind of loss should. That of RL says nothing by its size."""
        self.step += 1
        self.position += samples
        finite = math.isfinite(loss + grad_norm)
        if not finite:
            self.skipped += 1
            warn(f"step {self.step} was skipped: its {'gradient' if math.isfinite(loss) else 'loss'} is not finite.")
        elif self.first_loss is None:
            self.first_loss = loss
        sound = finite and not (falls and loss > _DIVERGED * max(self.first_loss or 0.0, 1.0))
        self.bad_in_a_row = 0 if sound else self.bad_in_a_row + 1

    def check(self, patience: int, last: bool) -> None:
        """Fail on a run of bad steps. A run that ends in one has no time to recover, so it gets less patience."""
        if self.bad_in_a_row >= (min(patience, 2, self.step) if last else patience):
            raise SkyliftError(
                f"the run diverged: up to step {self.step}, {self.bad_in_a_row} steps in a row had a loss or gradient "
                f"that was not finite, or a loss over {_DIVERGED} times the first. "
                "Lower --lr or add --optim.warmup, in a new --output."
            )


def _remaining(config: Config, data: Data, progress: Progress) -> range:
    """Where each step after `progress` starts. Only a run of epochs over chats can end in a short step."""
    size = config.batch_size
    if config.steps:
        return range(progress.position, progress.position + (config.steps - progress.step) * size, size)
    assert config.epochs
    limit = max(1, round(config.epochs * data.order.epoch))
    return range(progress.position, -(-limit // size) * size if data.kind == "documents" else limit, size)


def step_count(config: Config, data: Data, progress: Progress) -> int:
    return progress.step + len(_remaining(config, data, progress))


def next_size(config: Config, data: Data, step: int, position: int) -> int:
    """How many samples the step after `step` takes from `position` on. 0 if the run is over by then."""
    starts = _remaining(config, data, Progress(step, position))
    return min(starts.step, starts.stop - position) if starts else 0


def remaining_steps(config: Config, data: Data, progress: Progress) -> Iterator[list[Sample]]:
    """The samples of each step after `progress`."""
    starts = _remaining(config, data, progress)
    return (data.order.samples(start, min(starts.step, starts.stop - start)) for start in starts)


def validation_steps(config: Config, data: Data) -> Iterator[list[Sample]]:
    indices = range(len(data.validation))
    for start in indices[:: config.batch_size]:
        yield [data.validation[index] for index in indices[start : start + config.batch_size]]
