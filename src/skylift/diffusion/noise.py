"""Noising a picture, and the target that the model should predict.

Flow matching (arXiv:2403.03206) shows (1 - s) x + s noise and asks for noise - x. Noise prediction (2006.11239) shows
sqrt(a) x + sqrt(1 - a) noise and asks for the noise, or for the velocity of 2202.00512.
"""

from typing import Any, NamedTuple

import torch

from skylift.config import DiffusionConfig
from skylift.errors import SkyliftError


class NoisedSample(NamedTuple):
    noisy: torch.Tensor
    timestep: torch.Tensor  # on the scheduler's scale
    target: torch.Tensor


class NoiseSchedule:
    def __init__(self, scheduler: Any, options: DiffusionConfig) -> None:
        config = scheduler.config
        self._kind = config.get("prediction_type", "flow_prediction")
        self.is_flow = self._kind == "flow_prediction"
        if self._kind not in ("flow_prediction", "epsilon", "v_prediction"):
            raise SkyliftError(f"the scheduler predicts {self._kind!r}. Skylift trains flow, epsilon and v_prediction.")
        self._steps, self._shift = config.num_train_timesteps, options.shift
        self._alphas: Any = None if self.is_flow else scheduler.alphas_cumprod
        self._uniform = (options.timesteps or ("logit-normal" if self.is_flow else "uniform")) == "uniform"

    def add_noise(self, clean: torch.Tensor, generator: torch.Generator) -> NoisedSample:
        level = torch.rand((), generator=generator) if self._uniform else torch.randn((), generator=generator).sigmoid()
        noise = torch.randn(clean.shape, generator=generator)
        if self.is_flow:
            level = self._shift * level / (1 + (self._shift - 1) * level)
            return NoisedSample(torch.lerp(clean, noise, level), level * self._steps, noise - clean)
        time = (level * self._steps).long().clamp(max=self._steps - 1)
        signal, sigma = self._alphas[time].sqrt(), (1 - self._alphas[time]).sqrt()
        target = noise if self._kind == "epsilon" else signal * noise - sigma * clean
        return NoisedSample(signal * clean + sigma * noise, time.float(), target)
