"""The best validation of a run so far, and how many have failed to beat it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

DEFAULT_METRICS = ("eval_reward", "eval_loss")  # the first that a run logs
_LOWER_IS_BETTER = {"loss", "perplexity", "ppl", "nll", "kl", "divergence", "error", "wer", "cer", "bits", "bpb"}
_NOTABLY_WORSE = 0.02  # of the best value


def metric_name(option: str) -> str:
    return re.sub("^(min|max):", "", option)


def higher_is_better(name: str) -> bool:
    """By the words of a metric's name, unless it starts with min: or max:. A source's name in it says nothing."""
    if name != metric_name(name):
        return name.startswith("max:")
    return _LOWER_IS_BETTER.isdisjoint(re.split(r"[\W_]+", re.sub(r"^(eval_loss)/.*", r"\1", name.lower())))


@dataclass
class BestValidation:
    """Checkpoints hold these fields."""

    metric: str | None = None  # as --checkpoint.best spells it. None until the first validation chooses a default
    is_kept: bool = False  # whether the best step has a checkpoint
    step: int = 0
    value: float | None = None
    last_value: float | None = None
    since: int = 0  # validations

    def resume(self, saved: dict[str, Any] | None) -> bool:
        """Returns False if what is asked for now needs a checkpoint that the run has not kept."""
        same_metric = (
            saved and self.metric in (None, saved["metric"]) and (self.metric or saved["metric"] in DEFAULT_METRICS)
        )
        if saved and same_metric and (saved["is_kept"] or not self.is_kept):
            vars(self).update(saved, is_kept=self.is_kept)
            return True
        return not (self.is_kept and (saved is None or saved["step"]))

    def observe(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Returns False if `metrics` lacks the metric."""
        self.metric = self.metric or next((name for name in DEFAULT_METRICS if name in metrics), None)
        if (value := metrics.get(metric_name(self.metric or ""))) is None:
            return False
        self.last_value = value if math.isfinite(value) else None
        if math.isfinite(value) and (self.value is None or self._gain(value) > 0):
            self.step, self.value, self.since = step, value, 0
        else:
            self.since += 1
        return True

    def _gain(self, value: float) -> float:
        return (value - (self.value or 0.0)) * (1 if higher_is_better(self.metric or "") else -1)

    def describe(self) -> str:
        return f"{metric_name(self.metric or '')} {self.value:.4f} at step {self.step:,}" if self.step else "the start"

    def advice(self) -> str:
        last = math.nan if self.last_value is None else self.last_value
        return (
            f"the run ends at {last:.4f}, clearly worse than its best "
            f"{self.describe()}. The model is the last step's. --checkpoint.best {self.metric} would keep the best, "
            "and --early-stop N would end the run sooner."
        )

    @property
    def ends_notably_worse(self) -> bool:
        if self.value is None or self.last_value is None:
            return self.value is not None
        return -self._gain(self.last_value) > _NOTABLY_WORSE * abs(self.value)
