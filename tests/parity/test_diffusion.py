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
LAYOUTS += [("sd3", 4, {"parallel__replicas": 2}), ("wan", 2, {"lora__rank": 2})]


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
        ({}, {"optim__name": "muon"}, "--optim.name has no effect here: it is not for --method diffusion"),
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


def test_only_the_first_rows_are_read(drawing, tmp_path):
    file = tiny_diffusion.write_pictures(tmp_path, "pixart")
    (tmp_path / "2.png").unlink()
    trainer = skylift.DiffusionTrainer(harness.settings(drawing("pixart"), file, **SMALL, data__max_rows=2))
    assert [x.picture.prompt for x in trainer.load_data().next_batch()] == ["kite 0", "kite 1"] * 2


def test_a_pipeline_with_code_of_its_own_is_refused(drawing, tmp_path):
    index = shutil.copytree(drawing("pixart"), tmp_path / "model") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"vae": ["mine", "Vae"]}))
    with pytest.raises(SkyliftError, match="the vae is the model's own code"):
        harness.train(tmp_path / "model", index, tmp_path / "out", **SMALL)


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


@pytest.mark.parametrize("timesteps", ["uniform", "logit-normal"])
def test_one_denoiser_gets_its_part_of_the_distribution(timesteps):
    def levels(denoiser):
        options = DiffusionConfig(timesteps=timesteps, shift=5.0, denoiser=denoiser)
        schedule, generator = (
            NoiseSchedule(diffusers.FlowMatchEulerDiscreteScheduler(), options, 0.875),
            torch.Generator(),
        )
        return torch.stack([schedule.level(generator, 1) for _ in range(1500)])

    both, high, low, quartiles = levels("both"), levels("high"), levels("low"), torch.tensor([0.25, 0.5, 0.75])
    assert low.max() < 0.875 <= high.min()
    torch.testing.assert_close(high.quantile(quartiles), both[both >= 0.875].quantile(quartiles), rtol=0, atol=0.01)
    torch.testing.assert_close(low.quantile(quartiles), both[both < 0.875].quantile(quartiles), rtol=0, atol=0.04)


def test_the_scheduler_s_shift_and_the_bell():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    scheduler.set_timesteps(sigmas=[0.5], mu=diffusers.pipelines.flux.pipeline_flux.calculate_shift(1000))
    options = DiffusionConfig(timesteps="uniform", scheduler_shift=True, weighting="bell")
    schedule, generator = NoiseSchedule(scheduler, options), torch.Generator()
    levels = torch.stack([schedule.level(generator, 1000) for _ in range(2000)])
    assert levels.median().item() == pytest.approx(scheduler.sigmas[0].item(), abs=0.02)
    assert np.mean([schedule.weight(x, 1000) for x in levels]) == pytest.approx(1, abs=0.04)
    ends, middle = (schedule.weight(torch.tensor(x), 1000) for x in (0.25, 0.5))
    assert ends / middle == pytest.approx((np.exp(-1 / 8) - np.exp(-1 / 2)) / (1 - np.exp(-1 / 2)))


@pytest.mark.slow
def test_training_goes_on_from_an_adapter_and_keeps_the_other_denoiser_s(drawing, tmp_path):
    file = tiny_diffusion.write_pictures(tmp_path, "wan22")
    first = harness.settings(drawing("wan22"), file, **SMALL, lora__rank=2, lora__alpha=6, lora__targets=["to_v"])
    trainer = skylift.DiffusionTrainer(first)
    batch = trainer.load_data().samples(0, 8)
    before = take(trainer, batch, 0.1)["loss"]
    loss, adapter = trainer.evaluate(batch)["loss"], trainer.save_pretrained(tmp_path / "adapter")
    assert abs(loss - before) > 0.01
    for options in ({"lora__rank": 2}, {}):  # as an adapter, and merged
        again = started(adapter, file, **options)[0]
        assert again.evaluate(batch)["loss"] == pytest.approx(loss, rel=1e-5)
        assert again.config.lora.alpha == (6 if options else None)
    harness.train(adapter, file, tmp_path / "out", **STEPS, lora__rank=2, diffusion__denoiser="low")
    for part, is_trained in (("", False), ("transformer_2", True)):
        old, new = (load_file(x / part / "pytorch_lora_weights.safetensors") for x in (adapter, tmp_path / "out/model"))
        assert old.keys() == new.keys() and all(torch.equal(old[key], new[key]) != is_trained for key in old)
    with pytest.raises(SkyliftError, match=r"is an adapter with --lora\.rank 2"):
        started(adapter, file, lora__rank=4)


@pytest.mark.parametrize("name", harness.mostly_slow(["flux", "wan"], quick=[]))
def test_each_validation_leaves_pictures_of_the_held_out_prompts(drawing, tmp_path, name):
    file, kind = tiny_diffusion.write_pictures(tmp_path, name), "gif" if name in VIDEO else "png"
    options = {"eval_data": file, "eval_every": 2, "diffusion__samples": 2, "diffusion__denoising_steps": 2}
    harness.train(drawing(name), file, tmp_path / "out", **STEPS, **options)
    first, last = sorted((tmp_path / "out" / "samples").iterdir())
    listed = [{"prompt": f"kite {n}", "file": f"{n}.{kind}"} for n in range(2)]
    assert (first.name, last.name) == ("step-00000002", "step-00000003")
    assert json.loads((last / "samples.json").read_text()) == {"version": 1, "samples": listed}
    assert Image.open(last / f"0.{kind}").size == ((16, 16) if name in VIDEO else (20, 12))
    assert (first / f"0.{kind}").read_bytes() != (last / f"0.{kind}").read_bytes()


@pytest.mark.parametrize(
    ("name", "row", "options", "message"),
    [
        ("kontext", {}, {}, "line 1: the row has 0 source images, and this model takes 1. Give them in source_image"),
        ("kontext", {"before": "no.png"}, {"data__columns": {"source_image": "before"}}, r"no\.png does not exist"),
        ("wan22_5b", {}, {"diffusion__image_to_video": True}, "line 1: a video needs at least 5 frames"),
        ("wan", {}, {"diffusion__image_to_video": True}, "is for Wan 2.2 5B and LTX-2"),
        ("wan", {}, {"diffusion__denoiser": "high"}, "needs a pipeline with two denoisers"),
        ("flux", {"chosen": "0.png"}, {"method": "diffusion-dpo"}, "line 1: the row has no rejected picture"),
        ("flux", {}, {"diffusion__guidance": 2}, "needs held-out data"),
    ],
)
def test_a_slip_in_a_source_or_a_task_is_named(drawing, tmp_path, name, row, options, message):
    row |= {"text": "a", "image": tiny_media.write_media(tmp_path, "image", 0)[0]}
    with pytest.raises(SkyliftError, match=message):
        harness.train(
            drawing(name), tiny.write_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "out", **SMALL | options
        )
    assert not (tmp_path / "out").exists()
