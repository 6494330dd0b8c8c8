"""The one rule, family by family: packing, sharing and the micro-batch size leave loss and gradients alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import forests
import harness
import plain
import tiny
from skylift.models.support import TESTED
from skylift.types import Sequence

ONE_AT_A_TIME = {"bloom", "mamba", "qwen2_moe", "llama4", "dynamic_rope", "long_rope", "roberta"} | tiny.UNPACKED_HERE
EVERY = [*tiny.FAMILIES, *tiny.STRANGERS]


def pair_of_models(folder):
    reference = plain.load(folder)
    balanced = hasattr(reference.config, "router_aux_loss_coef") and reference.config.model_type != "llama4_text"
    return harness.engine(folder, moe__aux_weight=0.05 if balanced else None), reference


def check_steps(engine, reference, sequences, budgets):
    expected = plain.backward(reference, harness.listed(sequences), engine.router_losses.weights.get("aux_loss"))
    steps = []
    for tokens in budgets:
        engine.budget = replace(engine.budget, tokens=tokens)
        engine.decoder.model.zero_grad()
        steps.append(engine.plan([(sequence,) for sequence in sequences]))
        assert engine.accumulate(steps[-1])["loss"].item() == pytest.approx(expected, rel=1e-5)
        plain.assert_same_gradients(engine.decoder.model, reference)
    return steps


@pytest.mark.parametrize("name", EVERY)
def test_a_packed_step_equals_one_sample_at_a_time(family, name):
    engine, reference = pair_of_models(family(name))
    steps = check_steps(engine, reference, forests.unrelated(0), budgets=(1, 64, 4096))
    assert len(steps[0].batches) > len(steps[1].batches) > len(steps[2].batches) == 1
    assert bool(engine.decoder.no_packing_reason) == (name in ONE_AT_A_TIME)


@pytest.mark.parametrize("name", harness.mostly_slow(EVERY, quick=["llama", "gemma2", "deepseek_v3", "qwen3_next"]))
def test_a_shared_step_equals_unshared_samples(family, name, capsys):
    engine, reference = pair_of_models(family(name))
    for seed in range(2 if name in ONE_AT_A_TIME else 5):
        whole, _ = check_steps(engine, reference, forests.related(seed), budgets=(4096, 70))
        if name in ONE_AT_A_TIME:
            assert whole.computed_tokens == whole.tokens
        else:
            forest = whole.batches[0].forest
            assert max(len(forest.lineage(index)) for index in range(len(forest.segments))) >= 3
            assert whole.computed_tokens < 0.7 * whole.tokens
    assert ("unshared" in capsys.readouterr().err) == (name in ONE_AT_A_TIME)


@pytest.mark.parametrize("name", EVERY)
def test_changing_one_document_moves_no_other(family, name):
    engine = harness.engine(family(name), share_prefixes=False)
    sequences = forests.unrelated(1)
    before = engine.sequence_logprobs(sequences)
    sequences[2] = Sequence(np.flip(sequences[2].tokens).copy(), sequences[2].mask)
    moved = (engine.sequence_logprobs(sequences) - before).abs()
    assert moved[2] > 1e-2
    assert moved[[0, 1, 3, 4, 5]].max() < 2e-5


def test_only_families_tested_here_skip_the_probe():
    assert {kind for kind, _ in tiny.FAMILIES.values()} >= TESTED


def test_the_probe_catches_a_leak_that_the_config_does_not_tell_of(family, monkeypatch):
    monkeypatch.setattr("skylift.models.support.no_packing_reason_from_config", lambda *_: None)
    assert harness.engine(family("mamba")).decoder.no_packing_reason
    monkeypatch.setattr("skylift.models.forest_layers.use_forest_layers", lambda _: None)
    for name in ("lfm2", "lfm2_moe"):
        assert harness.engine(family(name)).decoder.no_packing_reason


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_bf16_stays_close_to_fp32(family, name):
    sequences = forests.related(0)
    engine, reference = harness.engine(family(name), precision="bf16"), plain.load(family(name))
    loss = engine.accumulate(engine.plan([(sequence,) for sequence in sequences]))["loss"].item()
    assert loss == pytest.approx(plain.backward(reference, harness.listed(sequences)), rel=5e-3)
    ours, theirs = (torch.cat([x.grad.flatten() for x in m.parameters()]) for m in (engine.decoder.model, reference))
    assert ours.dtype == torch.float32
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.98 and not torch.allclose(ours, theirs, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_compiled_blocks_give_the_same_step_and_do_not_recompile_for_each_batch(family, name):
    torch.compiler.reset()
    engine = harness.engine(family(name), compile=True, moe__bias_rate=0.001 if name != "llama" else None)
    reference = plain.load(family(name))
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for seed in range(2):
            check_steps(engine, reference, forests.related(seed), budgets=(4096,))
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        check_steps(engine, reference, forests.related(2), budgets=(4096,))
        if name == "deepseek_v3" and torch.__version__ < (2, 13):
            pytest.xfail("torch 2.9 compiles this family's experts again for a new batch")
        assert 0 < graphs == torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("name", ["gpt2", "seed_oss"])
def test_dropout_on_request_turns_sharing_off(family, name, capsys):
    engine = harness.engine(family(name), dropout=True)
    step = engine.plan([(sequence,) for sequence in forests.related(0)])
    assert step.computed_tokens == step.tokens
    assert "not shared" in capsys.readouterr().err
    assert engine.accumulate(step)["loss"] != engine.accumulate(step)["loss"]
    assert engine.evaluate(step)["loss"] == engine.evaluate(step)["loss"]
