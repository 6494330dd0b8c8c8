"""Sampling through the diffusers pipeline itself, to files."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from skylift import devices
from skylift.config import Config
from skylift.config.changed import DEFAULTS
from skylift.config.values import flatten
from skylift.diffusion import pictures
from skylift.diffusion.latents import sizes_of
from skylift.diffusion.pipeline import ADAPTER, open_pipeline
from skylift.errors import RowError, SkyliftError, first_line, require_extra
from skylift.models.load import seed_for
from skylift.models.options import DTYPES
from skylift.ops.precision import autocast_to

_FPS = 16


def draw(config: Config, folder: Path, samples: int, sampling: dict[str, Any]) -> None:
    """Prints a line of JSON for each file. Sizes that are not given are those that the model was trained at."""
    prompts, source, device = _prompts(config), open_pipeline(config.model), devices.select(config.device)
    trained = {f"diffusion.{name}": value for name, value in source.record.get("sizes", {}).items()}
    options = config.updated({key: x for key, x in trained.items() if flatten(config)[key] == DEFAULTS[key]}).diffusion
    width, height = pictures.bucket(1, 1, options.resolution, sizes_of(source).step)
    sampling |= source.family.sampling | {"width": width, "height": height, "output_type": "np"}
    sampling["max_sequence_length"] = source.text_length(options)
    if source.family.video:
        require_extra("av", "Writing video", "video")
        sampling["num_frames"] = options.frames
    dtype = DTYPES[device.precision(config.precision)]
    pipeline = source.load(dtype)
    if source.adapter:
        pipeline.load_lora_weights(source.adapter, weight_name=ADAPTER, use_safetensors=True)
    pipeline.to(device.torch_device)
    folder.mkdir(parents=True)
    for index, prompt in enumerate(prompts):
        for number in range(samples):
            generator = torch.Generator().manual_seed(seed_for(config.seed, f"{index}/{number}"))
            try:
                with autocast_to(device.torch_device, dtype):
                    drawn = pipeline(prompt=prompt, generator=generator, **sampling)[0][0]
            except ValueError as error:
                raise SkyliftError(f"the pipeline refuses: {first_line(error)}") from None
            file = folder / f"{index:05}-{number}.{'mp4' if source.family.video else 'png'}"
            _write(file, (np.asarray(drawn) * 255).round().astype(np.uint8))
            print(json.dumps({"index": index, "prompt": prompt, "file": str(file)}), flush=True)


def _prompts(config: Config) -> list[str]:
    prompts = []
    for row in (row for entry in config.data.files for row in pictures.rows(entry, config.data)):
        try:
            prompts.append(pictures.prompt_of(pictures.fields(row, config.data)))
        except RowError as error:
            raise SkyliftError(f"{row.place}: {error}") from None
    return prompts


def _write(file: Path, pixels: np.ndarray) -> None:
    if pixels.ndim == 3:
        return Image.fromarray(pixels).save(file)
    import av

    with av.open(str(file), "w") as container:
        stream: Any = container.add_stream("h264", _FPS, height=pixels.shape[1], width=pixels.shape[2])
        for frame in [*(av.VideoFrame.from_ndarray(np.ascontiguousarray(x), "rgb24") for x in pixels), None]:
            container.mux(stream.encode(frame))
