"""What makes a CPU fast changes no result. Each test takes the fast path, even if this machine would not."""

import json
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import forests
import harness
import plain
import skylift
import tiny
from skylift.devices import cpu_matmuls
from skylift.devices.cpu import Cpu
from skylift.devices.cpu_matmuls import Rates
from skylift.engine.model_loader import load_sampler
from skylift.engine.resolve import open_model
from skylift.models.options import ModelOptions
from skylift.ops import attention_cpu_bf16, head, head_reference, linear_cpu, matmul_cpu
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest, Segment
from skylift.ops.precision import autocast_to
from skylift.sampling.base import Request, SamplingParams

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
needs_bf16 = pytest.mark.skipif(not cpu_matmuls.has_bf16(), reason="this CPU has no instructions for bf16")
CPU = torch.device("cpu")


@contextmanager
def on_onednn():
    """Matrices of any size go there. It yields the mock that counts the calls."""
    with (
        mock.patch.object(cpu_matmuls, "rates", lambda: Rates(1, 2, 0)),
        mock.patch.object(matmul_cpu, "MIN_WEIGHTS", 1),
        mock.patch.dict(matmul_cpu._ONEDNN._passed),
    ):
        assert matmul_cpu._ONEDNN.usable(CPU, torch.float32)
        with mock.patch.object(matmul_cpu, "onednn_linear", wraps=matmul_cpu.onednn_linear) as spy:
            yield spy
    assert spy.called


def error(got, wanted):
    return float((got.detach().float() - wanted.detach()).norm() / wanted.detach().norm())


@pytest.mark.parametrize(
    ("name", "recompute"), [("llama", "none"), ("qwen3_moe", "full"), ("gpt_oss", "none"), ("deepseek_v3", "selective")]
)
def test_onednn_gives_the_gradients_of_plain_transformers(family, name, recompute):
    sequences, reference = forests.related(0), plain.load(family(name))
    with on_onednn():
        engine = harness.engine(family(name), memory__recompute=recompute, micro_tokens=100, device=Cpu())
        loss = engine.accumulate(engine.plan([(x,) for x in sequences]))["loss"]
    assert loss.item() == pytest.approx(plain.backward(reference, harness.listed(sequences)), rel=1e-5)
    plain.assert_same_gradients(engine.decoder.model, reference)


def train_on_onednn(*arguments, **options):
    with on_onednn():
        harness.train(*arguments, **options)


@pytest.mark.parametrize("layout", harness.mostly_slow(["tp=2", "", "ep=2", "pp=2 pp_schedule=zero-bubble"], ["tp=2"]))
def test_onednn_on_two_ranks_gives_the_run_of_one_process(ranks, layout, chats, tmp_path):
    model = tiny.save(tmp_path / "start", "qwen3_moe" if "ep=" in layout else "llama", num_hidden_layers=4)
    options = {"steps": 2, "lr": 1e-3, "optim__eps": 1e-4}
    harness.train(model, chats, tmp_path / "alone", **options)
    ranks.run(2, train_on_onednn, model, chats, tmp_path / "out", **options, **harness.parallel(layout))
    harness.assert_same_run(tmp_path / "out", tmp_path / "alone")


def test_the_fused_adapter_gives_pefts_gradients(llama):
    sequences = forests.related(1)
    options = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False)
    reference = peft.get_peft_model(plain.load(llama), options).base_model.model
    with on_onednn():
        engine = harness.engine(llama, lora__rank=4, lora__alpha=12, device=Cpu())
        engine.decoder.model.load_state_dict(reference.state_dict())
        loss = engine.accumulate(engine.plan([(x,) for x in sequences]))["loss"]
    assert type(engine.decoder.model.model.layers[0].mlp.up_proj).__name__ == "FusedLoraLinear"
    assert loss.item() == pytest.approx(plain.backward(reference, harness.listed(sequences)), rel=1e-5)
    plain.assert_same_gradients(engine.decoder.model, reference)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_the_head_in_blocks_and_chunks_equals_full_logits(monkeypatch, dtype, tolerance):
    """Targets lie at the edges of blocks. One is all but certain, and its block dwarfs the others."""
    torch.manual_seed(0)
    monkeypatch.setattr(head_reference, "CHUNK_LOGITS", 3 * 4100)
    layer, targets = nn.Linear(16, 4100, bias=False), torch.tensor([0, 1983, 1984, 3967, 3968, 4099, 7, 2500])
    hidden, weights = 2 * torch.randn(8, 16), torch.randn(8)
    with torch.no_grad():
        layer.weight[2500] *= 3
        hidden[-1] = 30 * layer.weight[2500]
    leaves = [hidden.requires_grad_(), layer.weight]
    wanted = -F.cross_entropy(layer(hidden), targets, reduction="none")
    wanted_grads = torch.autograd.grad(wanted, leaves, weights)
    with autocast_to(CPU, dtype):
        each = head.logprobs(head_reference.Head(layer, 4100), hidden, targets)
        total = head.summed_logprobs(head_reference.Head(layer, 4100), hidden, targets, weights)
    assert type(each.grad_fn).__name__ == "_LogprobsBackward"
    assert error(each, wanted) < tolerance and (each <= 0).all()
    for loss in (total, (each * weights).sum()):
        assert max(map(error, torch.autograd.grad(loss, leaves), wanted_grads)) < tolerance


