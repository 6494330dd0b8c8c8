"""What saves memory leaves the gradients alone, and does save it."""

import gc
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import forests
import harness
import plain
import tiny
from allocations import Alive
from harness import column
from skylift import SkyliftError
from skylift.devices.cpu import Cpu
from skylift.models.decoder import Decoder
from skylift.optim import state_store

MODES = {
    "none": {},
    "selective": {"memory__recompute": "selective"},
    "full": {"memory__recompute": "full"},
    "one layer": {"memory__recompute": "full", "memory__recompute_layers": 1},
    "chunked": {"memory__mlp_chunk": 16},
    "offload": {"memory__offload_activations": True},
    "all": {"memory__recompute": "full", "memory__mlp_chunk": 16, "memory__offload_activations": True}
    | {"memory__offload_optimizer": True},
}
STEPS = {"steps": 3, "lr": 1e-2, "optim__eps": 1e-4, "optim__weight_decay": 0.1, "micro_tokens": 130, "batch_size": 6}


@contextmanager
def with_memory_of_its_own():
    """The CPU as an accelerator: tensors really are copied out and back, however small."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cpu, "is_host", False)
        patch.setattr("skylift.engine.offload.LEAST_BYTES", 1)
        patch.setattr("skylift.engine.offload.AHEAD_BYTES", 20_000)
        patch.setattr("skylift.optim.optimizer.BUCKET", 3000)
        yield


def train(*arguments, **options):
    with with_memory_of_its_own():
        return harness.train(*arguments, **options)


def shared_step(engine):
    return engine.plan([(sequence,) for sequence in forests.related(0)])


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, mode) for name in ("qwen3", "glm4_moe") for mode in MODES]
    + [pytest.param(name, "selective", marks=pytest.mark.slow) for name in tiny.FAMILIES | tiny.STRANGERS]
    + [(name, "all") for name in ("glm4", "gemma2", "gpt_oss", "qwen3_next", "glm5", "mamba2", "gpt2", "roberta")],
)
def test_each_mode_gives_the_plain_gradients(family, name, mode):
    aux = {"moe__aux_weight": 0.1} if name in ("qwen3_moe", "gpt_oss", "qwen3_next") else {}
    with with_memory_of_its_own():
        engine = harness.engine(family(name), **MODES[mode], **aux)
        engine.accumulate(shared_step(engine))
    reference = plain.load(family(name))
    plain.backward(reference, harness.listed(forests.related(0)), engine.router_losses.weights.get("aux_loss"))
    plain.assert_same_gradients(engine.decoder.model, reference)


LAYOUTS = {"fsdp": (2, ""), "tp": (2, "tp=2 ep=2"), "ring": (2, "cp=2 cp_mode=ring"), "ulysses": (2, "cp=2")}
LAYOUTS["pp"] = 4, "pp=2"
QUICK = {("all", "fsdp"), ("full", "pp")}


@pytest.mark.parametrize(
    ("mode", "layout"),
    [
        pytest.param(mode, layout, marks=() if (mode, layout) in QUICK else pytest.mark.slow)
        for mode in list(MODES)[1:]
        for layout in LAYOUTS
    ],
)
def test_each_mode_composes_with_each_layout(ranks, family, chats, tmp_path, mode, layout):
    size, words = LAYOUTS[layout]
    harness.train(family("glm4_moe"), chats, tmp_path / "single", **STEPS)
    ranks.run(
        size, train, family("glm4_moe"), chats, tmp_path / "out", **STEPS, **MODES[mode], **harness.parallel(words)
    )
    harness.assert_same_run(tmp_path / "out", tmp_path / "single")


def test_selective_recompute_in_bf16_gives_a_hybrids_gradients(family):
    results = []
    for mode in ("none", "selective"):
        engine = harness.engine(family("qwen3_5"), precision="bf16", **MODES[mode])
        engine.accumulate(shared_step(engine))
        results.append([x.grad for x in engine.decoder.model.parameters()])
    torch.testing.assert_close(*results)


def test_selective_recompute_skips_and_records_a_step_that_is_not_finite(llama, chats, tmp_path, capsys):
    with pytest.raises(SkyliftError, match="the run diverged"):
        harness.train(llama, chats, tmp_path / "out", steps=3, lr=1e30, record=[1], **MODES["selective"])
    assert "the first value that is not finite" in capsys.readouterr().err


def test_selective_recompute_composes_with_expert_parallelism(ranks, family, chats, tmp_path):
    harness.train(family("deepseek_v3"), chats, tmp_path / "single", **STEPS)
    ranks.run(2, train, family("deepseek_v3"), chats, tmp_path / "out", **STEPS, **MODES["selective"], parallel__ep=2)
    harness.assert_same_run(tmp_path / "out", tmp_path / "single")


def train_overlapped(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("skylift.distributed.parallelize.NO_OVERLAP", ())
        harness.train(*arguments, **options)


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("qwen3_moe", 2, {"memory__recompute": "full"}),
        pytest.param("gpt_oss", 4, {"lora__rank": 2, "parallel__pp": 2, "batch_size": 1}, marks=pytest.mark.slow),
    ],
)
def test_overlapping_the_all_to_all_changes_nothing(ranks, family, chats, tmp_path, name, size, options):
    harness.train(family(name), chats, tmp_path / "single", **STEPS | options | {"parallel__pp": 1})
    ranks.run(size, train_overlapped, family(name), chats, tmp_path / "out", **STEPS | options, parallel__ep=2)
    harness.assert_same_run(tmp_path / "out", tmp_path / "single")


def test_recompute_repeats_dropout_and_counts_expert_load_once(family):
    results = []
    for mode in ("none", "full"):
        options = {"dropout": True, "model_config": {"attention_dropout": 0.3}, "moe__bias_rate": 0.01}
        engine = harness.engine(family("deepseek_v3"), micro_tokens=100, **options, **MODES[mode])
        engine.accumulate(step := shared_step(engine))
        results.append([engine.balancer.counts, [x.grad for x in engine.decoder.model.parameters()]])
        assert len(step.batches) > 2 and engine.balancer.counts[0].sum() == 2 * step.tokens
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_each_mode_lowers_the_peak(tmp_path, monkeypatch):
    model, peaks = tiny.save(tmp_path, "llama", num_hidden_layers=8, intermediate_size=256), {}
    host_like = Cpu.host_like

    def marked(*arguments):
        monkeypatch.setattr(Alive, "hosting", True)
        tensor = host_like(*arguments)
        monkeypatch.setattr(Alive, "hosting", False)
        return tensor

    monkeypatch.setattr(Cpu, "host_like", marked)
    gc.disable()  # what only the collector frees would pile up in a real run
    try:
        for mode, options in MODES.items():
            with with_memory_of_its_own():
                engine = harness.engine(
                    model, **options | ({"memory__mlp_chunk": 128} if "chunk" in str(options) else {})
                )
                step = engine.plan([(x,) for x in forests.unrelated(0, [1000])])
                with Alive() as alive:
                    engine.accumulate(step)
            peaks[mode] = alive.peak
    finally:
        gc.enable()
    shares = {mode: peak / peaks["none"] for mode, peak in peaks.items()}
    assert shares["all"] < shares["full"] < shares["selective"] < 0.5, shares
    assert max(shares["offload"], shares["chunked"]) < 0.5, shares


def gathers(*arguments, **options):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        harness.train(*arguments, **options)
    return sum(event.name.startswith("FSDP::all_gather (") for event in profile.events())


@pytest.mark.slow
def test_several_batches_share_one_gather(ranks, family, chats, tmp_path):
    options = STEPS | {"micro_tokens": 90, "batch_size": 12, "steps": 2}
    counts = [
        ranks.run(2, gathers, family("qwen3_moe"), chats, tmp_path / str(n), memory__batches_per_gather=n, **options)[0]
        for n in (1, 3)
    ]
    harness.assert_same_run(tmp_path / "3", tmp_path / "1")
    assert 0 < counts[1] <= counts[0] / 2


@pytest.mark.parametrize("options", [{}, {"method": "dpo"}, {"method": "dpo", "dpo__loss": "orpo"}])
def test_a_step_that_runs_out_of_memory_is_taken_again(family, tmp_path, monkeypatch, capsys, options):
    data, forward, calls = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(18)), Decoder.forward, []
    options = STEPS | {"micro_tokens": 400, "data__validation": 6, **options}
    harness.train(family("deepseek_v3"), data, tmp_path / "roomy", **options)

    def cramped(self, body, batch, *rest):
        calls.append(result := forward(self, body, batch, *rest))
        if len(calls) > 1 and len(batch.tokens) > 170:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr(Decoder, "forward", cramped)
    harness.train(family("deepseek_v3"), data, tmp_path / "out", **options)
    assert "Going on with --micro-tokens" in capsys.readouterr().err
    harness.assert_same_run(tmp_path / "out", tmp_path / "roomy")


CRAMPED = """
import os, sys
if os.environ.get("RANK") == "1":
    import torch
    from skylift.models.decoder import Decoder

    def cramped(self, body, batch, *rest, forward=Decoder.forward, calls=[]):
        calls.append(None)
        if len(calls) > 2 and len(batch.tokens) > 120:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, body, batch, *rest)

    Decoder.forward = cramped
