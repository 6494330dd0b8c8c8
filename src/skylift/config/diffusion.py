"""The options of image and video generators."""

from dataclasses import dataclass
from typing import Literal

from skylift.config.option import option

METHODS = ("diffusion", "diffusion-dpo", "flow-grpo")


@dataclass(frozen=True, kw_only=True)
class DiffusionConfig:
    resolution: int = option(512, "Pictures are brought to about this many pixels, squared.", least=1)
    buckets: bool = option(True, "Keep each picture near its aspect ratio. Otherwise crop it square.")
    frames: int = option(17, "Frames to take from the start of each video.", least=1)
    frame_interval: int = option(1, "Take every N-th frame of a video.", least=1, most=1000)
    timesteps: Literal["uniform", "logit-normal"] | None = option(
        None, "How noise levels are drawn. Default: logit-normal for flow matching, else uniform."
    )
    shift: float = option(1.0, "For flow matching: above 1, more of the training is at high noise.", above=0)
    scheduler_shift: bool = option(False, "Take the shift from the scheduler, where it may grow with a picture's size.")
    weighting: Literal["none", "bell"] = option(
        "none", "For flow matching: bell weights the loss towards middling noise, as is usual for Wan."
    )
    prompt_dropout: float = option(0.1, "Share of samples that get the empty prompt, for guidance.", least=0, below=1)
    text_length: int | None = option(None, "Tokens of each prompt. Default: the pipeline's.", least=1)
    ema: float = option(0.0, "Export a moving average of the weights, with this decay; 0 keeps none.", least=0, below=1)
    denoiser: Literal["both", "high", "low"] = option(
        "both", "Which of Wan 2.2's two denoisers to train, each on its own noise levels."
    )
    image_to_video: bool = option(False, "Give the first frame to a model that can go without: Wan 2.2 5B or LTX-2.")
    audio: bool = option(True, "For LTX-2: also train on the sound of each video that has any.")
    samples: int = option(4, "Held-out prompts to draw at each validation, into samples/.", free=True, least=0)
    denoising_steps: int | None = option(
        None, "Steps in which a picture is drawn. Default: the pipeline's, or 16 for flow-grpo.", least=1, most=10_000
    )
    guidance: float | None = option(None, "Guidance scale of a drawn picture. Default: the pipeline's.", least=0)
    eta: float = option(0.3, "For flow-grpo: strength of the noise that each denoising step adds.", above=0)
    timestep_fraction: float = option(0.6, "For flow-grpo: share of a picture's steps to train on.", above=0, most=1)
    same_noise: bool = option(True, "For flow-grpo: start the pictures of one prompt from the same noise.")
    clip: float = option(1e-4, "For flow-grpo: how far from 1 the policy's ratio may go.", above=0)
