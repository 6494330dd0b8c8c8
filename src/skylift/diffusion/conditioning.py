"""What a denoiser is told about a picture: its prompt, its sources and its framing, each through its pipeline's parts.

All of it is computed once and cached. Tensors are of one sample, and go by the denoiser's own argument names, or by
the names below.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from skylift.diffusion import vae
from skylift.diffusion.frames import Framing, Sources, as_pixels, fitted

Conditions = dict[str, Tensor]
PromptEncoder = Callable[..., Conditions]  # (pipeline, prompt, source images, **arguments of its encode_prompt)

STATES, POOLED, MASK = "encoder_hidden_states", "pooled_projections", "encoder_attention_mask"
SOURCE = "source_"  # and a number: the latents of an image to edit
CHANNELS = "more_channels"  # joined to the noisy latents
FIRST_FRAME = "first_frame"  # its latents, which stay free of noise and out of the loss
REFERENCE_FRAMES = "reference_frames"  # latents that go before the video's own, and are denoised with them
AUDIO, GUIDANCE = "audio", "guidance"  # added for each call: the noisy sound, and a distilled model's guidance scale


def results(names: dict[int, str], **arguments: Any) -> PromptEncoder:
    """For a denoiser that takes these results of `encode_prompt` as they are."""

    def encode(pipeline: Any, prompt: str, _: list[Image.Image], **given: Any) -> Conditions:
        found = pipeline.encode_prompt(prompt=prompt, **arguments, **given)
        return {name: found[index][0] for index, name in names.items()}

    return encode


def sdxl_prompt(pipeline: Any, prompt: str, _: list[Image.Image], **given: Any) -> Conditions:
    states, _, pooled, _ = pipeline.encode_prompt(prompt, do_classifier_free_guidance=False, **given)
    kept = bool(prompt) or not pipeline.config.force_zeros_for_empty_prompt
    return {STATES: states[0] * kept, "text_embeds": pooled[0] * kept}


def hunyuan15_prompt(pipeline: Any, prompt: str, _: list[Image.Image], **given: Any) -> Conditions:
    """Without the padding, which no token attends to."""
    states, mask, glyphs, glyph_mask = pipeline.encode_prompt(prompt, **given)
    return {STATES: states[mask.bool()], f"{STATES}_2": glyphs[glyph_mask.bool()]}


def ltx2_prompt(pipeline: Any, prompt: str, _: list[Image.Image], **given: Any) -> Conditions:
    states, mask, *_ = pipeline.encode_prompt(prompt, do_classifier_free_guidance=False, **given)
    video, audio, mask = pipeline.connectors(states, mask, padding_side=pipeline.tokenizer.padding_side)
    return {STATES: video[0], f"audio_{STATES}": audio[0], MASK: mask[0]}


def qwen_edit_prompt(pipeline: Any, prompt: str, images: list[Image.Image], **given: Any) -> Conditions:
    return {STATES: pipeline.encode_prompt(prompt, image=images[0], **given)[0][0]}


def qwen_edit_plus_prompt(pipeline: Any, prompt: str, images: list[Image.Image], **given: Any) -> Conditions:
    """Its text encoder sees each image at about 384 x 384 pixels."""
    sides = [[round(384 * (x.height / x.width) ** power / 32) * 32 for power in (0.5, -0.5)] for x in images]
    small = [pipeline.image_processor.resize(image, *size) for image, size in zip(images, sides, strict=True)]
    return {STATES: pipeline.encode_prompt(prompt, image=small, **given)[0][0]}


def sdxl_framing(framing: Framing) -> Conditions:
    """Its conditioning on size and crop (arXiv:2307.01952): the original size, the crop's corner, and the size."""
    original, size = (torch.tensor(x[::-1], dtype=torch.float32) for x in (framing.original, framing.size))
    corner = ((original * (size / original).max() - size) / 2).round()
    return {"time_ids": torch.cat([original, corner, size])}


