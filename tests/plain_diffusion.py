"""The plain way to train a generator: one picture at a time, with the very call that diffusers' own pipeline makes."""

import inspect
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import audio_utils

import harness
import skylift
import tiny
import tiny_diffusion
from allocations import Alive
from skylift.losses.diffusion import denoising_mse

FRAMES, RATE = 9, 16000
FIRST_STEP = {"batch_size": 3, "seed": 1}


@dataclass(frozen=True)
class Case:
    """Most sizes give an odd number of tokens, so that two ranks get unequal shares."""

    name: str
    side: int
    sources: int = 0
    options: dict = field(default_factory=dict)
    kind: str = ""  # of the pipeline, if it is not the folder's own
    sound: bool = False

    @property
    def is_video(self):
        return self.name in tiny_diffusion.VIDEO

    @property
    def text_length(self):
        return None if self.name.startswith(("sdxl", "hunyuan15", "wan_i2v", "qwen_edit")) else 12

    def settings(self, **more):
        sizes = {"diffusion__resolution": self.side, "diffusion__text_length": self.text_length}
        sizes |= {"diffusion__frames": FRAMES} if self.is_video else {}
        return {"method": "diffusion", "diffusion__prompt_dropout": 0, **sizes, **self.options, **more}


_FROM_FRAME = {"diffusion__image_to_video": True}
CASES = {name: Case(name, 12) for name in ("sd3", "flux", "flux2_klein")}
CASES |= {name: Case(name, 48) for name in ("qwen", "wan", "wan_i2v", "wan22", "wan22_i2v", "hunyuan", "vace22")}
CASES |= {
    "sdxl": Case("sdxl", 16),
    "pixart": Case("pixart", 16),
    "kontext": Case("kontext", 12, sources=1),
    "flux2": Case("flux2", 12, sources=2),
    "qwen_edit": Case("qwen_edit", 32, sources=1),
    "qwen_edit_plus": Case("qwen_edit_plus", 32, sources=2),
    "wan22_5b": Case("wan22_5b", 32),
    "wan22_5b_i2v": Case("wan22_5b", 32, options=_FROM_FRAME, kind="WanImageToVideoPipeline"),
    "vace": Case("vace", 48, sources=2),
    "hunyuan15": Case("hunyuan15", 24),
    "hunyuan15_i2v": Case("hunyuan15_i2v", 32),
    "ltx2": Case("ltx2", 32, sound=True),
    "ltx2_silent": Case("ltx2", 32, options={"diffusion__audio": False}),
    "ltx2_i2v": Case("ltx2", 32, options=_FROM_FRAME, kind="LTX2ImageToVideoPipeline", sound=True),
}


def write_rows(folder, case, prompts=("a kite", 'a "red" hill')):
    """(the file, and for each row its prompt, its frames, its sound and the pipeline's arguments for its sources)."""
    random, rows, contents = np.random.default_rng(0), [], []

    def frames(count):
        return random.integers(0, 256, (count, case.side, case.side, 3), dtype=np.uint8)

    for number, prompt in enumerate(prompts):
        own, row, given = frames(FRAMES if case.is_video else 1), {"prompt": prompt}, {}
        sound = random.integers(-9000, 9000, (2, RATE), dtype=np.int16) if case.name == "ltx2" else None
        if case.is_video:
            tiny_diffusion.write_clip(folder / row.setdefault("video", f"{number}.mov"), own, sound)
        else:
            Image.fromarray(own[0]).save(folder / row.setdefault("image", f"{number}.png"))
        sources = list(map(Image.fromarray, frames(case.sources)))
        for index, image in enumerate(sources):
            row.setdefault("source_images", []).append(f"{number}-{index}.png")
            image.save(folder / row["source_images"][-1])
        if case.name == "vace":
            control, mask = frames(FRAMES), frames(FRAMES)[..., :1].repeat(3, axis=3)
            for name, clip in (("source_video", control), ("mask_video", mask)):
                tiny_diffusion.write_clip(folder / row.setdefault(name, f"{number}-{name}.mov"), clip)
            given = {"video": list(map(Image.fromarray, control)), "mask": list(map(Image.fromarray, mask))}
            given["reference_images"] = sources
        elif sources or case.kind or case.name.endswith("i2v"):
            given["image"] = sources if case.sources > 1 else (sources or [Image.fromarray(own[0])])[0]
        rows.append(row), contents.append((prompt, own, sound, given))
    return tiny.write_rows(folder / "rows.jsonl", rows), contents


