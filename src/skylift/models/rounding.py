"""How much of an adapter is lost when it is merged into 16-bit weights.

bf16 keeps 8 bits of a number, so a change below about 1/512 of a weight rounds away. A short run makes little else.
"""

import math
from dataclasses import dataclass

import torch

from skylift.console import say, warn

NOTABLE = 0.1  # the error, as a share of the update, from which the report is a warning
_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass
class RoundingLoss:
    dtype: torch.dtype
    squared_update: float = 0.0
    squared_error: float = 0.0
    changed: int = 0
    unchanged_after_rounding: int = 0

    def add(self, before: torch.Tensor, after: torch.Tensor) -> None:
        """One weight, without the adapter and with it. It is taken in chunks, since it may be a whole embedding."""
        for old, new in zip(before.flatten().split(2**24), after.flatten().split(2**24), strict=True):
            rounded, changed = new.to(self.dtype), new != old
            self.squared_update += float((new - old).square().sum())
            self.squared_error += float(((rounded - new) * changed).square().sum())
            self.changed += int(changed.sum())
            self.unchanged_after_rounding += int((changed & (rounded == old.to(self.dtype))).sum())

    def report(self, fix: str) -> None:
        if self.dtype not in _NAMES or not self.squared_update:
            return
        error = math.sqrt(self.squared_error / self.squared_update)
        (warn if error >= NOTABLE else say)(
            f"{'r' if error >= NOTABLE else 'R'}ounding the merged weights to {_NAMES[self.dtype]} loses "
            f"{error:.0%} of the adapter's update, by norm: {self.unchanged_after_rounding / self.changed:.0%} of the "
            f"weights that it changes round back to what they were. {fix}"
        )