def frame_rate(framing: Framing) -> Conditions:
    return {"fps": torch.tensor(framing.fps)}


def _edited_images(pipeline: Any, sources: Sources, _: Framing) -> Conditions:
    latents = (vae.encode(pipeline.vae, as_pixels([image]), video=False)[0] for image in sources.images)
    return {f"{SOURCE}{number}": x for number, x in enumerate(latents)}


def _first_frame(pipeline: Any, sources: Sources, _: Framing) -> Conditions:
    return {FIRST_FRAME: vae.encode(pipeline.vae, as_pixels(sources.images), video=True)[0]}


def _wan_frame(pipeline: Any, sources: Sources, framing: Framing) -> Conditions:
    if pipeline.config.expand_timesteps:
        return _first_frame(pipeline, sources, framing)
    device, (width, height) = pipeline.vae.device, framing.size
    image, channels = as_pixels(sources.images)[None, :, 0].to(device), pipeline.vae.config.z_dim
    given = {
        CHANNELS: pipeline.prepare_latents(image, 1, channels, height, width, framing.frames, image.dtype, device)[1]
    }
    if pipeline.image_encoder is not None and pipeline.transformer.config.image_dim:  # Wan 2.1's CLIP
        given[f"{STATES}_image"] = pipeline.encode_image(sources.images[0], device)
    return {name: x[0] for name, x in given.items()}


def _hunyuan15_frame(pipeline: Any, sources: Sources, framing: Framing) -> Conditions:
    first = _first_frame(pipeline, sources, framing)[FIRST_FRAME]
    later = (framing.frames - 1) // pipeline.vae_scale_factor_temporal
    channels = torch.nn.functional.pad(torch.cat([first, torch.ones_like(first[:1])]), (0, 0, 0, 0, 0, later))
    embeds = pipeline.encode_image(sources.images[0], 1, first.device, pipeline.image_encoder.dtype)
    return {CHANNELS: channels, "image_embeds": embeds[0]}


def _vace_control(pipeline: Any, sources: Sources, framing: Framing) -> Conditions:
    """VACE (arXiv:2503.07598). Without a control video or a mask, all of the video is to be generated."""
    device, (width, height) = pipeline.vae.device, framing.size
    video, mask, references = pipeline.preprocess_conditions(
        sources.video, sources.mask, sources.images or None, 1, height, width, framing.frames, torch.float32, device
    )
    latents = pipeline.prepare_video_latents(video, mask, references, device=device)[0]
    given = {"control_hidden_states": torch.cat([latents, pipeline.prepare_masks(mask, references)[0]])}
    count = len(sources.images)
    return given | ({REFERENCE_FRAMES: latents[: len(latents) // 2, :count]} if count else {})


@dataclass(frozen=True)
class SourceEncoder:
    encode: Callable[[Any, Sources, Framing], Conditions]
    least: int  # source images in a row
    most: int
    is_first_frame: bool = False  # if so, a row without a source image gives its video's first frame
    takes_videos: bool = False  # a control video and its mask

    def fit(self, images: list[Image.Image], size: tuple[int, int], own: list[tuple[int, int]]) -> list[Image.Image]:
        """A first frame has the video's `size`, and an image to edit its `own` bucket's. VACE pads its references."""
        if self.takes_videos:
            return images
        sizes = [size] * len(images) if self.is_first_frame else own
        return [fitted([image], each)[0] for image, each in zip(images, sizes, strict=True)]


ONE_IMAGE, IMAGES, ANY_IMAGES = (SourceEncoder(_edited_images, *count) for count in ((1, 1), (1, 10), (0, 10)))
WAN_FRAME, HUNYUAN15_FRAME, LTX2_FRAME = (
    SourceEncoder(encode, 1, 1, is_first_frame=True) for encode in (_wan_frame, _hunyuan15_frame, _first_frame)
)
VACE_CONTROL = SourceEncoder(_vace_control, 0, 10, takes_videos=True)
