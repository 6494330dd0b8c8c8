"""What a loop hands to `DiffusionTrainer`, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from skylift.diffusion.pictures import Picture
from skylift.errors import SkyliftError


@dataclass(frozen=True)
class Transition:
    """One noisy denoising step of a drawing. Its tensors, one for the picture and one for any sound, stay on its rank.

    The step's result is normal about a linear function of the prediction. So its log-probability, as a mean over the
    latents and up to a constant, is -`precision` times the mean squared error against the prediction that would have
    given that result exactly.
    """

    owner: int  # the data-parallel rank that drew it
    timestep: float
    precision: float
    noisy: tuple[Tensor, ...] = ()
    target: tuple[Tensor, ...] = ()
    logprob: float = 0.0  # under the weights that drew it


@dataclass(frozen=True)
class DiffusionSample:
    """A prompt with its image or video, with a pair of them, or alone, as `DiffusionTrainer` encodes it."""

    picture: Picture
    seed: int | None = None  # of its noise. Without one, it gets new noise in each step
    prompt_dropout: float = 0.0  # the chance that it gets the empty prompt
    loss_inputs: Mapping[str, float] = field(default_factory=dict)
    transition: Transition | None = None  # for a step of a `Drawing`

    def with_inputs(self, **inputs: float) -> "DiffusionSample":
        """A copy that carries numbers for the loss, which finds them in `out.inputs`."""
        return replace(self, loss_inputs={**self.loss_inputs, **inputs})


@dataclass(frozen=True)
class Drawing:
    """A picture that `DiffusionTrainer.sample` has drawn."""

    prompt: DiffusionSample
    pixels: np.ndarray | None  # bytes [height, width, 3] or [frames, height, width, 3], on the one rank that has them
    steps: list[DiffusionSample]  # with `eta`, each of its noisy steps, ready to train on


@dataclass(frozen=True)
class DiffusionOutput:
    """What a loss sees of one micro-batch of pictures. The rejected one of a pair follows the chosen one."""

    prediction: Tensor  # [pictures, channels, ...] in fp32
    target: Tensor  # the flow, the noise or the velocity, in the same shape
    timestep: Tensor  # [pictures] on the scheduler's scale
    inputs: Mapping[str, Tensor]  # [pictures] each value given to `with_inputs`
    weight: Tensor | float = 1.0  # [pictures] by the option `diffusion.weighting`
    reference: Tensor | None = None  # with `reference=True`: the prediction of the starting weights
    audio: "DiffusionOutput | None" = None  # the same for the videos' sound, if the model trains on it

    def mean_square(self, first: str, second: str) -> Tensor:
        """[pictures] the mean squared difference of two of "prediction", "target" and "reference", plus the sound's."""
        if self.reference is None and "reference" in (first, second):
            raise SkyliftError("this loss needs the starting model. Pass reference=True with it.")
        own = (getattr(self, first) - getattr(self, second)).square().flatten(1).mean(dim=1)
        return own + self.audio.mean_square(first, second) if self.audio else own
