"""Every pipeline against the calls that diffusers makes itself, with its loss written out in plain_diffusion.py."""

import json
from functools import partial

import pytest
import torch
from PIL import Image

pytest.importorskip("diffusers")

import harness
import plain_diffusion as plain
import tiny_diffusion
import tiny_media  # noqa: F401  # by which `make test-vision` finds this file
from plain_diffusion import CASES
from skylift.models.load import seed_for


def cases(names, quick=()):
    marks = {name: [] if name in quick else [pytest.mark.slow] for name in names}
    return [
        pytest.param(name, marks=x + [pytest.mark.vision] * name.startswith("qwen_edit")) for name, x in marks.items()
    ]


@pytest.fixture(scope="module")
def drawing(saved_once):
    return partial(saved_once, tiny_diffusion.save)


# Each way of dividing tokens meets each kind of denoiser. `benchmarks/diffusion.py parity` runs every layout on all.
_FSDP = ("sdxl", "flux2_klein", "wan22_i2v", "vace22", "ltx2_silent", "wan22_5b", "qwen_edit")
_RING = ("sd3", "kontext", "qwen", "wan_i2v", "vace", "hunyuan15", "ltx2")


@pytest.mark.parametrize("name", cases(CASES, quick=["wan22"]))
def test_a_step_is_the_plain_one_alone_and_on_two_ranks_and_its_export_loads(request, drawing, tmp_path, name):
    case, model = CASES[name], drawing(CASES[name].name)
    trainer, loss, expected, gradients = plain.both_steps(model, tmp_path, case)
    assert loss == pytest.approx(expected, rel=1e-4)
    plain.assert_same_gradients(plain.gradients(trainer.model), gradients)

    trainer.optim_step(0.1)
    exported = plain.as_trained(plain.load(trainer.save_pretrained(tmp_path / "model"), case.kind))
    torch.testing.assert_close(exported.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)

    if request.node.get_closest_marker("slow"):
        options = harness.parallel("" if name in _FSDP else "cp=2 cp_mode=ring" if name in _RING else "cp=2")
        options = case.settings(**plain.FIRST_STEP, **options, memory__recompute="full" if name in _RING else "none")
        loss, ours = request.getfixturevalue("ranks").run(2, plain.step_of, model, tmp_path / "rows.jsonl", **options)[
            0
        ]
        assert loss == pytest.approx(expected, rel=1e-4)
        plain.assert_same_gradients(ours, gradients)


@pytest.mark.slow
def test_an_image_encoder_s_output_serves_a_model_in_bf16(drawing, tmp_path):
    case = CASES["hunyuan15_i2v"]
    model, file, options = drawing(case.name), plain.write_rows(tmp_path, case)[0], case.settings(lora__rank=2)
    exact, rough = (plain.step_of(model, file, **options, precision=x)[0] for x in ("fp32", "bf16"))
    assert rough == pytest.approx(exact, rel=1e-2)


_ADAPTED = [
    "sd3",
    "sdxl",
    "kontext",
    "flux2_klein",
    "qwen",
    "wan22_i2v",
    "vace",
    "hunyuan",
    "hunyuan15_i2v",
    "ltx2_i2v",
]


@pytest.mark.parametrize("name", cases([*_ADAPTED, "qwen_edit_plus"], quick=["kontext"]))
def test_an_adapter_loads_in_its_pipeline_and_is_sampled_from(drawing, cli, tmp_path, name):
    case, calls, folder = CASES[name], {}, tmp_path / "model"
    model, (file, _) = drawing(case.name), plain.write_rows(tmp_path, case)
    trainer, samples = plain.started(model, file, **case.settings(**plain.FIRST_STEP, lora__rank=2, lora__alpha=6))
    pipeline = plain.load(model, case.kind)
    theirs = plain.denoisers(pipeline)
    ours = dict(trainer.model.items()) if len(theirs) > 1 else dict.fromkeys(theirs, trainer.model)
    for part, each in ours.items():
        each.register_forward_pre_hook(lambda _, *given, part=part: calls.update({part: given}), with_kwargs=True)
    trainer.forward_backward(samples), trainer.optim_step(0.1), trainer.save_pretrained(folder)
    for part, (args, kwargs) in calls.items():
        before, named = theirs[part](*args, **kwargs)[0], {"weight_name": "pytorch_lora_weights.safetensors"}
        if part == "transformer_2":
            pipeline.load_lora_weights(folder / part, **named, load_into_transformer_2=True)
        elif hasattr(pipeline, "load_lora_weights"):
            pipeline.load_lora_weights(folder, **named)
        else:
            pipeline.transformer.load_lora_adapter(folder, **named)
        expected = ours[part](*args, **kwargs)[0]
        torch.testing.assert_close(theirs[part](*args, **kwargs)[0], expected, rtol=1e-4, atol=1e-4)
        assert (before - expected).abs().max() > 0.01
    assert calls.keys() == theirs.keys()

    words = "--data", file, "--denoising-steps", 2, "--guidance", 2, "--output", tmp_path / "drawn"
    with plain.small_sources(pipeline, case.side):
        status, output, errors = cli("generate", "--model", folder, *words)
    files = [json.loads(line)["file"] for line in output.splitlines()]
    assert status == 0 and len(files) == 2, errors
    if case.is_video:
        import av

        with av.open(files[0]) as video:
            assert len(video.streams.audio) == case.sound
            assert [(x.width, x.height) for x in video.decode(video=0)] == [(case.side, case.side)] * plain.FRAMES
    else:
        assert Image.open(files[0]).size == (case.side, case.side)


@pytest.mark.parametrize("name", cases(["flux2", "wan22", "wan22_5b_i2v", "vace", "ltx2", "sdxl"]))
def test_the_trainer_draws_what_the_pipeline_draws(drawing, tmp_path, name):
    """With one of Wan 2.2's denoisers under training, the other is loaded to draw."""
    import diffusers

    case = CASES[name]
    model, (file, ((prompt, _, _, given),)) = drawing(case.name), plain.write_rows(tmp_path, case, ["a kite"])
    options = {"diffusion__denoising_steps": 4, "diffusion__guidance": 2.0, "eval_data": file}
    options |= {"diffusion__denoiser": "low"} if name == "wan22" else {}
    trainer, (sample, *_) = plain.started(model, file, **case.settings(**options))
    ((drawn,),), pipeline = trainer.sample([sample]), plain.load(model, case.kind)
    start = torch.Generator().manual_seed(seed_for(sample.seed, "start 0"))
    latents, *sound = (
        torch.randn(x, generator=start)[None] for x in trainer._engine.batcher.drawn_shapes(sample.picture)
    )
    if name == "sdxl":
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
        given |= {"negative_prompt": None}
    elif "wan" in name or name == "vace":  # Euler's steps at levels of 1, 3/4, 1/2 and 1/4
        pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        pipeline.scheduler.sigma_min = 0.25
    if sound:  # the pipeline normalises those that it is given
        given["audio_latents"] = sound[0].mT * pipeline.audio_vae.latents_std + pipeline.audio_vae.latents_mean
    latents = pipeline._patchify_latents(latents) if name == "flux2" else plain.packed(pipeline, case, latents)
    result = plain.run(pipeline, case, prompt, 2.0, num_inference_steps=4, latents=latents, output_type="np", **given)
    assert drawn.pixels.std() > 1 and abs(result[0][0] * 255 - drawn.pixels).max() < 0.51