def load(folder, kind=""):
    absent = dict.fromkeys(
        ["text_encoder_3", "tokenizer_3"] * ("Diffusion3" in (folder / "model_index.json").read_text())
    )
    pipeline = getattr(diffusers, kind or "DiffusionPipeline").from_pretrained(folder, **absent)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def denoisers(pipeline):
    return {name: x for name in ("transformer", "transformer_2", "unet") if (x := getattr(pipeline, name, None))}


@contextmanager
def small_sources(pipeline, side):
    """These pipelines bring a source to a million pixels, or refuse a small one."""
    module = sys.modules[type(pipeline).__module__]
    with pytest.MonkeyPatch.context() as patch:
        if "EditPlus" in type(pipeline).__name__:
            patch.setattr(module, "VAE_IMAGE_SIZE", side * side)
        elif "Edit" in type(pipeline).__name__:
            patch.setattr(module, "calculate_dimensions", lambda *_: (side, side, None))
        elif "Flux2" in type(pipeline).__name__:
            patch.setattr(type(pipeline.image_processor), "check_image_input", staticmethod(lambda image: image))
        yield


def run(pipeline, case, prompt, guidance=1.0, **more):
    """With nothing but classifier-free guidance, and at the size of the case."""
    known = {"height": case.side, "width": case.side, "max_area": case.side**2, "num_frames": FRAMES}
    known |= {"guidance_scale": guidance, "negative_prompt": "", "image_crf": 0, "_auto_resize": False}
    known |= {"use_resolution_binning": False, "clean_caption": False, "max_sequence_length": case.text_length or 512}
    for stream in ("", "audio_"):
        known |= {f"{stream}stg_scale": 0.0, f"{stream}modality_scale": 1.0, f"{stream}guidance_rescale": 0.0}
    known |= {"audio_guidance_scale": guidance, "true_cfg_scale": guidance if "qwen" in case.name else 1.0}
    if hasattr(pipeline, "guider"):
        pipeline.guider = pipeline.guider.new(guidance_scale=guidance)
    taken = inspect.signature(pipeline.__call__).parameters
    with small_sources(pipeline, case.side):
        return pipeline(prompt=prompt, **{name: x for name, x in known.items() if name in taken} | more)


def first_call(pipeline, case, prompt, given):
    """The arguments with which the pipeline first calls its denoiser, and the timestep that they stand for."""

    class Seen(Exception):
        pass

    def stop(model, args, kwargs):
        raise Seen(inspect.signature(model.forward).bind(*args, **kwargs).arguments)

    model = next(iter(denoisers(pipeline).values()))
    with model.register_forward_pre_hook(stop, with_kwargs=True), pytest.raises(Seen) as seen:
        run(pipeline, case, prompt, num_inference_steps=1, **given)
    return dict(seen.value.args[0]), float(pipeline.scheduler.timesteps[0])


