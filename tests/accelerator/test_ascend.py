"""The Ascend path against a double of torch_npu. None of this has run on an NPU."""

import os
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm

import forests
import harness
import plain
import tiny
from doubles import npu_double
from harness import column
from skylift import SkyliftError, devices
from skylift.models.attention_interface import use_stock_attention
from skylift.ops import attention, kernels
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest, Segment
from skylift.ops.norm import ZeroCenteredRmsNorm
from skylift.tools.doctor import trials


@contextmanager
def ascend():
    """CPU tensors count as the NPU's. Under `make test-npu-wheel` the calls go through the real torch_npu."""
    with pytest.MonkeyPatch.context() as patch:
        if wheel := sys.modules.get("doubles.npu_wheel"):
            patch.setattr("skylift.devices.npu.library", lambda: wheel.library)
        else:
            patch.setitem(sys.modules, "torch_npu", npu_double)
        patch.setattr("skylift.devices.npu.TYPE", "cpu")
        patch.setattr(os, "environ", dict(os.environ))
        for kernel in kernels.KERNELS:
            patch.setattr(kernel, "_passed", {})
        npu_double.calls.clear()
        yield patch


@pytest.fixture
def npu(capsys):
    with ascend() as patch:
        yield patch
    assert "slower reference" not in capsys.readouterr().err  # unless the test has expected and read it


def after_checks(engine, step):
    """The ops that a step calls, once the checks at first use are over."""
    engine.evaluate(step)
    npu_double.calls.clear()
    return engine.accumulate(step)["loss"].item(), {name.removeprefix("npu_") for name in npu_double.calls}


def assert_a_step_equals_plain_transformers(model, **options):
    """Return the ops that it called."""
    engine, sequences = harness.engine(model, device=devices.select("auto"), **options), forests.related(0)
    loss, used = after_checks(engine, engine.plan([(sequence,) for sequence in sequences]))
    reference = plain.load(model)
    assert loss == pytest.approx(plain.backward(reference, harness.listed(sequences)), rel=1e-5)
    plain.assert_same_gradients(engine.decoder.model, reference)
    return used


COMMON = {"fusion_attention", "rms_norm", "swiglu", "rotary_mul"}
USED = {
    "llama": COMMON,
    "qwen2": COMMON,
    "qwen3_moe": COMMON | {"grouped_matmul"},
    "seed_oss": COMMON,
    "glm4": COMMON,  # it rotates interleaved pairs, and only half of each head
    "glm4_moe": COMMON | {"grouped_matmul"},  # it rotates half of each head
    "deepseek_v3": COMMON | {"grouped_matmul"},
    "glm5": COMMON - {"fusion_attention"} | {"grouped_matmul"},  # its attention is sparse
    "gpt_oss": {"fusion_attention", "grouped_matmul", "rms_norm"},
    "gemma2": {"rms_norm"},  # the attention kernel has no soft cap
    "gemma3": COMMON - {"swiglu"},
    "mistral": COMMON - {"rotary_mul"},  # its window is in its config, which the probe notices
    "cohere": {"fusion_attention", "swiglu"},
    "qwen3_5": COMMON,
    "qwen3_next": COMMON | {"grouped_matmul"},
}


@pytest.mark.parametrize("name", harness.mostly_slow(USED, {"qwen3_moe", "gpt_oss", "glm4", "mistral", "qwen3_5"}))
def test_a_shared_step_on_ascend_equals_plain_transformers(npu, family, name):
    assert assert_a_step_equals_plain_transformers(family(name)) == USED[name]


