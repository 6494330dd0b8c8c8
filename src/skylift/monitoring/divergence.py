"""Telling a run that has diverged from one that has had a bad step."""

import math
from dataclasses import dataclass

from skylift.console import warn
from skylift.errors import SkyliftError

_DIVERGED = 10  # times the first step's loss, or times 1 if that was less


@dataclass
class DivergenceCheck:
    """Its fields are saved with each checkpoint."""

    skipped: int = 0
    bad_in_a_row: int = 0
    first_loss: float | None = None

    def observe(self, step: int, loss: float, grad_norm: float, loss_should_fall: bool) -> None:
        finite = math.isfinite(loss + grad_norm)
        if not finite:
            self.skipped += 1
            warn(f"step {step} was skipped: its {'gradient' if math.isfinite(loss) else 'loss'} is not finite.")
        elif self.first_loss is None:
            self.first_loss = loss
        good = finite and not (loss_should_fall and loss > _DIVERGED * max(self.first_loss or 0.0, 1.0))
        self.bad_in_a_row = 0 if good else self.bad_in_a_row + 1

    def check(self, step: int, patience: int, last: bool) -> None:
        """Fail after `patience` bad steps in a row. A run that ends in them cannot recover, so two are enough there."""
        if self.bad_in_a_row >= (min(patience, 2, step) if last else patience):
            raise SkyliftError(
                f"the run diverged: up to step {step}, {self.bad_in_a_row} steps in a row had a loss or gradient "
                f"that was not finite, or a loss over {_DIVERGED} times the first. "
                "Lower --lr or add --optim.warmup, in a new --output."
            )
