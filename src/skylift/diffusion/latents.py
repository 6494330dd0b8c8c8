"""The cache of what the VAE makes of each picture, and the text encoders of each prompt. Training loads neither."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from skylift.config import DataConfig, DiffusionConfig
from skylift.data.preprocess import cache_folder
from skylift.devices import Device
from skylift.diffusion.families import Text
from skylift.diffusion.pictures import Sizes
from skylift.diffusion.pipeline import Pipeline
from skylift.errors import SkyliftError
from skylift.files import fingerprint

VERSION = 1


def sizes_of(pipeline: Pipeline) -> Sizes:
    vae, patch = pipeline.config("vae"), pipeline.config("transformer").get("patch_size", 2)
    levels = len(vae.get("block_out_channels") or vae["dim_mult"])
    halvings = sum(vae.get("temperal_downsample", ()))  # sic
    patch = max(2, patch[-1] if isinstance(patch, list) else patch)  # FLUX's pipeline makes the patches itself
    return Sizes(pipeline.family.video, 2 ** (levels - 1) * patch, vae.get("temporal_compression_ratio", 2**halvings))


class Latents:
    def __init__(self, pipeline: Pipeline, options: DiffusionConfig, data: DataConfig, dtype: torch.dtype) -> None:
        root = cache_folder(data, f"latents-v{VERSION}")
        self._pipeline, self._length, self._dtype = pipeline, pipeline.text_length(options), dtype
        shaping = options.resolution, options.buckets, options.frames, sizes_of(pipeline).step
        self._pictures = root / fingerprint([pipeline.fingerprint("vae"), shaping])
        self._prompts = root / fingerprint([pipeline.fingerprint("text_", "tokenizer"), self._length, self._dtype])

    def _picture_file(self, digest: str) -> Path:
        return self._pictures / digest[:2] / f"{digest}.safetensors"

    def _prompt_file(self, prompt: str) -> Path:
        name = fingerprint(prompt)
        return self._prompts / name[:2] / f"{name}.safetensors"

    def lacks(self, digest: str) -> bool:
        return not self._picture_file(digest).exists()

    def picture(self, digest: str) -> dict[str, torch.Tensor]:
        """The "mean" and "std" of its latents, on the transformer's scale."""
        return _load(self._picture_file(digest))

    def shape(self, digest: str) -> torch.Size:
        return self.picture(digest)["mean"].shape  # which is mapped, and not read

    def text(self, prompt: str) -> Text:
        return _load(self._prompt_file(prompt))

    @torch.no_grad()
    def add_pictures(self, pictures: Iterable[tuple[str, torch.Tensor]], device: Device) -> None:
        vae: Any = None
        for digest, pixels in pictures:
            vae = vae or self._pipeline.load(self._dtype, ("transformer", "text_")).vae.to(device.torch_device)
            posterior, config = vae.encode(device.put(pixels)[None]).latent_dist, vae.config
            centre, scale = config.get("shift_factor") or 0.0, config.get("scaling_factor")
            if self._pipeline.family.video and config.get("latents_mean"):  # Wan's, for each channel
                centre, scale = (
                    posterior.mean.new_tensor(config[f"latents_{x}"]).view(-1, 1, 1, 1) for x in ("mean", "std")
                )
                scale = 1 / scale
            _save(
                self._picture_file(digest),
                {"mean": (posterior.mean[0] - centre) * scale, "std": posterior.std[0] * scale},
            )

    @torch.no_grad()
    def add_prompts(self, prompts: Iterable[str], device: Device) -> None:
        encoders: Any = None
        family = self._pipeline.family
        for prompt in (prompt for prompt in prompts if not self._prompt_file(prompt).exists()):
            if encoders is None:
                encoders = self._pipeline.load(self._dtype, ("transformer", "vae"))
                # SD3 without its T5 asks the transformer for a width, and nothing else.
                with torch.device("meta"):
                    meta_model = self._pipeline.build("transformer")
                encoders.to(device.torch_device).register_modules(transformer=meta_model)
            options = {"max_sequence_length": self._length, "device": device.torch_device, **family.encoding}
            results = encoders.encode_prompt(prompt=prompt, **options)
            _save(self._prompt_file(prompt), {name: results[index][0] for index, name in family.results.items()})


def _save(file: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Another run may be writing the same file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(f".{os.urandom(8).hex()}")
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, partial)
    partial.replace(file)


def _load(file: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError):
        file.unlink(missing_ok=True)
        raise SkyliftError(f"{file} in the cache was damaged or gone. The same command makes it again.") from None
