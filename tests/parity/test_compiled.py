"""Compiled blocks give the plain gradients, in one graph for all layers. The dry run covers Inductor's part."""

from contextlib import contextmanager

import pytest
import torch

import forests
import harness
import plain
import tiny
from skylift.ops.kernels import KERNELS

STEPS = {"steps": 2, "lr": 1e-2, "optim__eps": 1e-4, "batch_size": 6}


@contextmanager
def counting_graphs(backend="aot_eager"):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with torch.compiler.set_stance(force_backend=backend):
        yield torch._dynamo.utils.counters["stats"]


def step_of(engine, seed=0):
    return engine.plan([(sequence,) for sequence in forests.related(seed)])


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.slow
def test_layers_with_routers_share_one_graph(tmp_path, recompute, monkeypatch):
    """transformers appends each layer's router logits to a list, on whose length a graph would depend."""
    harness.needs_grouped_mm("qwen3_moe")
    # A compiled block has none of these, and in bf16 their other rounding would send some tokens to other experts.
    for kernel in (x for x in KERNELS if x.name in ("RMSNorm", "RoPE", "bf16 attention")):
        monkeypatch.setattr(kernel, "usable_for", lambda _: False)
    model = tiny.save(tmp_path, "qwen3_moe", num_hidden_layers=4, mlp_only_layers=[], decoder_sparse_step=1)
    options = {"compile": True, "memory__recompute": recompute, "moe__aux_weight": 0.1, "precision": "bf16"}
    engine, eager = harness.engine(model, **options), harness.engine(model, **options | {"compile": False})
    for layer in [*eager.decoder.body.layers, eager.decoder.body.norm]:  # the same residual stream
        layer.register_forward_pre_hook(lambda _, x: x[0].bfloat16())
    with counting_graphs() as counts:
        for seed in range(2):
            ours, theirs = (x.accumulate(step_of(x, seed)) for x in (engine, eager))
    assert counts["unique_graphs"] == 1
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    plain.assert_same_gradients(engine.decoder.model, eager.decoder.model, 2e-2)


def test_on_one_device_the_residual_stream_is_bf16_and_the_gradients_follow_fp32(llama):
    engine, seen = harness.engine(llama, compile=True, precision="bf16"), []
    engine.decoder.body.norm.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    with counting_graphs("eager"):
        loss = engine.accumulate(step_of(engine))["loss"].item()
    reference = plain.load(llama)
    assert loss == pytest.approx(plain.backward(reference, harness.listed(forests.related(0))), rel=2e-3)
    plain.assert_same_gradients(engine.decoder.model, reference, 5e-2)
    assert set(seen) == {torch.bfloat16}


@pytest.mark.slow
def test_compiled_selective_recompute_repeats_only_the_mlps_wide_matmuls(llama):
    matmuls = {}
    for recompute in ("none", "selective"):
        engine = harness.engine(llama, compile=True, memory__recompute=recompute)
        with counting_graphs():
            engine.accumulate(step_of(engine))
            with torch.profiler.profile() as profile:
                engine.accumulate(step_of(engine))
        matmuls[recompute] = sum(event.name == "aten::mm" for event in profile.events())
    assert matmuls["selective"] - matmuls["none"] == 2 * engine.decoder.config.num_hidden_layers


def train_compiled(*arguments, **options):
    with counting_graphs("aot_eager" if "parallel__tp" in options else "eager") as counts:
        harness.train(*arguments, compile=True, **options)
    return counts["unique_graphs"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words", "options", "one_graph"),
    [
        ("qwen3", "tp=2", {"memory__recompute": "selective"}, True),
        ("qwen3", "", {"memory__recompute": "full", "record": [1]}, True),
        ("qwen3_moe", "ep=2", {"lora__rank": 2}, False),
        ("gpt_oss", "cp=2", {}, False),
    ],
)
def test_a_compiled_layout_equals_one_process(ranks, family, chats, tmp_path, name, words, options, one_graph):
    harness.train(family(name), chats, tmp_path / "single", **STEPS, **options)
    graphs = ranks.run(
        2, train_compiled, family(name), chats, tmp_path / "out", **STEPS | options | harness.parallel(words)
    )
    harness.assert_same_run(tmp_path / "out", tmp_path / "single")
    one_graph &= torch.__version__ >= (2, 9) or "tp" not in words  # torch 2.7 breaks the graph at the collectives.
    # Under tp the first block's input is a view, for which torch compiles a second variant of the one graph.
    assert (max(graphs) <= 1 + ("tp" in words)) == one_graph and min(graphs) > 0