@pytest.mark.parametrize("offset", [0.0, 4.0])
def test_bf16_attention_is_precise_on_a_forest_even_where_scores_are_large(offset):
    """With the offset, scores are near 64, and merely rounding them to bf16 would be an error of over 10%."""
    torch.manual_seed(0)
    segments = [Segment(0, 100), Segment(100, 270, 0, 100), Segment(270, 271, 1, 270), Segment(271, 299, 0, 100)]
    forest = Forest([*segments, Segment(299, 440)])
    inputs = [(torch.randn(440, heads, 16) + x).bfloat16() for heads, x in ((6, offset), (2, offset), (2, 0))]
    ours, exact = [x.clone().requires_grad_() for x in inputs], [x.float().requires_grad_() for x in inputs]
    visible = torch.zeros(440, 440, dtype=torch.bool)
    for number, segment in enumerate(forest.segments):
        visible[segment.start : segment.end, forest.path(number)] = True
    by_head = [x.transpose(0, 1) for x in exact]
    wanted = F.scaled_dot_product_attention(*by_head, visible.tril(), enable_gqa=True).transpose(0, 1)
    got, grad = attention_cpu_bf16.attend(*ours, forest, AttentionParams(0.25)), torch.randn_like(wanted).bfloat16()
    errors = list(map(error, torch.autograd.grad(got, ours, grad), torch.autograd.grad(wanted, exact, grad.float())))
    assert error(got, wanted) < 0.006
    assert max(errors) < 0.04


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=needs_bf16)])
def test_a_prepacked_layer_equals_the_plain_one(dtype):
    layer, x = nn.Linear(256, 256), torch.randn(1, 5, 256)
    packed = linear_cpu.prepacked(layer, dtype)
    with torch.no_grad(), autocast_to(CPU, dtype):
        assert packed is not layer
        torch.testing.assert_close(packed(x), layer(x))


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt_oss"])
def test_decoding_on_joined_and_prepacked_layers_gives_transformers_log_probs(monkeypatch, family, name):
    """The samples of the second prompt end first, after which the rest are out of order."""
    monkeypatch.setattr(matmul_cpu, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(cpu_matmuls, "rates", lambda: Rates(1, 1, 0))
    config, reference = harness.settings(family(name), "unused"), plain.load(family(name))
    sampler = load_sampler(ModelOptions.of(config), *open_model(config, "prompts"), Cpu())
    attention, joined = sampler.decoder.model.model.layers[0].self_attn, set()
    requests = [Request([5, 6, 7, n], [1, 2], length) for n, length in ((8, 9), (9, 4), (10, 9))]
    groups = sampler.generate(requests, SamplingParams(), lambda _: joined.add(bool(getattr(attention, "joined", 0))))
    assert joined == {name != "gpt_oss"} and not getattr(attention, "joined", None)
    for request, group in zip(requests, groups, strict=True):
        for each in group:
            wanted = plain.forward(reference, request.prompt + each.tokens, [False] * 4 + [True] * len(each.tokens))[0]
            assert sum(each.logprobs) == pytest.approx(wanted.item(), abs=1e-4)


def test_the_back_ends_are_timed_once_for_a_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("SKYLIFT_CACHE", str(tmp_path))
    in_a_new_process = cpu_matmuls.rates.__wrapped__
    first = in_a_new_process()
    assert first.blas > 1e8 and first.onednn > 1e8 and bool(first.bf16) == cpu_matmuls.has_bf16()
    assert in_a_new_process() == first
    (file,) = tmp_path.glob("matmuls-v1/*.json")
    for damage in ("", "[1]", '{"blas": null}'):
        file.write_text(damage)
        assert in_a_new_process()._asdict() == json.loads(file.read_text())
    monkeypatch.setenv("SKYLIFT_CACHE", str(file))  # No folder can be made there.
    assert in_a_new_process().blas > 1e8


def test_auto_takes_bf16_for_a_wide_model_if_it_is_faster_and_a_run_keeps_its_choice(monkeypatch, chats, tmp_path):
    monkeypatch.setattr(cpu_matmuls, "has_amx", lambda: False)
    monkeypatch.setattr(cpu_matmuls, "has_bf16", lambda: True)
    monkeypatch.setattr(attention_cpu_bf16, "accepts", lambda _: False)
    narrow, wide = (tiny.save(tmp_path / str(x), "llama", hidden_size=x, num_hidden_layers=1) for x in (32, 512))
    plain.load(wide).bfloat16().save_pretrained(wide)

    def precision(model, rates, output, steps=1):
        monkeypatch.setattr(cpu_matmuls, "rates", lambda: rates)
        options = {"steps": steps, "batch_size": 1, "device": "cpu"}
        skylift.train(skylift.Config(model=model, data=chats, output=tmp_path / output, **options))
        assert len(harness.metrics(tmp_path / output)) == steps
        assert {x.dtype for x in harness.weights(tmp_path / output).values()} == {torch.float32}
        return json.loads((tmp_path / output / "run.json").read_text())["options"]["precision"]

    assert precision(narrow, Rates(1, 1, 2), "a") == "fp32"
    assert precision(wide, Rates(1, 1, 2), "b") == "bf16"
    assert precision(wide, Rates(1, 1, 0), "b", steps=2) == "bf16"
    assert precision(wide, Rates(1, 1.8, 2), "c") == "fp32"
    assert precision(wide, Rates(1, 1, 2), "c", steps=2) == "fp32"