@torch.no_grad()
def latents_of(pipeline, case, frames):
    """[1, channels, ...] on the denoiser's scale, as the pipeline undoes it before it decodes."""
    pixels, vae = torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1, pipeline.vae
    if case.name.startswith("flux2"):
        return pipeline._unpatchify_latents(pipeline._encode_vae_image(pixels[:, :, 0], None))
    mean = vae.encode(pixels if case.is_video or "qwen" in case.name else pixels[:, :, 0]).latent_dist.mean
    if case.name == "ltx2":
        return pipeline._normalize_latents(mean, vae.latents_mean, vae.latents_std)
    if "z_dim" not in vae.config:
        return (mean - (vae.config.get("shift_factor") or 0)) * vae.config.scaling_factor
    centre, spread = (torch.tensor(vae.config[f"latents_{x}"]).view(-1, 1, 1, 1) for x in ("mean", "std"))
    return (mean - centre) / spread if case.is_video else ((mean - centre) / spread)[:, :, 0]


@torch.no_grad()
def sound_latents_of(pipeline, sound, length):
    """[1, length, channels] of a magnitude mel spectrogram, through transformers' own."""
    vae, waveform = pipeline.audio_vae, sound[:, : RATE * FRAMES // 24] / 32768
    waveform = np.pad(waveform, [(0, 0), (0, max(0, length * 640 - waveform.shape[1]))])[:, : length * 640]
    filters = audio_utils.mel_filter_bank(513, vae.config.mel_bins, 0, RATE / 2, RATE, "slaney", "slaney")
    options = {"mel_filters": filters, "mel_floor": 1e-5, "log_mel": "log"}
    mels = np.stack(
        [audio_utils.spectrogram(x, audio_utils.window_function(1024), 1024, 160, **options) for x in waveform]
    )
    packed = pipeline._pack_audio_latents(vae.encode(torch.from_numpy(mels).mT[None]).latent_dist.mean)
    return pipeline._normalize_audio_latents(packed[:, :length], vae.latents_mean, vae.latents_std)


def packed(pipeline, case, latents):
    """In the form that the denoiser takes and gives."""
    if case.name.startswith("flux2"):
        return pipeline._pack_latents(pipeline._patchify_latents(latents))
    if case.name == "ltx2":
        return pipeline._pack_latents(latents)
    return pipeline._pack_latents(latents, *latents.shape) if hasattr(pipeline, "_pack_latents") else latents


def error_of(pipeline, case, content, timestep, target, sound_target=None, frames=None):
    """A picture's mean squared error, by the formulas of flow matching and of DDPM. Also returns its noise.

    Only the timestep and the target are Skylift's. If it had other latents in mind, the model would see others here.
    """
    prompt, own, sound, given = content
    arguments, their_timestep = first_call(pipeline, case, prompt, given)
    clean, name = latents_of(pipeline, case, own if frames is None else frames), next(iter(arguments))
    if references := given.get("reference_images", [])[::-1]:  # the pipeline puts each before those so far
        clean = torch.cat([*(latents_of(pipeline, case, np.array(x)[None]) for x in references), clean], dim=2)
    held = clean.shape[2] - target.shape[2]  # frames that the model is given
    assert held == bool(case.kind)
    clean, level, hidden = clean[:, :, held:], timestep / 1000, arguments[name].clone()
    if hasattr(pipeline.scheduler, "alphas_cumprod") and not case.is_video:
        alpha, noise = pipeline.scheduler.alphas_cumprod[int(timestep)], target
        noisy, arguments["timestep"] = alpha.sqrt() * clean + (1 - alpha).sqrt() * noise, torch.tensor([timestep])
    else:
        noise = target + clean
        noisy = (1 - level) * clean + level * noise
        for key in arguments.keys() & {"timestep", "audio_timestep", "sigma"}:
            arguments[key] = (arguments[key].double() * timestep / their_timestep).float()
    noisy, target = packed(pipeline, case, noisy), packed(pipeline, case, target)
    start = held * (case.side // 8) ** 2 if case.name == "ltx2" else 0
    own = np.s_[:, start : start + noisy.shape[1]] if noisy.ndim == 3 else np.s_[:, : noisy.shape[1], held:]
    hidden[own] = noisy
    arguments[name] = hidden
    if case.sound:
        sound_target = sound_target.mT
        arguments["audio_hidden_states"] = (
            sound_latents_of(pipeline, sound, sound_target.shape[1]) + level * sound_target
        )
    elif case.name == "ltx2":
        arguments["isolate_modalities"] = True
    models = list(denoisers(pipeline).values())
    prediction = (
        models[-1 if level < pipeline.config.get("boundary_ratio", 0) else 0](**arguments)
        if len(models) > 1
        else models[0](**arguments)
    )
    error = (prediction[0][own] - target).square().mean()
    return error + (prediction[1] - sound_target).square().mean() if case.sound else error, noise


def gradients(model):
    """A weight that had no part in the loss gets zeros."""
    trained = ((name, x) for name, x in model.named_parameters() if x.requires_grad)
    return {name: torch.zeros_like(x) if x.grad is None else x.grad.clone() for name, x in trained}


def as_trained(pipeline):
    """Its denoisers, with the names that a trainer gives their weights."""
    models = denoisers(pipeline)
    return torch.nn.ModuleDict(models) if len(models) > 1 else next(iter(models.values()))


def started(model, file, view="pictures", **options):
    """(a trainer, the samples of its first step, each with the number of its row)."""
    trainer = skylift.DiffusionTrainer(harness.settings(model, file, **options))
    data = trainer.load_data(view=view)
    return trainer, [x.with_inputs(row=n % len(data)) for n, x in enumerate(data.next_batch())]


def both_steps(model, folder, case):
    """Three samples of two rows: the trainer after its backward pass, its loss, and the plain loss and gradients."""
    (file, contents), seen = write_rows(folder, case), []
    trainer, samples = started(model, file, **case.settings(**FIRST_STEP))
    loss = trainer.forward_backward(samples, lambda out: seen.append(out) or denoising_mse(out))["loss"]
    pipeline, expected, noises = load(model, case.kind), 0.0, []
    for out in seen:
        for n, row in enumerate(out.inputs["row"].tolist()):
            targets = (x.target[n][None] for x in (out, out.audio) if x)
            error, noise = error_of(pipeline, case, contents[row], out.timestep[n].item(), *targets)
            (error / 3).backward()
            expected += error.item() / 3
            noises.append(noise.flatten())
    noise = torch.cat(noises)
    assert len(noises) == 3 and abs(noise.mean()) < 0.2 and abs(noise.std() - 1) < 0.15
    assert len(seen) == len(denoisers(pipeline))  # so prompts of two lengths share a pass, and both denoisers run
    return trainer, loss, expected, gradients(as_trained(pipeline))


def peak_bytes(model, file, **options):
    """The most that a forward and backward pass holds at once, besides the weights, and its loss."""
    trainer, samples = started(model, file, **options)
    weights = [getattr(x, "_local_tensor", x) for x in (*trainer.model.parameters(), *trainer.model.buffers())]
    with Alive(weights) as alive:
        metrics = trainer.forward_backward(samples)
    return alive.peak, metrics["loss"]


def step_of(model, file, **options):
    """Skylift's loss and gradients of the first step, as arrays, which travel between processes as they are."""
    trainer, samples = started(model, file, **options)
    loss = trainer.forward_backward(samples)["loss"]
    shards, whole = trainer._engine.shards, {}
    for name, shard in shards.trainable.items():
        gradient = torch.zeros(shard.spec.shape)
        if shard.primary and shard.grad is not None:
            shard.region.put(gradient, shard.grad)
        whole[name] = shards.mesh.all_ranks.all_reduce(gradient).numpy()
    return loss, whole


def assert_same_gradients(ours, theirs, share=1e-5):
    """To 1e-4 of each value, or to a `share` of the largest in the model."""
    ours, theirs = ({name: torch.as_tensor(x) for name, x in each.items()} for each in (ours, theirs))
    largest = max(float(x.abs().max()) for x in theirs.values())
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=share * largest)
