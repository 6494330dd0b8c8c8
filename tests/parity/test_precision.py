"""fp16, fp8, quantisation and the deterministic mode."""

import json

import peft
import pytest
import torch
import transformers

import forests
import harness
import plain
import tiny
from harness import column
from skylift import SkyliftError
from skylift.engine.engine import Engine
from skylift.ops import nf4

STEPS = {"steps": 6, "lr": 3e-3, "optim__schedule": "constant"}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "attention_bias": True}
    return tiny.save(tmp_path_factory.mktemp("wide"), "qwen3", initializer_range=0.05, **sizes)


@pytest.mark.parametrize(("name", "options"), [("llama", {"optim__name": "muon"}), ("qwen3_moe", {"lora__rank": 2})])
def test_fp16_follows_fp32_and_loses_no_step_to_an_overflow(family, chats, tmp_path, monkeypatch, name, options):
    monkeypatch.setattr("skylift.engine.optimizer_step._GROWTH_INTERVAL", 2)
    exact = harness.train(family(name), chats, tmp_path / "exact", **STEPS, **options)
    for steps in (3, 6):
        rough = harness.train(
            family(name), chats, tmp_path / "out", precision="fp16", **STEPS | {"steps": steps}, **options
        )
    for key, tolerance in (("loss", 2e-3), ("grad_norm", 3e-2)):
        assert column(rough, key) == pytest.approx(column(exact, key), rel=tolerance)
    assert "skipped_steps" not in rough[-1] and len(set(column(rough, "loss_scale"))) > 1


def test_the_loss_scale_saves_gradients_that_fp16_would_flush(llama):
    def error(scale):
        engine = harness.engine(llama, precision="fp16")
        engine.loss_scale, step = scale, engine.plan([(x,) for x in forests.related(0)])
        engine.accumulate(step, times=10**5)  # as in a step of many more tokens
        ours = engine.decoder.model.model.layers[0].mlp.up_proj.weight.grad * 10**5 / scale
        return ((ours - expected).norm() / expected.norm()).item()

    plain.backward(reference := plain.load(llama), harness.listed(forests.related(0)))
    expected = reference.model.layers[0].mlp.up_proj.weight.grad
    assert error(2.0**16) < 0.02 and error(1.0) > 0.3


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "size", "words"), [("fp8", 1, ""), ("fp8", 4, "tp=2"), ("fp16", 4, "pp=2")])
def test_fp8_and_fp16_follow_fp32_on_any_layout(ranks, wide, chats, tmp_path, precision, size, words):
    pytest.importorskip("torchao")
    exact = harness.train(wide, chats, tmp_path / "exact", **STEPS)
    half = harness.train(wide, chats, tmp_path / "half", precision="bf16", **STEPS)
    rough = ranks.run(
        size, harness.train, wide, chats, tmp_path / "out", precision=precision, **STEPS, **harness.parallel(words)
    )[0]
    assert column(rough, "loss") == pytest.approx(column(exact, "loss"), rel=2e-2)
    errors = [abs(lines[0]["grad_norm"] - exact[0]["grad_norm"]) for lines in (half, rough)]
    assert (errors[1] > errors[0]) == (precision == "fp8")


def evaluated(model, source, chats):
    with torch.no_grad():
        samples = [sample[0] for sample in harness.epoch(source, chats)]
        return -sum(plain.forward(model, *sample)[0].item() for sample in samples) / sum(sum(m) for _, m in samples)


@pytest.mark.parametrize(("kind", "size"), [("int8", 1), ("int4", 1), ("int4", 2)])
def test_an_integer_export_loads_and_is_the_model_that_was_trained(ranks, wide, chats, tmp_path, kind, size):
    pytest.importorskip("torchao"), pytest.importorskip("compressed_tensors")
    options = {"quant__aware": kind, "eval_data": chats, **STEPS}
    lines = ranks.run(size, harness.train, wide, chats, tmp_path / "out", **options)[0]
    ranks.run(size, harness.train, wide, chats, tmp_path / "out", quant__export=kind, **options)  # on a finished run
    folder = tmp_path / "out" / f"model-{kind}"
    loss = evaluated(transformers.AutoModelForCausalLM.from_pretrained(folder), wide, chats)
    assert loss == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)
    assert loss != pytest.approx(evaluated(plain.load(tmp_path / "out" / "model"), wide, chats), rel=1e-6)
    blocks = sum(x.nbytes for name, x in harness.weights(tmp_path / "out").items() if "proj.weight" in name)
    saved = (tmp_path / "out" / "model" / "model.safetensors").stat().st_size - (
        folder / "model.safetensors"
    ).stat().st_size
    assert saved > 0.9 * blocks * (31 - int(kind[3:])) / 32


