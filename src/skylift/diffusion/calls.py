"""How each denoiser is called, as its own pipeline calls it.

Every function takes the model, `noisy` latents [batch, channels, (frames,) height, width], `time` [batch] on the
scheduler's scale, and a batch of conditions that it may change. It returns a prediction in the shape of `noisy`.
"""

from typing import Any

import torch
from torch import Tensor

from skylift.diffusion.conditioning import AUDIO, CHANNELS, FIRST_FRAME, GUIDANCE, MASK, SOURCE, STATES, Conditions


def plain(model: Any, noisy: Tensor, time: Tensor, given: Conditions, **more: Any) -> Any:
    return model(hidden_states=noisy, timestep=time, **given, **more, return_dict=False)[0]


def pixart(model: Any, noisy: Tensor, time: Tensor, given: Conditions) -> Tensor:
    """Any further channels are a variance, which its pipeline does not use."""
    output = plain(model, noisy, time, given, added_cond_kwargs={"resolution": None, "aspect_ratio": None})
    return output[:, : noisy.shape[1]]


def sdxl(model: Any, noisy: Tensor, time: Tensor, given: Conditions) -> Tensor:
    return model(noisy, time, given.pop(STATES), added_cond_kwargs=given, return_dict=False)[0]


def _guidance(model: Any, time: Tensor, given: Conditions, unit: float = 1.0) -> Tensor | None:
    """A model that was distilled to take a guidance scale is trained at 1, which is no guidance."""
    scale = given.pop(GUIDANCE, torch.ones_like(time))
    return scale * unit if model.config.guidance_embeds else None


def _as_patches(noisy: Tensor, given: Conditions) -> tuple[Tensor, list[tuple[int, int]]]:
    """One list of the 2 x 2 patches of the picture and then of each image to edit, and the rows and columns of each."""
    count = sum(name.startswith(SOURCE) for name in given)
    images = [torch.pixel_unshuffle(x, 2) for x in (noisy, *(given.pop(f"{SOURCE}{n}") for n in range(count)))]
    return torch.cat([x.flatten(2).mT for x in images], dim=1), [(x.shape[2], x.shape[3]) for x in images]


def _from_patches(patches: Tensor, rows: int, columns: int) -> Tensor:
    return torch.pixel_shuffle(patches[:, : rows * columns].mT.unflatten(2, (rows, columns)), 2)


def _places(grids: list[tuple[int, int]], spacing: int, device: torch.device) -> Tensor:
    """[patches, 3] each one's image, row and column. The images are `spacing` apart."""
    axes = (
        [range(n * spacing, n * spacing + 1), range(rows), range(columns)] for n, (rows, columns) in enumerate(grids)
    )
    places = [torch.cartesian_prod(*(torch.arange(x.start, x.stop, device=device) for x in each)) for each in axes]
    return torch.cat(places).float()


def flux(model: Any, noisy: Tensor, time: Tensor, given: Conditions) -> Tensor:
    (patches, grids), guidance = _as_patches(noisy, given), _guidance(model, time, given)
    ids = {"img_ids": _places(grids, 1, noisy.device), "txt_ids": time.new_zeros(given[STATES].shape[1], 3)}
    return _from_patches(plain(model, patches, time / 1000, given, guidance=guidance, **ids), *grids[0])


def flux2(model: Any, noisy: Tensor, time: Tensor, given: Conditions) -> Tensor:
    """A fourth axis of positions counts the prompt's tokens."""
    (patches, grids), guidance = _as_patches(noisy, given), _guidance(model, time, given)
    words, pad = torch.arange(given[STATES].shape[1], device=noisy.device).float()[:, None], torch.nn.functional.pad
    ids = {"img_ids": pad(_places(grids, 10, noisy.device), (0, 1)), "txt_ids": pad(words, (3, 0))}
    return _from_patches(plain(model, patches, time / 1000, given, guidance=guidance, **ids), *grids[0])


def qwen(model: Any, noisy: Tensor, time: Tensor, given: Conditions) -> Tensor:
    patches, grids = _as_patches(noisy, given)
    shapes = [[(1, *grid) for grid in grids]] * len(noisy)
    return _from_patches(plain(model, patches, time / 1000, given, img_shapes=shapes), *grids[0])


def _time_by_token(time: Tensor, noisy: Tensor, patch: int) -> Tensor:
    """[batch, tokens], which is 0 in the first frame."""
    is_noisy = torch.arange(noisy.shape[2], device=time.device) > 0
    return (time[:, None] * is_noisy).repeat_interleave(noisy.shape[3:].numel() // patch**2, dim=1)


def wan(model: Any, noisy: Tensor, time: Tensor, given: Conditions) -> Tensor:
    if given.pop(FIRST_FRAME, None) is not None:
        time = _time_by_token(time, noisy, model.config.patch_size[-1])
    return plain(model, torch.cat([noisy, given.pop(CHANNELS)], dim=1) if CHANNELS in given else noisy, time, given)


def hunyuan(model: Any, noisy: Tensor, time: Tensor, given: Conditions) -> Tensor:
    guidance = _guidance(model, time, given, 1000.0)
    return plain(model, noisy, time, given, guidance=guidance)


def hunyuan15(model: Any, noisy: Tensor, time: Tensor, given: Conditions) -> Tensor:
    """Text-to-video is image-to-video from zeros. The model masks an image of zeros, so one token stands for it."""
    if CHANNELS not in given:
        given[CHANNELS] = noisy.new_zeros(len(noisy), noisy.shape[1] + 1, *noisy.shape[2:])
        given["image_embeds"] = noisy.new_zeros(len(noisy), 1, model.config.image_embed_dim)
    given["image_embeds"] = given["image_embeds"].to(given[STATES].dtype)  # It goes straight into a norm.
    for suffix in ("", "_2"):
        given.setdefault(MASK + suffix, time.new_ones(given[STATES + suffix].shape[:2]))
    return plain(model, torch.cat([noisy, given.pop(CHANNELS)], dim=1), time, given)


def ltx2(model: Any, noisy: Tensor, time: Tensor, given: Conditions) -> Tensor | tuple[Tensor, Tensor]:
    """With sound it also predicts that. Without, the model's two streams are kept from seeing each other."""
    sound, held = given.pop(AUDIO, None), given.pop(FIRST_FRAME, None) is not None
    audio = noisy.new_zeros(len(noisy), model.config.audio_in_channels, 1) if sound is None else sound
    coordinates = model.rope.prepare_video_coords(len(noisy), *noisy.shape[2:], noisy.device, fps=1.0)
    coordinates[:, 0] /= given.pop("fps")[:, None, None]
    video, audio = model(
        hidden_states=noisy.flatten(2).mT,
        audio_hidden_states=audio.mT,
        timestep=_time_by_token(time, noisy, 1) if held else time,
        audio_timestep=time,
        sigma=time,
        video_coords=coordinates,
        audio_num_frames=audio.shape[2],
        audio_encoder_attention_mask=given[MASK],
        isolate_modalities=sound is None,
        use_cross_timestep=True,
        return_dict=False,
        **given,
    )
    video = video.mT.unflatten(2, noisy.shape[2:])
    return video if sound is None else (video, audio.mT)
