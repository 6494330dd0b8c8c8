"""Between pixels and latents on the denoiser's scale, through any of diffusers' VAEs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skylift.diffusion.frames import Framing
from skylift.models.hf_compat import mel_filter_bank

_FFT = 1024  # samples in a window of LTX-2's spectrogram. Its configs do not have this
_MELS_PER_LATENT = 4


@dataclass(frozen=True)
class Sizes:
    """What a pipeline's VAEs and patches allow."""

    video: bool
    channels: int  # of the latents
    scale: int  # pixels along the side of one latent
    patch: int  # latents along the side of one token
    frame_step: int  # a video has one frame, and a multiple of this more
    sample_rate: int = 0  # of the sound, for a pipeline that trains on any
    sound_rate: float = 0.0  # its latents in a second
    sound_channels: int = 0

    @classmethod
    def of(cls, vae: Any, video: bool, patch: int, audio_vae: dict[str, Any] | None) -> "Sizes":
        """`vae` may be a meta model, and `audio_vae` is a config."""
        config, own = vae.config, vars(vae)
        scale = own.get("spatial_compression_ratio") or 2 ** (len(config["block_out_channels"]) - 1)
        frame_step = own.get("temporal_compression_ratio") or 2 ** sum(config.get("temperal_downsample", ()))  # sic
        sound: tuple[Any, ...] = ()
        if audio_vae:
            rate, bins = audio_vae["sample_rate"], audio_vae["mel_bins"] // _MELS_PER_LATENT
            sound = rate, rate / audio_vae["mel_hop_length"] / _MELS_PER_LATENT, audio_vae["latent_channels"] * bins
        return cls(video, config.get("z_dim") or config["latent_channels"], scale, patch, frame_step, *sound)

    @property
    def step(self) -> int:
        """Height and width are multiples of this."""
        return self.scale * self.patch

    def whole_frames(self, count: int) -> int:
        """As many of `count` frames as the VAE can take."""
        return 1 + (count - 1) // self.frame_step * self.frame_step if self.video else 1

    def latent_shape(self, framing: Framing) -> tuple[int, ...]:
        frames = (1 + (framing.frames - 1) // self.frame_step,) if self.video else ()
        return self.channels, *frames, framing.size[1] // self.scale, framing.size[0] // self.scale

    def sound_shape(self, framing: Framing) -> tuple[int, int]:
        return self.sound_channels, max(1, round(framing.frames / framing.fps * self.sound_rate))

    def tokens(self, latent_shape: tuple[int, ...]) -> int:
        return torch.Size(latent_shape[1:]).numel() // self.patch**2


def encode(vae: Any, pixels: Tensor, video: bool) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of the latents of `pixels` [3, frames, height, width]."""
    pixels = pixels.to(vae.device)[None]
    posterior = vae.encode(pixels if video or _has_time(vae) else pixels[:, :, 0]).latent_dist
    mean, std = (x[0, :, 0] if _has_time(vae) and not video else x[0] for x in (posterior.mean, posterior.std))
    centre, scale = _normalisation(vae, mean)
    return (mean - centre) * scale, std * scale


def decode(vae: Any, latents: Tensor, video: bool) -> Tensor:
    """[3, frames, height, width] within about [-1, 1]."""
    latents = latents.to(vae.device)
    centre, scale = _normalisation(vae, latents)
    latents = (latents / scale + centre)[None]
    no_noise = [latents.new_zeros(1)] if vae.config.get("timestep_conditioning") else []  # LTX-2's can also denoise
    pixels = vae.decode(latents[:, :, None] if _has_time(vae) and not video else latents, *no_noise).sample[0]
    return pixels if pixels.ndim == 4 else pixels[:, None]


def _has_time(vae: Any) -> bool:
    """Qwen-Image has Wan's VAE, and so takes an image as a video of one frame."""
    return "temperal_downsample" in vae.config


def _normalisation(vae: Any, latents: Tensor) -> tuple[Any, Any]:
    """The denoiser sees (latents - centre) * scale."""
    config, buffers = vae.config, dict(vae.named_buffers())
    if "bn.running_mean" in buffers:  # FLUX.2 has statistics for each place in a patch of 2 x 2
        grid = -1, latents.shape[1] // 2, latents.shape[2] // 2
        moments = (buffers[f"bn.running_{x}"].view(-1, 1, 1).expand(grid) for x in ("mean", "var"))
        mean, variance = (torch.pixel_shuffle(x, 2) for x in moments)
        return mean, (variance + config.batch_norm_eps).rsqrt()
    scale = config.get("scaling_factor") or 1.0
    by_channel = [buffers.get(name, config.get(name)) for name in ("latents_mean", "latents_std")]
    if by_channel[0] is None:
        return config.get("shift_factor") or 0.0, scale
    mean, std = (torch.as_tensor(x).to(latents).view(-1, *[1] * (latents.ndim - 1)) for x in by_channel)
    return mean, scale / std


def encode_sound(audio_vae: Any, waveform: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation [channels, `length`] of the latents of `waveform` [2, samples]."""
    config = audio_vae.config
    samples = max(length * _MELS_PER_LATENT * config.mel_hop_length, _FFT)
    waveform = torch.nn.functional.pad(waveform, (0, samples - waveform.shape[1]))  # which also cuts
    spectrum = torch.stft(waveform, _FFT, config.mel_hop_length, window=torch.hann_window(_FFT), return_complex=True)
    rate = config.sample_rate
    filters = mel_filter_bank(_FFT // 2 + 1, config.mel_bins, 0.0, rate / 2, rate, norm="slaney", mel_scale="slaney")
    mels = (spectrum.abs().mT @ torch.from_numpy(filters).float()).clamp(min=1e-5).log()  # [2, time, bins]
    posterior = audio_vae.encode(mels.to(audio_vae.device)[None]).latent_dist
    mean, std = (x[0, :, :length].mT.flatten(0, 1) for x in (posterior.mean, posterior.std))
    centre, spread = audio_vae.latents_mean[:, None], audio_vae.latents_std[:, None]
    return (mean - centre) / spread, std / spread
