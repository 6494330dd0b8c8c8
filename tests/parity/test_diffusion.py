"""Diffusion against formulas written out here, and against the calls that diffusers' own pipelines make."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

diffusers = pytest.importorskip("diffusers")

import harness  # noqa: E402
import skylift  # noqa: E402
import tiny  # noqa: E402
import tiny_diffusion  # noqa: E402
import tiny_media  # noqa: E402
from skylift import DiffusionConfig, SkyliftError  # noqa: E402
from skylift.diffusion.noise import NoiseSchedule  # noqa: E402
from tiny_diffusion import PIPELINES, VIDEO  # noqa: E402

SMALL = {"method": "diffusion", "diffusion__resolution": 16, "diffusion__text_length": 12}
STEPS = SMALL | {"steps": 3, "batch_size": 3, "lr": 1e-2, "optim__eps": 1e-4, "optim__schedule": "constant"}


@pytest.fixture(scope="module")
def drawing(saved_once):
    return partial(saved_once, tiny_diffusion.save)


def load(folder):
    absent = (
        {"text_encoder_3": None, "tokenizer_3": None}
        if "Diffusion3" in (folder / "model_index.json").read_text()
        else {}
    )
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **absent)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def weights(output):
    return {name: x for file in (output / "model").glob("**/*.safetensors") for name, x in load_file(file).items()}


def started(model, file, **options):
    """(a trainer, the batches of its run)."""
    trainer = skylift.DiffusionTrainer(harness.settings(model, file, **SMALL, **options))
    return trainer, trainer.load_data().remaining_batches(0)


def take(trainer, batch, lr):
    return trainer.forward_backward(batch) | trainer.optim_step(lr)


def calls_of(transformer):
    calls = []
    transformer.register_forward_pre_hook(
        lambda _, x, named: calls.append(dict(zip(["hidden_states"], x, strict=False)) | named), with_kwargs=True
    )
    return calls


@pytest.mark.parametrize("name", harness.mostly_slow(PIPELINES, quick=["wan", "flux", "pixart"]))
def test_the_loss_equals_its_formula(drawing, tmp_path, name):
    """The noise and its level are read off what the transformer is shown. All else comes from diffusers."""
    frames = np.random.default_rng(0).integers(0, 256, (5 if name in VIDEO else 1, 16, 16, 3), dtype=np.uint8)
    tiny_media.write_video(tmp_path / "a.mov", frames)
    Image.fromarray(frames[0]).save(tmp_path / "a.png")
    row = {"prompt": "a red kite"} | ({"video": "a.mov"} if name in VIDEO else {"image": "a.png"})
    file = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    trainer, batches = started(drawing(name), file, diffusion__prompt_dropout=0, steps=1)
    ours = calls_of(trainer.model)
    values = take(trainer, next(batches), 0.0)
    (shown,), pipeline = ours, load(drawing(name))
    theirs, more = calls_of(pipeline.transformer), {"num_frames": 5} if name in VIDEO else {}
    more |= {"use_resolution_binning": False, "clean_caption": False} if name == "pixart" else {}
    options = {"num_inference_steps": 1, "guidance_scale": 1.0, "max_sequence_length": 12, "output_type": "latent"}
    pipeline(prompt="a red kite", height=16, width=16, **options, **more)
    given = {
        key: x.expand(4, *x.shape[1:]) if torch.is_tensor(x) and "_ids" not in key else x
        for key, x in theirs[0].items()
    }

    pixels, vae = torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1, pipeline.vae.config
    clean = pipeline.vae.encode(pixels if name in VIDEO else pixels[:, :, 0]).latent_dist.mean.detach()
    if name == "wan":
        clean = (clean - torch.tensor(vae.latents_mean).view(-1, 1, 1, 1)) / torch.tensor(vae.latents_std).view(
            -1, 1, 1, 1
        )
    else:
        clean = (clean - (vae.get("shift_factor") or 0)) * vae.scaling_factor
    clean = pipeline._pack_latents(clean, 1, 4, 8, 8) if name == "flux" else clean
    noisy, time = shown["hidden_states"], shown["timestep"]
    level = time.view(-1, *[1] * (noisy.ndim - 1)) / (1 if name == "flux" else 1000)
    if name == "pixart":
        alphas = pipeline.scheduler.alphas_cumprod[time.long()].view(level.shape)
        target = noise = (noisy - alphas.sqrt() * clean) / (1 - alphas).sqrt()
    else:
        noise = (noisy - (1 - level) * clean) / level
        target = noise - clean
    assert abs(noise.mean()) < 0.25 and abs(noise.std() - 1) < 0.2 and len(set(time.tolist())) == 4
    guess = pipeline.transformer(**given | {"hidden_states": noisy, "timestep": time})[0]
    loss = (guess[:, : target.shape[1]] - target).square().mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in pipeline.transformer.parameters() if x.grad is not None])
    assert (values["loss"], values["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


LAYOUTS = [(name, 2, {}) for name in PIPELINES] + [("sd3", 4, {"parallel__replicas": 2}), ("wan", 2, {"lora__rank": 2})]


@pytest.mark.slow
@pytest.mark.parametrize("case", LAYOUTS, ids=str)
def test_sharding_recompute_and_a_resume_change_nothing(drawing, ranks, tmp_path, case):
    name, size, options = case
    model, file = drawing(name), tiny_diffusion.write_pictures(tmp_path, name, 7)
    common = STEPS | {
        "diffusion__ema": 0.2,
        "data__validation": 1,
        "eval_every": 1,
        "lora__rank": options.get("lora__rank", 0),
    }
    harness.train(model, file, tmp_path / "single", **common)
    ranks.run(
        size,
        harness.train,
        model,
        file,
        tmp_path / "out",
        **common | options | {"steps": 2, "memory__recompute": "full"},
    )
    harness.train(model, file, tmp_path / "out", **common, micro_tokens=1)
    harness.assert_same_run(tmp_path / "out", tmp_path / "single")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "single"), rtol=1e-4, atol=1e-4)


def test_the_export_is_the_moving_average(drawing, tmp_path):
    file = tiny_diffusion.write_pictures(tmp_path, "pixart")
    harness.train(drawing("pixart"), file, tmp_path / "plain", **STEPS, checkpoint__export_every=1)
    harness.train(drawing("pixart"), file, tmp_path / "out", **STEPS, diffusion__ema=0.2)
    average = load(drawing("pixart")).transformer.state_dict()
    for step, decay in enumerate([2 / 11, 0.2, 0.2], 1):
        now = load_file(tmp_path / f"plain/exports/step-{step:08}/transformer/diffusion_pytorch_model.safetensors")
        average = {key: decay * x + (1 - decay) * now[key] for key, x in average.items()}
    torch.testing.assert_close(dict(load(tmp_path / "out" / "model").transformer.state_dict()), average)


@pytest.mark.parametrize("name", harness.mostly_slow(["sd3", "flux", "wan", "hunyuan"], quick=["flux"]))
def test_an_adapter_loads_in_its_pipeline_and_is_sampled_from(drawing, cli, tmp_path, name):
    file, options = tiny_diffusion.write_pictures(tmp_path, name), {"lora__rank": 2, "lora__alpha": 6}
    options |= {"diffusion__frames": 5} if name in VIDEO else {}
    trainer, batches = started(drawing(name), file, steps=2, **options)
    ours = calls_of(trainer.model)
    for step in batches:
        take(trainer, step, 0.1)
    trainer.save_pretrained(tmp_path / "model")
    pipeline = load(drawing(name))
    before = pipeline.transformer(**ours[0])[0]
    pipeline.load_lora_weights(tmp_path / "model", weight_name="pytorch_lora_weights.safetensors")
    expected = trainer.model(**ours[0])[0]
    torch.testing.assert_close(pipeline.transformer(**ours[0])[0], expected, rtol=1e-4, atol=1e-4)
    assert (before - expected).abs().max() > 0.01
    (tmp_path / "prompts.txt").write_text("a kite\nhills\n")
    words = "--data", tmp_path / "prompts.txt", "--data.documents", "line", "--denoising-steps", 2
    status, output, _ = cli("generate", "--model", tmp_path / "model", *words, "--output", tmp_path / "drawn")
    files = [json.loads(line)["file"] for line in output.splitlines()]
    assert status == 0 and len(files) == 2
    if name in VIDEO:
        import av

        assert [(x.width, x.height) for x in av.open(files[0]).decode()] == [(16, 16)] * 5
    else:
        assert Image.open(files[0]).size == (16, 16)


def test_pictures_keep_their_shape_and_are_encoded_once(drawing, tmp_path):
    model, file = (
        shutil.copytree(drawing("pixart"), tmp_path / "model"),
        tiny_diffusion.write_pictures(tmp_path, "pixart"),
    )
    options = {"data__cache": tmp_path / "cache", "batch_size": 6}
    for buckets, expected in ((True, [(2, 4, 6, 10), (2, 4, 8, 8), (2, 4, 12, 6)]), (False, [(6, 4, 8, 8)])):
        trainer, batches = started(model, file, diffusion__buckets=buckets, **options)
        calls = calls_of(trainer.model)
        take(trainer, next(batches), 0.0)
        assert sorted(tuple(x["hidden_states"].shape) for x in calls) == expected
    cached = {x: x.stat().st_mtime_ns for x in (tmp_path / "cache").rglob("*.safetensors")}
    assert len(cached) == 2 * 6 + 4 + 1  # pictures in two ways, prompts, and the empty one
    harness.train(model, file, tmp_path / "again", **SMALL, **options, steps=1)
    assert cached == {x: x.stat().st_mtime_ns for x in (tmp_path / "cache").rglob("*.safetensors")}


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"text": "a", "image": "none.png"}, {}, r"rows\.jsonl, line 2: the image .*none\.png does not exist"),
        ({"text": "a", "image": "rows.jsonl"}, {}, r"line 2: the image .*rows\.jsonl is broken"),
        (
            {"text": "a", "images": ["0.png", "0.png"]},
            {},
            "line 2: the row has image and image, and this model takes one",
        ),
        ({"image": "0.png"}, {}, "line 2: the row has no prompt"),
        ({}, {"parallel__tp": 2}, "--parallel.tp has no effect here: it is not for --method diffusion"),
        ({}, {"diffusion__shift": 3}, "is for flow matching"),
        (
            {},
            {"method": "sft", "diffusion__resolution": 512, "diffusion__text_length": None},
            "Train it with --method diffusion",
        ),
    ],
)
def test_a_slip_is_named(drawing, tmp_path, row, options, message):
    file = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"text": "a", "image": tiny_media.write_media(tmp_path, "image", 0)[0]}, row]
    )
    with pytest.raises(SkyliftError, match=message):
        harness.train(drawing("pixart"), file, tmp_path / "out", **SMALL | options)
    assert not (tmp_path / "out").exists()


def test_an_unused_column_is_named(drawing, tmp_path, capsys):
    row = {"caption": "a", "image": tiny_media.write_media(tmp_path, "image", 0)[0]}
    file = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"text": "b"}, row | {"text": "c"}, row | {"text": ""}])
    skylift.DiffusionTrainer(harness.settings(drawing("pixart"), file, **SMALL)).load_data()
    assert "not shown to the model: 'text' in 2 rows." in capsys.readouterr().err


def test_a_pipeline_with_code_of_its_own_is_refused(drawing, tmp_path):
    index = shutil.copytree(drawing("pixart"), tmp_path / "model") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"vae": ["mine", "Vae"]}))
    with pytest.raises(SkyliftError, match="the vae is the model's own code"):
        harness.train(tmp_path / "model", "unused", tmp_path / "out", **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rank"), [("wan", 0), ("flux", 2), ("sd3", 0)])
def test_bf16_stays_near_fp32(drawing, ranks, cli, tmp_path, name, rank):
    model, file = drawing(name), tiny_diffusion.write_pictures(tmp_path, name)
    options = STEPS | {"lr": 1e-3, "lora__rank": rank} | ({"diffusion__frames": 5} if name in VIDEO else {})
    exact = harness.column(harness.train(model, file, tmp_path / "fp32", **options), "loss")
    alone = harness.train(model, file, tmp_path / "one", **options, precision="bf16")
    sharded = ranks.run(2, harness.train, model, file, tmp_path / "two", **options, precision="bf16")[0]
    assert harness.column(alone + sharded, "loss") == pytest.approx(2 * exact, rel=2e-2)
    words = "--data", file, "--denoising-steps", 1, "--precision", "bf16", "--output", tmp_path / "drawn"
    assert len(cli("generate", "--model", tmp_path / "two" / "model", *words)[1].splitlines()) == 6


@pytest.mark.parametrize(("timesteps", "share"), [(None, 0.136), ("logit-normal", 0.136), ("uniform", 0.25)])
def test_noise_levels_follow_their_distribution(timesteps, share):
    """The share below a quarter. For a logit-normal that is the normal's at -ln 3."""
    objective = NoiseSchedule(
        diffusers.FlowMatchEulerDiscreteScheduler(), DiffusionConfig(timesteps=timesteps, shift=1.0)
    )
    generator = torch.Generator().manual_seed(0)
    times = torch.stack([objective.add_noise(torch.zeros(1), generator).timestep for _ in range(4000)])
    assert (times < 250).float().mean() == pytest.approx(share, abs=0.02)