def test_an_integer_export_of_a_mixture_loads(chats, tmp_path):
    pytest.importorskip("compressed_tensors")
    source = tiny.save(tmp_path / "source", "qwen3_moe", moe_intermediate_size=32)
    lines = harness.train(source, chats, tmp_path / "out", steps=1, quant__export="int8", eval_data=chats)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "model-int8")
    assert evaluated(model, source, chats) == pytest.approx(lines[-1]["eval_loss"], rel=2e-3)


# Appendix E of the QLoRA paper, to four places.
NF4 = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626]
NF4 = torch.tensor([*NF4, 0.7230, 1])


def test_nf4_takes_the_nearest_of_the_papers_levels():
    weight = torch.randn(8, 128)
    blocks = weight.view(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    expected = NF4[((blocks / scales)[..., None] - NF4).abs().argmin(-1)] * scales
    stored = nf4.quantise(weight)
    assert stored["codes"].nbytes == weight.numel() // 2
    assert (nf4.dequantise(*stored.values(), torch.float32) - expected.view(8, 128)).abs().quantile(0.99) < 2e-4


def test_lora_on_a_4_bit_base_equals_peft_on_the_rounded_weights(ranks, wide, chats, tmp_path):
    options = {"lora__rank": 2, "quant__base": "nf4", "optim__eps": 1e-4, **STEPS}
    harness.train(wide, chats, tmp_path / "out", **options)
    base = plain.load(wide)
    for layer in (module for module in base.model.layers.modules() if isinstance(module, torch.nn.Linear)):
        layer.weight.data = nf4.dequantise(*nf4.quantise(layer.weight.data).values(), torch.float32)
    reference = peft.PeftModel.from_pretrained(base, tmp_path / "out" / "model", is_trainable=True).eval()
    engine = harness.engine(tmp_path / "out" / "model", lora__rank=2, quant__base="nf4")
    engine.accumulate(engine.plan([(x,) for x in forests.related(0)]))
    plain.backward(reference, harness.listed(forests.related(0)))
    ours, theirs = ([x.grad for x in m.parameters() if x.requires_grad] for m in (engine.decoder.model, reference))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6)
    size = 2 if torch.__version__ < (2, 13) else 4  # before that, FSDP takes no integers
    ranks.run(size, harness.train, wide, chats, tmp_path / "sharded", parallel__pp=2, **options)
    harness.assert_same_run(tmp_path / "sharded", tmp_path / "out")


def test_the_deterministic_mode_ignores_free_memory_and_ends_with_the_run(llama, chats, tmp_path, monkeypatch):
    modes, train = [], Engine.update
    monkeypatch.setattr(
        Engine, "update", lambda *x: modes.append(torch.are_deterministic_algorithms_enabled()) or train(*x)
    )
    for output, free in (("first", 2**34), ("second", 2**29)):
        monkeypatch.setattr("skylift.devices.cpu.Cpu.free_bytes", lambda _: free)  # noqa: B023
        harness.train(llama, chats, tmp_path / output, deterministic=True, batch_size=24, **STEPS)
    harness.assert_same_run(tmp_path / "first", tmp_path / "second", 0)
    assert all(modes) and not torch.are_deterministic_algorithms_enabled()
    assert json.loads((tmp_path / "first" / "run.json").read_text())["options"].get("deterministic") is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant__base": "nf4"}, "needs --lora.rank"),
        ({"quant__base": "nf4", "lora__rank": 2}, "no linear layer has a multiple of 64 inputs"),
        ({"quant__export": "int4", "lora__rank": 2}, "Merge the adapter first"),
        ({"quant__aware": "int4", "precision": "fp8"}, "cannot be used with --precision fp8"),
    ],
)
def test_quantisation_that_cannot_take_effect_is_refused(llama, chats, tmp_path, options, message):
    with pytest.raises(SkyliftError, match=message):
        harness.train(llama, chats, tmp_path / "out", **options)