"""


@pytest.mark.slow
def test_several_ranks_restart_from_their_checkpoint_with_a_smaller_budget(llama, chats, tmp_path):
    options = STEPS | {"steps": 4, "batch_size": 8, "micro_tokens": 400, "checkpoint__every": 1}
    harness.train(llama, chats, tmp_path / "roomy", **options)
    (tmp_path / "sitecustomize.py").write_text(CRAMPED)
    command = [sys.executable, "-m", "skylift", "train", tmp_path / "roomy" / "config.yaml", "--nproc", "2"]
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [*command, "--output", tmp_path / "out"], env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert "rank 1 ran out of memory" in result.stderr and "Resuming after step" in result.stderr
    harness.assert_same_run(tmp_path / "out", tmp_path / "roomy")


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_8_bit_moments_follow_fp32_and_resume_exactly(ranks, chats, tmp_path, optimizer):
    model = tiny.save(tmp_path / "model", "llama", hidden_size=64, intermediate_size=128)
    options = {"lr": 2e-3, "optim__schedule": "constant", "optim__name": optimizer}
    exact = harness.train(model, chats, tmp_path / "exact", steps=20, **options)
    options["optim__states"] = "int8"
    rough = harness.train(model, chats, tmp_path / "whole", steps=20, **options)
    assert (
        column(rough, "loss") == pytest.approx(column(exact, "loss"), rel=1e-2)
        and rough[-1]["loss"] != exact[-1]["loss"]
    )
    for steps in (8, 20):
        train(model, chats, tmp_path / "parts", steps=steps, memory__offload_optimizer=steps == 8, **options)
    harness.assert_same_run(tmp_path / "parts", tmp_path / "whole", 0)
    harness.train(model, chats, tmp_path / "exact", steps=22, **options | {"optim__states": "fp32"})
    lines = ranks.run(2, train, model, chats, tmp_path / "parts", steps=22, **options)[0]
    assert lines[-1]["loss"] == pytest.approx(harness.metrics(tmp_path / "exact")[-1]["loss"], rel=2e-2)


BF16 = {"optim__states": "bf16", "optim__gradients": "bf16"}


def test_bf16_moments_and_gradients_follow_fp32_and_resume_exactly(llama, chats, tmp_path):
    options = {"lr": 2e-3, "optim__schedule": "constant", "micro_tokens": 100}
    exact = harness.train(llama, chats, tmp_path / "exact", steps=8, **options)
    rough = harness.train(llama, chats, tmp_path / "whole", steps=8, **options, **BF16)
    for name in ("loss", "grad_norm"):
        assert (
            column(rough, name) == pytest.approx(column(exact, name), rel=2e-3) and rough[-1][name] != exact[-1][name]
        )
    for steps in (3, 8):
        train(llama, chats, tmp_path / "parts", steps=steps, memory__offload_optimizer=steps == 3, **options, **BF16)
    harness.assert_same_run(tmp_path / "parts", tmp_path / "whole", 0)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["", "tp=2", "pp=2 pp_schedule=zero-bubble"])
def test_bf16_moments_and_gradients_compose_with_a_layout(ranks, chats, tmp_path, words):
    model = tiny.save(tmp_path / "model", "llama", num_hidden_layers=4)
    exact = harness.train(model, chats, tmp_path / "exact", **STEPS)
    rough = ranks.run(2, train, model, chats, tmp_path / "out", **STEPS, **BF16, **harness.parallel(words))[0]
    for name in ("loss", "grad_norm"):
        assert column(rough, name) == pytest.approx(column(exact, name), rel=5e-3)


def test_bf16_gradients_take_half_and_a_bf16_second_moment_still_decays(llama):
    engine = harness.engine(llama, micro_tokens=100, **BF16)
    engine.accumulate(shared_step(engine))
    assert all(x.parameter.grad is None and x.grad.dtype == torch.bfloat16 for x in engine.shards.trainable.values())
    store, moment = state_store.OptimizerStateStore(Cpu(), "bf16", on_host=False), torch.linspace(1, 2, 1000)
    for step in torch.arange(300.0):
        moment = store.store_moment(0.999 * moment, True, None, step).restore(moment.device)
    assert moment.mean() == pytest.approx(1.5 * 0.999**300, rel=1e-2)


def test_8_bit_moments_take_a_quarter_and_never_round_a_square_to_zero():
    square = torch.logspace(-30, 0, 10_000)[torch.randperm(10_000)].view(100, 100)
    kept = state_store.OptimizerStateStore(Cpu(), "int8", on_host=False).store_moment(square, True, None)
    restored = kept.restore(torch.device("cpu"))
    assert kept.values.nbytes + kept.scales.nbytes < 0.27 * square.nbytes and restored.min() > 0
    torch.testing.assert_close(restored[square > 1e-3], square[square > 1e-3], rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"memory__offload_optimizer": True}, "where a CPU's already are"),
        ("llama", {"memory__batches_per_gather": 2}, "no weights are gathered"),
        ("llama", {"memory__recompute_layers": 3}, "this model's 2 layers"),
        ("llama", {"memory__recompute": "none", "memory__recompute_layers": 1}, "no effect"),
        ("llama", {"parallel__async_tp": True}, "needs --parallel.tp"),
        ("gpt2", {"memory__mlp_chunk": 8}, "no dense gated MLP"),
        ("llama", {"memory__recompute": "full", **harness.parallel("pp=2 pp_schedule=zero-bubble")}, "Use interleaved"),
    ],
)
def test_a_mode_that_cannot_take_effect_is_refused(family, chats, tmp_path, name, options, message):
    with pytest.raises(SkyliftError, match=message):
        harness.train(family(name), chats, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
