"""Sampling through the diffusers pipeline itself, to files."""

import inspect
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from skylift import devices
from skylift.config import Config, DiffusionConfig
from skylift.config.changed import DEFAULTS
from skylift.config.values import flatten
from skylift.diffusion import adapter, pictures
from skylift.diffusion.pictures import Decoded, PictureReader
from skylift.diffusion.pipeline import Pipeline, open_pipeline
from skylift.errors import SkyliftError, first_line, require_extra
from skylift.models.load import seed_for
from skylift.models.options import DTYPES
from skylift.ops.precision import autocast_to

_FPS = 16  # for a pipeline that has no frame rate of its own


def draw(config: Config, folder: Path, samples: int, sampling: dict[str, Any]) -> None:
    """Prints a line of JSON for each file. Sizes that are not given are those that the model was trained at."""
    source, device = open_pipeline(config.model), devices.select(config.device)
    trained = {f"diffusion.{name}": value for name, value in source.record.get("sizes", {}).items()}
    options = config.updated({key: x for key, x in trained.items() if flatten(config)[key] == DEFAULTS[key]}).diffusion
    source = source.for_task(options)
    reader = PictureReader(config.data, config.media, options, source.sizes(options), source.family.source, "prompts")
    for entry in config.data.files:  # so that a bad row is found before anything is loaded
        for _ in reader.read(pictures.rows(entry, config.data), print, lambda _: True):
            pass
    if source.family.video:
        require_extra("av", "Writing video", "video")
    dtype = DTYPES[device.precision(config.precision)]
    pipeline = _load(source, dtype, sampling).to(device.torch_device)
    folder.mkdir(parents=True)
    rows = (row for entry in config.data.files for row in pictures.rows(entry, config.data, quiet=True))
    for index, (picture, decoded) in enumerate(reader.read(rows, print, lambda _: True)):
        assert decoded
        arguments = _arguments(source, options, decoded) | sampling
        for number in range(samples):
            generator = torch.Generator().manual_seed(seed_for(config.seed, f"{index}/{number}"))
            try:
                with autocast_to(device.torch_device, dtype):
                    drawn = pipeline(prompt=picture.prompt, generator=generator, **arguments)
            except ValueError as error:
                raise SkyliftError(f"the pipeline refuses: {first_line(error)}") from None
            file = folder / f"{index:05}-{number}.{'mp4' if source.family.video else 'png'}"
            pixels = (np.asarray(drawn[0][0]) * 255).round().astype(np.uint8)
            if source.family.video:
                sound = (drawn.audio[0], pipeline.vocoder.config.output_sampling_rate) if "audio" in drawn else None
                _write_video(file, pixels, round(source.default("frame_rate") or _FPS), sound)
            else:
                Image.fromarray(pixels).save(file)
            print(json.dumps({"index": index, "prompt": picture.prompt, "file": str(file)}), flush=True)


def _load(source: Pipeline, dtype: torch.dtype, sampling: dict[str, Any]) -> Any:
    """Also gives the guidance scale in `sampling` the name that this pipeline has for it, or to its guider."""
    pipeline = source.load(dtype)
    for part, matrices in adapter.read(source).items():
        getattr(pipeline, part).load_lora_adapter(matrices, prefix=None)
    if (scale := sampling.pop("guidance_scale", None)) is not None:
        if "guider" in source.parts:
            pipeline.guider = pipeline.guider.new(guidance_scale=scale)
        else:
            sampling[source.family.guidance] = scale
    return pipeline


def _arguments(source: Pipeline, options: DiffusionConfig, decoded: Decoded) -> dict[str, Any]:
    """Those that the pipeline takes, of all that pipelines call a row's size and its sources."""
    (width, height), given = decoded.framing.size, decoded.sources
    known: dict[str, Any] = {
        "width": width,
        "height": height,
        "max_area": width * height,
        "num_frames": decoded.framing.frames,
    }
    known |= {"max_sequence_length": source.text_length(options), "output_type": "np"}
    images = given.images[0] if len(given.images) == 1 else given.images or None
    sources = {"image": images, "reference_images": images, "video": given.video, "mask": given.mask}
    taken = inspect.signature(source.kind.__call__).parameters
    return {name: x for name, x in (known | sources).items() if name in taken} | source.family.sampling


def _write_video(file: Path, frames: np.ndarray, fps: int, sound: tuple[torch.Tensor, int] | None) -> None:
    """`sound` is a waveform [2, samples] and its rate."""
    import av

    with av.open(str(file), "w") as container:
        video: Any = container.add_stream("h264", fps, height=frames.shape[1], width=frames.shape[2])
        tracks: list[Any] = [(video, [av.VideoFrame.from_ndarray(np.ascontiguousarray(x), "rgb24") for x in frames])]
        if sound:
            waveform = av.AudioFrame.from_ndarray(sound[0].float().cpu().contiguous().numpy(), "fltp", "stereo")
            waveform.sample_rate = sound[1]
            tracks.append((container.add_stream("aac", sound[1], layout="stereo"), [waveform]))
        for stream, own in tracks:
            for frame in [*own, None]:
                container.mux(stream.encode(frame))
