"""Diffusion against formulas written out here, and against the calls that diffusers' own pipelines make."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

diffusers = pytest.importorskip("diffusers")

import harness  # noqa: E402
import skylift  # noqa: E402
import tiny  # noqa: E402
import tiny_diffusion  # noqa: E402
import tiny_media  # noqa: E402
from plain_diffusion import load  # noqa: E402
from skylift import DiffusionConfig, SkyliftError  # noqa: E402
from skylift.diffusion.noise import NoiseSchedule  # noqa: E402
from tiny_diffusion import VIDEO  # noqa: E402

SMALL = {"method": "diffusion", "diffusion__resolution": 16, "diffusion__text_length": 12}
STEPS = SMALL | {"steps": 3, "batch_size": 3, "lr": 1e-2, "optim__eps": 1e-4, "optim__schedule": "constant"}


@pytest.fixture(scope="module")
def drawing(saved_once):
    return partial(saved_once, tiny_diffusion.save)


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


LAYOUTS = [(name, 2, {}) for name in ("flux", "wan22", "hunyuan", "pixart")]
LAYOUTS += [("sd3", 4, {"parallel__replicas": 2}), ("wan", 2, {"lora__rank": 2, "parallel__cp": 2})]


@pytest.mark.slow
@pytest.mark.parametrize("case", LAYOUTS, ids=str)
def test_sharding_recompute_and_a_resume_change_nothing(drawing, ranks, tmp_path, case):
    name, size, options = case
    model, file = drawing(name), tiny_diffusion.write_pictures(tmp_path, name, 7)
    common = STEPS | {
        "diffusion__ema": 0.2,
        "data__validation": 1,
        "eval_every": 1,
        "diffusion__samples": 0,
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
    times = torch.stack([objective.level(generator, 1) for _ in range(4000)])
    assert (times < 0.25).float().mean() == pytest.approx(share, abs=0.02)
