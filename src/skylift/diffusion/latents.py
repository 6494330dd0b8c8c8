"""The cache of what the VAE makes of each picture, and the text encoders of each prompt. Training loads neither."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from skylift.config import DataConfig, DiffusionConfig
from skylift.console import warn
from skylift.data.cache import cache_folder
from skylift.devices import Device
from skylift.diffusion.families import Text
from skylift.diffusion.pictures import Sizes
from skylift.diffusion.pipeline import Pipeline
from skylift.errors import SkyliftError
from skylift.files import fingerprint
from skylift.models.fingerprint import part_checksum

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
        # The folders' names come from a sample of the weights. Each file's checksum also covers all of them.
        self._vae, self._text_encoders = (
            fingerprint([part_checksum(part, data) for part in sorted(pipeline.folder.glob(pattern)) if part.is_dir()])
            for pattern in ("vae", "text_*")
        )
        self._intact: set[Path] = set()
        self._has_warned = False

    def _picture_file(self, digest: str) -> Path:
        return self._pictures / digest[:2] / f"{digest}.safetensors"

    def _prompt_file(self, prompt: str) -> Path:
        name = fingerprint(prompt)
        return self._prompts / name[:2] / f"{name}.safetensors"

    def lacks(self, digest: str) -> bool:
        return not self._has(self._picture_file(digest), self._vae)

    def _has(self, file: Path, encoder: str) -> bool:
        """Reads the file once, so that a damaged one is made again before training, while its encoder can be loaded."""
        if file not in self._intact and file.exists():
            if _is_intact(file, encoder):
                self._intact.add(file)
            elif not self._has_warned:
                self._has_warned = True
                warn(f"{file} in the cache is damaged or is of other weights. It is made again, as is any other such.")
        return file in self._intact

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
                self._vae,
            )

    @torch.no_grad()
    def add_prompts(self, prompts: Iterable[str], device: Device) -> None:
        encoders: Any = None
        family = self._pipeline.family
        for prompt in (prompt for prompt in prompts if not self._has(self._prompt_file(prompt), self._text_encoders)):
            if encoders is None:
                encoders = self._pipeline.load(self._dtype, ("transformer", "vae"))
                # SD3 without its T5 asks the transformer for a width, and nothing else.
                with torch.device("meta"):
                    meta_model = self._pipeline.build("transformer")
                encoders.to(device.torch_device).register_modules(transformer=meta_model)
            options = {"max_sequence_length": self._length, "device": device.torch_device, **family.encoding}
            results = encoders.encode_prompt(prompt=prompt, **options)
            tensors = {name: results[index][0] for index, name in family.results.items()}
            _save(self._prompt_file(prompt), tensors, self._text_encoders)


def _metadata(tensors: dict[str, torch.Tensor], encoder: str) -> dict[str, str]:
    digest = hashlib.sha256(encoder.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return {"checksum": digest.hexdigest()}


def _is_intact(file: Path, encoder: str) -> bool:
    """The first release wrote no checksum, so its files need only open and be finite."""
    try:
        tensors, metadata = load_file(file), safe_open(file, "pt").metadata()
    except (OSError, SafetensorError):
        return False
    if metadata:
        return metadata == _metadata(tensors, encoder)
    return all(bool(tensor.isfinite().all()) for tensor in tensors.values())


def _save(file: Path, tensors: dict[str, torch.Tensor], encoder: str) -> None:
    """Another run may be writing the same file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(f".{os.urandom(8).hex()}")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    save_file(tensors, partial, _metadata(tensors, encoder))
    partial.replace(file)


def _load(file: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError):
        file.unlink(missing_ok=True)
        raise SkyliftError(f"{file} in the cache was damaged or gone. The same command makes it again.") from None
