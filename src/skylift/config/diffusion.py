"""The options of image and video generators."""

from dataclasses import dataclass
from typing import Literal

from skylift.config.option import option


@dataclass(frozen=True, kw_only=True)
class DiffusionConfig:
    resolution: int = option(512, "Pictures are brought to about this many pixels, squared.", least=1)
    buckets: bool = option(True, "Keep each picture near its aspect ratio. Otherwise crop it square.")
    frames: int = option(17, "Frames to take from the start of each video.", least=1)
    timesteps: Literal["uniform", "logit-normal"] | None = option(
        None, "How noise levels are drawn. Default: logit-normal for flow matching, else uniform."
    )
    shift: float = option(1.0, "For flow matching: above 1, more of the training is at high noise.", above=0)
    prompt_dropout: float = option(0.1, "Share of samples that get the empty prompt, for guidance.", least=0, below=1)
    text_length: int | None = option(None, "Tokens of each prompt. Default: the pipeline's.", least=1)
    ema: float = option(0.0, "Export a moving average of the weights, with this decay; 0 keeps none.", least=0, below=1)