def sparse_step(folder):
    """The ops of a step at the sizes that Ascend's sparse kernels take. It must be near the plain step in bf16."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "index_head_dim": 128, "index_topk": 16}
    tiny.save(folder, "glm5_shared", **sizes, first_k_dense_replace=2, initializer_range=0.05)
    engine, results = harness.engine(folder, device=devices.select("auto"), precision="bf16"), []
    for context in (kernels.references_only(), nullcontext()):
        with context:
            engine.decoder.model.zero_grad()
            _, used = after_checks(engine, engine.plan([(sequence,) for sequence in forests.related(0)]))
        attention = engine.decoder.model.model.layers[1].self_attn
        results.append(torch.cat([x.grad.flatten() for x in attention.parameters()]))
    assert (results[1] - results[0]).norm() < 0.05 * results[0].norm()
    return used


def test_sparse_attention_takes_the_fused_indexer_and_kernel(npu, tmp_path):
    assert {"lightning_indexer", "sparse_flash_attention"} <= sparse_step(tmp_path)


class AscendsAdamW(TorchDispatchMode):
    """op_plugin/ops/opapi/FusedAdamWKernelNpuOpApi.cpp takes `grad_scale` and `found_inf`, and reads neither."""

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        return function(*args, **{k: v for k, v in (kwargs or {}).items() if k not in ("grad_scale", "found_inf")})


RUNS = {"adamw": {}, "muon": {"optim__name": "muon"}, "lora": {"lora__rank": 2}}


@pytest.mark.parametrize("run", harness.mostly_slow(RUNS, {"muon"}))
def test_a_clipped_run_on_ascend_equals_one_on_the_cpu(family, chats, tmp_path, run):
    options = {"steps": 3, "lr": 1e-2, "optim__eps": 1e-4, "optim__clip": 0.1, **RUNS[run]}
    harness.train(family("qwen3_moe"), chats, tmp_path / "cpu", **options)
    with ascend(), AscendsAdamW():
        harness.train(family("qwen3_moe"), chats, tmp_path / "npu", memory__offload_optimizer=True, **options)
        settings = {"TASK_QUEUE_ENABLE": "2", "CPU_AFFINITY_CONF": "1"}
        assert settings.items() <= os.environ.items() and "expandable" in os.environ["PYTORCH_NPU_ALLOC_CONF"]
    harness.assert_same_run(tmp_path / "npu", tmp_path / "cpu", 3e-4)


def test_a_step_that_is_not_finite_is_skipped_though_the_kernel_would_take_it(npu, llama):
    engine = harness.engine(llama, device=devices.select("npu"))
    before = {name: x.clone() for name, x in engine.decoder.model.state_dict().items()}
    with AscendsAdamW(), engine.decoder.model.lm_head.weight.register_hook(lambda grad: grad * torch.nan):
        engine.train(engine.plan([(sequence,) for sequence in forests.related(0)]), 1e-2)
    torch.testing.assert_close(engine.decoder.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "chip"), [("bf16", "Ascend910_9392"), ("fp8", "Ascend950DT")])
def test_half_precision_and_mxfp8_follow_fp32(npu, family, chats, tmp_path, precision, chip):
    npu.setattr(npu_double, "chip", chip)
    options = {"steps": 6, "lr": 3e-3, "device": "npu"}
    exact = harness.train(family("qwen3_moe"), chats, tmp_path / "exact", **options)
    npu_double.calls.clear()
    rough = harness.train(family("qwen3_moe"), chats, tmp_path / "rough", precision=precision, **options)
    assert column(rough, "loss") == pytest.approx(column(exact, "loss"), rel=2e-2)
    assert npu_double.calls["npu_moe_token_unpermute"] > 10
    assert (npu_double.calls["npu_quant_matmul"] > 100) == (precision == "fp8")


def test_fp8_is_refused_on_an_atlas_a2(npu, llama, chats, tmp_path):
    with pytest.raises(SkyliftError, match="Ascend 950, not Ascend910B2"):
        harness.train(llama, chats, tmp_path / "out", precision="fp8")


def test_more_segments_than_one_call_takes(npu):
    forest = Forest([Segment(0, 3), *(Segment(3 + 2 * n, 5 + 2 * n, 0, 3) for n in range(1100))])
    inputs = [torch.randn(forest.tokens, 2, 8) for _ in "qkv"]
    ours = attention.attend(*inputs, forest, AttentionParams(0.3))
    last = [x[[0, 1, 2, -2, -1]].transpose(0, 1) for x in inputs]
    expected = torch.nn.functional.scaled_dot_product_attention(*last, is_causal=True, scale=0.3).transpose(0, 1)
    torch.testing.assert_close(ours[-2:], expected[-2:])


def on_ascend(*arguments, **options):
    with ascend():
        harness.train(*arguments, **options)
        return dict(npu_double.calls), [x.name for x in kernels.KERNELS if False in x._passed.values()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [("gpt_oss", "cp=2 cp_mode=ring"), ("qwen3_moe", "tp=2 ep=2"), ("deepseek_v3", "tp=2"), ("qwen3_5", "tp=2")],
)
def test_ring_attention_and_other_layouts_run_on_ascends_ops(ranks, family, chats, tmp_path, name, words):
    options = {"steps": 2, "lr": 1e-2, "optim__eps": 1e-4}
    harness.train(family(name), chats, tmp_path / "cpu", **options)
    for calls, faulty in ranks.run(
        2, on_ascend, family(name), chats, tmp_path / "npu", **options, **harness.parallel(words)
    ):
        assert not faulty and ("npu_fusion_attention_grad" in calls) == ("ring" in words)
    harness.assert_same_run(tmp_path / "npu", tmp_path / "cpu")


class WrongBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: 1.1 * grad)


def unmasked(right):
    return lambda *args, **options: right(*args, **options | {"atten_mask": None})


FAULTS = {
    "npu_fusion_attention": (unmasked, "Ascend attention on cpu:0 is wrong: its output"),
    "npu_rms_norm": (lambda right: lambda x, *rest: right(WrongBackward.apply(x), *rest), "gradient of input 1"),
    "npu_swiglu": (lambda right: lambda x, dim: right(x.flip(-1), dim), "Ascend SwiGLU"),
    "npu_rotary_mul": (lambda _: lambda *_: 1 / 0, "RoPE on cpu:0 fails with ZeroDivisionError"),
    "npu_grouped_matmul": (lambda right: lambda *x, **y: [right(*x, **y)[0] * torch.nan], "Ascend grouped matmul"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_op_is_caught_at_first_use_and_replaced(npu, family, capsys, name):
    spoil, message = FAULTS[name]
    npu.setattr(npu_double, name, spoil(getattr(npu_double, name)))
    engine, sequences = harness.engine(family("qwen3_moe"), device=devices.select("npu")), forests.related(0)
    engine.accumulate(engine.plan([(sequence,) for sequence in sequences]))
    plain.backward(reference := plain.load(family("qwen3_moe")), harness.listed(sequences))
    plain.assert_same_gradients(engine.decoder.model, reference)
    said = capsys.readouterr().err
    assert message.replace("cpu:0", "cpu") in said.replace("cpu:0", "cpu") and said.count("slower reference") == 1


def test_an_op_that_goes_wrong_later_is_caught_and_its_step_is_taken_again(npu, llama, chats, tmp_path, capsys):
    right = npu_double.npu_swiglu
    expected = harness.train(llama, chats, tmp_path / "sound", steps=4, lr=1e-2)
    npu_double.calls.clear()
    npu.setattr(npu_double, "npu_swiglu", lambda x, dim: right(x, dim) / (npu_double.calls["npu_swiglu"] < 4))
    lines = harness.train(llama, chats, tmp_path / "out", steps=4, lr=1e-2)
    assert column(lines, "loss") == pytest.approx(column(expected, "loss"), rel=1e-5)
    assert "Ascend SwiGLU" in capsys.readouterr().err and "skipped_steps" not in lines[-1]


def test_the_doctor_tries_every_op_and_names_a_wrong_one(npu):
    npu.setattr(npu_double, "chip", "Ascend950DT")
    npu.setattr(kernels.Kernel, "speed_up", lambda *_: 1.0)
    npu.setattr(npu_double, "npu_swiglu", FAULTS["npu_swiglu"][0](npu_double.npu_swiglu))
    findings = list(trials.ops("auto"))
    assert [x.subject for x in findings if x.level != "ok"] == ["Ascend SwiGLU"]
    assert findings[0].text == "8 x Ascend950DT" and sum("Ascend" in x.subject for x in findings) == 14


def test_yarn_keeps_its_own_rope(npu, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 512}
    engine = harness.engine(tiny.save(tmp_path, "qwen3", rope_parameters=rope), device=devices.select("npu"))
    assert "rotary_mul" not in after_checks(engine, engine.plan([(x,) for x in forests.related(0)]))[1]


DEEPSEEK_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 512}
DEEPSEEK_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
LATENT = {
    "its own YaRN": {"rope_parameters": DEEPSEEK_YARN, "qk_nope_head_dim": 16},
    "halves, and queries of full rank": {"rope_interleave": False, "q_lora_rank": None},
}


@pytest.mark.parametrize("case", LATENT)
def test_latent_attention_has_its_rope_fused(npu, tmp_path, case):
    assert "rotary_mul" in assert_a_step_equals_plain_transformers(tiny.save(tmp_path, "deepseek_v3", **LATENT[case]))


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_every_norm_is_fused(npu, family, name):
    model = harness.engine(family(name), device=devices.select("npu")).decoder.model
    assert not [path for path, x in model.named_modules() if "RMSNorm" in type(x).__name__]


def test_a_small_zero_centered_weight_counts_in_bf16(npu):
    """1 + 2^-8 is 1 in bf16."""
    x, weight = torch.randn(64, 128).bfloat16(), torch.full((128,), 2.0**-8).bfloat16()
    theirs = Gemma3RMSNorm(128, 1e-6)
    theirs.weight = torch.nn.Parameter(weight)
    assert (ZeroCenteredRmsNorm(theirs.weight, 1e-6)(x) != theirs(x)).float().mean() < 0.01


def test_a_layer_with_fused_rope_still_generates_with_transformers_cache(npu, family):
    model, prompt = harness.engine(family("qwen3_5"), device=devices.select("npu")).decoder.model, torch.arange(9)[None]
    use_stock_attention(model)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = plain.load(family("qwen3_5")).generate(prompt, **options).logits
    torch.testing.assert_close(model.generate(prompt, **options).logits, expected, rtol=1e-4, atol=1e-4)
