"""The cache of what the encoders make of each picture, source and prompt. Training loads none of them."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from skylift.config import DataConfig, DiffusionConfig
from skylift.console import warn
from skylift.data.cache import cache_folder
from skylift.devices import Device
from skylift.diffusion import vae
from skylift.diffusion.conditioning import Conditions
from skylift.diffusion.frames import Framing, bucket
from skylift.diffusion.pictures import Decoded, Picture
from skylift.diffusion.pipeline import PICTURE_PARTS, Pipeline
from skylift.errors import SkyliftError
from skylift.files import fingerprint
from skylift.models.fingerprint import part_checksum

VERSION = 1
_PROMPT_PARTS = ("text_", "connectors")
_FRAMING = "framing/"  # before the names of the conditions that follow from a picture's framing
_SIZE = "size"  # in a source's file: the width, height and frames of a picture that is drawn from it


class Latents:
    def __init__(self, pipeline: Pipeline, options: DiffusionConfig, data: DataConfig, dtype: torch.dtype) -> None:
        root, self.sizes, self.family = (
            cache_folder(data, f"latents-v{VERSION}"),
            pipeline.sizes(options),
            pipeline.family,
        )
        self._pipeline, self._length, self._dtype = pipeline, pipeline.text_length(options), dtype
        self._options = options
        shaping: list[Any] = [options.resolution, options.buckets, options.frames, self.sizes.step]
        # Only where they apply, so that the folders of the first release keep their names.
        shaping += [options.frame_interval] * (options.frame_interval > 1) + ["sound"] * bool(self.sizes.sample_rate)
        self._pictures = root / fingerprint([pipeline.fingerprint(*PICTURE_PARTS), shaping])
        encoders = pipeline.fingerprint(*_PROMPT_PARTS, "tokenizer", "processor")
        self._prompts = root / fingerprint([encoders, self._length, self._dtype])
        # The folders' names come from a sample of the weights. Each file's checksum also covers all of them.
        folders = sorted(x for x in pipeline.folder.iterdir() if x.is_dir())
        self._vae = fingerprint([part_checksum(x, data) for x in folders if x.name in PICTURE_PARTS])
        self._text_encoders = fingerprint([part_checksum(x, data) for x in folders if x.name.startswith(_PROMPT_PARTS)])
        self._intact: set[Path] = set()
        self._has_warned = False

    def _picture_file(self, digest: str) -> Path:
        return self._pictures / digest[:2] / f"{digest}.safetensors"

    def prompt_key(self, prompt: str, picture: Picture) -> str:
        """Some text encoders also see the source, at the size that training gives it."""
        return fingerprint([prompt, picture.source, self._pictures.name] if self.family.prompt_sees_source else prompt)

    def _prompt_file(self, key: str) -> Path:
        return self._prompts / key[:2] / f"{key}.safetensors"

    def lacks(self, digest: str) -> bool:
        return not self._has(self._picture_file(digest), self._vae)

    def lacks_prompt(self, key: str) -> bool:
        return not self._has(self._prompt_file(key), self._text_encoders)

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
        """The "mean" and "std" of its latents on the denoiser's scale, and any "audio_mean" and "audio_std".

        The file is mapped, so a look at a shape reads nothing.
        """
        return _load(self._picture_file(digest))

    def conditions(self, picture: Picture, prompt: str, drawn: bool = False) -> Conditions:
        """All that the denoiser is told of `picture`, or of one that is `drawn` in its place, with this `prompt`."""
        given = _load(self._prompt_file(self.prompt_key(prompt, picture)))
        if picture.source:
            given |= {name: x for name, x in self.picture(picture.source).items() if name != _SIZE}
        if drawn:
            return given | self.family.framing(self.framing(picture))
        stored = self.picture(picture.digest).items()
        return given | {name.removeprefix(_FRAMING): x for name, x in stored if name.startswith(_FRAMING)}

    def framing(self, picture: Picture) -> Framing:
        """Of a picture that is drawn for this row: as the row's own, else as its source, else square."""
        sizes = self.sizes
        if picture.digest:
            *frames, rows, columns = self.picture(picture.digest)["mean"].shape[1:]
            width, height, count = (
                columns * sizes.scale,
                rows * sizes.scale,
                1 + sum(x - 1 for x in frames) * sizes.frame_step,
            )
        elif picture.source:
            width, height, count = self.picture(picture.source)[_SIZE].tolist()
        else:
            width, height = bucket(1, 1, self._options.resolution, sizes.step)
            count = sizes.whole_frames(self._options.frames)
        return Framing((width, height), (width, height), count)

    @torch.no_grad()
    def add_pictures(self, pictures: Iterable[tuple[Picture, Decoded]], device: Device) -> None:
        encoders: Any = None
        for picture, decoded in pictures:
            encoders = encoders or self._pipeline.load_encoders(self._dtype, device.torch_device, *PICTURE_PARTS)
            framing = decoded.framing
            for digest, pixels in zip((picture.digest, picture.rejected), decoded.pixels, strict=False):
                if self.lacks(digest):
                    _save(self._picture_file(digest), self._encoded(encoders, pixels, decoded), self._vae)
            if self.family.source and picture.source and self.lacks(picture.source):
                given = self.family.source.encode(encoders, decoded.sources, framing)
                # An image to edit may serve pictures of several sizes, and what is drawn from it takes its own.
                size = framing.size if self.sizes.video else decoded.sources.images[0].size
                given[_SIZE] = torch.tensor([*size, framing.frames])
                _save(self._picture_file(picture.source), given, self._vae)

    def _encoded(self, encoders: Any, pixels: torch.Tensor, decoded: Decoded) -> dict[str, torch.Tensor]:
        stored = {_FRAMING + name: x for name, x in self.family.framing(decoded.framing).items()}
        stored["mean"], stored["std"] = vae.encode(encoders.vae, pixels, self.sizes.video)
        if decoded.sound is not None:
            length = self.sizes.sound_shape(decoded.framing)[1]
            stored["audio_mean"], stored["audio_std"] = vae.encode_sound(encoders.audio_vae, decoded.sound, length)
        return stored

    @torch.no_grad()
    def add_prompts(self, prompts: Iterable[tuple[str, str, list[Image.Image]]], device: Device) -> None:
        """Each is its key, its text, and the source images that the text encoder sees."""
        encoders: Any = None
        options = {"device": device.torch_device} | ({"max_sequence_length": self._length} if self._length else {})
        for key, prompt, images in prompts:
            if self.lacks_prompt(key):
                encoders = encoders or self._pipeline.load_encoders(self._dtype, device.torch_device, *_PROMPT_PARTS)
                _save(
                    self._prompt_file(key), self.family.prompt(encoders, prompt, images, **options), self._text_encoders
                )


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
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(tensors, partial, _metadata(tensors, encoder))
    partial.replace(file)


def _load(file: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError):
        file.unlink(missing_ok=True)
        raise SkyliftError(f"{file} in the cache was damaged or gone. The same command makes it again.") from None
