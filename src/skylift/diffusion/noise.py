"""Noising a picture, and the target that the model should predict.

Flow matching (arXiv:2403.03206) shows (1 - s) x + s noise and asks for noise - x. Noise prediction (2006.11239) shows
sqrt(a) x + sqrt(1 - a) noise and asks for the noise, or for the velocity of 2202.00512.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skylift.config import DiffusionConfig
from skylift.errors import SkyliftError


class NoisedSample(NamedTuple):
    noisy: Tensor
    timestep: Tensor  # on the scheduler's scale
    target: Tensor


def shifted(level: Any, shift: float) -> Any:
    """SD3's shift of noise levels towards 1. That by 1 / `shift` undoes it."""
    return shift * level / (1 + (shift - 1) * level)


class NoiseSchedule:
    def __init__(self, scheduler: Any, options: DiffusionConfig, boundary: float | None = None) -> None:
        """`boundary` is the noise level between a pipeline's two denoisers."""
        self.config, self._options, self._boundary = scheduler.config, options, boundary
        self._kind = self.config.get("prediction_type", "flow_prediction")
        self.is_flow = self._kind == "flow_prediction"
        if self._kind not in ("flow_prediction", "epsilon", "v_prediction"):
            raise SkyliftError(f"the scheduler predicts {self._kind!r}. Skylift trains flow, epsilon and v_prediction.")
        if not (self.is_flow or hasattr(scheduler, "alphas_cumprod")):
            raise SkyliftError(f"a {type(scheduler).__name__} has neither a flow's noise levels nor those of DDPM.")
        self.steps: int = self.config.num_train_timesteps
        self._alphas: Any = None if self.is_flow else scheduler.alphas_cumprod
        self._uniform = (options.timesteps or ("logit-normal" if self.is_flow else "uniform")) == "uniform"

    def scheduler_shift(self, tokens: int) -> float:
        """The shift at which the pipeline's scheduler draws a picture of this many tokens."""
        get = self.config.get
        if not (get("use_dynamic_shifting") and get("base_shift")):
            return get("flow_shift") or get("shift") or 1.0
        share = (tokens - get("base_image_seq_len")) / (get("max_image_seq_len") - get("base_image_seq_len"))
        mu = get("base_shift") + share * (get("max_shift") - get("base_shift"))
        return mu if get("time_shift_type") == "linear" else math.exp(mu)

    def _shift(self, tokens: int) -> float:
        return self.scheduler_shift(tokens) if self._options.scheduler_shift else self._options.shift

    def level(self, generator: torch.Generator, tokens: int) -> Tensor:
        """A noise level within [0, 1]. For one of two denoisers, from its part of the distribution."""
        shift = self._shift(tokens)
        if self._boundary is None or self._options.denoiser == "both":
            drawn = (torch.rand if self._uniform else torch.randn)((), generator=generator)
            return shifted(drawn if self._uniform else drawn.sigmoid(), shift)
        edge = torch.tensor(shifted(self._boundary, 1 / shift))
        below, share = edge if self._uniform else torch.special.ndtr(edge.logit()), torch.rand((), generator=generator)
        share = below + share * (1 - below) if self._options.denoiser == "high" else share * below
        return shifted(share if self._uniform else torch.special.ndtri(share).sigmoid(), shift)

    def add_noise(self, clean: Tensor, level: Tensor, generator: torch.Generator) -> NoisedSample:
        noise = torch.randn(clean.shape, generator=generator)
        if self.is_flow:
            return NoisedSample(torch.lerp(clean, noise, level), level * self.steps, noise - clean)
        time = (level * self.steps).long().clamp(max=self.steps - 1)
        signal, sigma = self._alphas[time].sqrt(), (1 - self._alphas[time]).sqrt()
        target = noise if self._kind == "epsilon" else signal * noise - sigma * clean
        return NoisedSample(signal * clean + sigma * noise, time.float(), target)

    def weight(self, level: Tensor, tokens: int) -> float:
        """Of the loss at this level."""
        if self._options.weighting == "none":
            return 1.0
        return float(_bell(level)) / _mean_bell(self._shift(tokens), self.steps)


def _bell(level: Tensor) -> Tensor:
    """It falls to 0 at both ends."""
    return (-2 * (level - 0.5) ** 2).exp() - math.exp(-0.5)


@lru_cache(64)
def _mean_bell(shift: float, steps: int) -> float:
    return float(_bell(shifted(torch.arange(1, steps + 1) / steps, shift)).mean())
