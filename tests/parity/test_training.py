"""Whole runs against an independent loop, and the parts of the optimizer step."""

import json
import math
from collections import Counter
from itertools import pairwise

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode

import forests
import harness
import plain
import skylift
import tiny
from harness import column
from skylift.optim.lr_schedule import learning_rate
from skylift.optim.muon import Muon, newton_schulz


def chat_steps(folder, rows, size):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    samples = [plain.encode(tokenizer, row["prompt"], row["completion"]) for row in rows]
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def step_of(engine, seed=0):
    return engine.plan([(sequence,) for sequence in forests.related(seed)])


@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba2"])
def test_a_run_follows_a_plain_loop_and_exports_its_weights(family, name, chats, tmp_path):
    options = {"lr": 3e-3, "optim__schedule": "constant", "optim__weight_decay": 0.1, "optim__clip": 0.5}
    options |= {"optim__beta1": 0.7, "optim__beta2": 0.9}
    lines = harness.train(family(name), chats, tmp_path / "out", batch_size=5, micro_tokens=150, **options)
    reference, steps = plain.load(family(name)), chat_steps(family(name), tiny.chat_rows(24), 5)
    losses, norms = plain.fit(reference, steps, 3e-3, weight_decay=0.1, clip=0.5, betas=(0.7, 0.9))
    assert column(lines, "step") == [1, 2, 3, 4, 5]
    assert column(lines, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(lines, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert column(lines, "tokens") == [sum(len(ids) for ids, _ in step) for step in steps]
    exported = plain.load(tmp_path / "out" / "model")
    assert plain.backward(exported, steps[0]) == pytest.approx(plain.backward(reference, steps[0]), rel=1e-5)
    board = EventAccumulator(str(tmp_path / "out" / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses, rel=1e-5)


@pytest.mark.slow
def test_ten_steps_on_smollm2_follow_a_plain_loop(smollm, shared, tmp_path):
    alpaca = json.loads((shared / "llama-factory" / "alpaca_en_demo.json").read_text())
    rows = [row for row in alpaca if len(row["instruction"] + row["output"]) < 120 and not row["input"]][:20]
    data = tiny.write_rows(tmp_path / "short.jsonl", rows)
    lines = harness.train(smollm, data, tmp_path / "out", batch_size=2, lr=5e-5, optim__schedule="constant")
    steps = chat_steps(smollm, [{"prompt": row["instruction"], "completion": row["output"]} for row in rows], 2)
    losses, norms = plain.fit(plain.load(smollm), steps, 5e-5)
    assert len(losses) == 10
    assert column(lines, "loss") == pytest.approx(losses, rel=1e-4, abs=2e-5)
    assert column(lines, "grad_norm") == pytest.approx(norms, rel=1e-3)
    chat = transformers.pipeline("text-generation", str(tmp_path / "out" / "model"))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in chat(question, do_sample=False, max_new_tokens=12)[0]["generated_text"][-1]["content"]


def test_the_validation_loss_is_the_mean_over_supervised_tokens(llama, chats, tmp_path):
    rows = tiny.chat_rows(7, seed=1)
    held_out = tiny.write_rows(tmp_path / "held.jsonl", rows)
    lines = harness.train(llama, chats, tmp_path / "out", steps=5, lr=1e-3, eval_data=held_out, eval_every=2)
    assert [line["step"] for line in lines if "eval_loss" in line] == [2, 4, 5]
    expected = plain.backward(plain.load(tmp_path / "out" / "model"), chat_steps(llama, rows, 7)[0])
    assert lines[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


def config_only(folder, name="llama", **changes):
    tiny.config(name, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("across", [False, True])
def test_pretraining_windows_equal_plain_transformers(llama, tmp_path, across):
    texts = ["first document", "a second one that runs over the end of its window", "third"]
    data = tiny.write_rows(tmp_path / "text.jsonl", [{"text": text} for text in texts])
    options = {"method": "pretrain", "max_length": 32, "batch_size": 3, "data__cross_document_attention": across}
    (line,) = harness.train(llama, data, tmp_path / "out", **options)
    stream = [token for text in texts for token in [*tiny.tokenizer().encode(text), tiny.END_OF_TEXT]] * 2
    cuts = [0, 32, 64, 96] if across else [0, 15, 32, 64, 65, 71, 86, 96]
    pieces = [stream[start:end] for start, end in pairwise(cuts)]
    expected = plain.backward(plain.load(llama), [(ids, [False] + [True] * (len(ids) - 1)) for ids in pieces])
    assert (line["tokens"], line["loss"]) == (96, pytest.approx(expected, rel=1e-5))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_pretraining_from_scratch_beats_the_unigram_entropy(shared, tmp_path, optimizer):
    text = shared / "shakespeare" / "input.txt"
    model = config_only(tmp_path / "small", hidden_size=64, intermediate_size=128, head_dim=16, initializer_range=0.02)
    options = {"method": "pretrain", "max_length": 64, "batch_size": 16, "steps": 150, "lr": 8e-3, "shuffle": True}
    lines = harness.train(model, text, tmp_path / "out", data__validation=100, optim__name=optimizer, **options)
    counts = Counter(text.read_bytes())
    entropy = -sum(count / counts.total() * math.log(count / counts.total()) for count in counts.values())
    assert set(column(lines, "tokens")) == {64 * 16}
    assert lines[-1]["eval_loss"] < 0.8 * entropy


def test_random_weights_depend_on_the_seed_and_the_name_alone(tmp_path):
    def weights(depth, seed):
        model = harness.engine(config_only(tmp_path, "qwen3_moe", num_hidden_layers=depth), seed=seed).decoder.model
        return model.state_dict()

    shallow, deep, other = weights(1, 0), weights(2, 0), weights(1, 1)
    assert all(torch.equal(tensor, deep[name]) for name, tensor in shallow.items())
    assert all(not torch.equal(tensor, other[name]) for name, tensor in shallow.items() if tensor.ndim > 1)
    assert not torch.equal(*(deep[f"model.layers.{layer}.self_attn.q_proj.weight"] for layer in (0, 1)))


@pytest.mark.parametrize("schedule", ["constant", "cosine", "linear", "wsd"])
def test_schedules_equal_those_of_transformers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    extra = {"num_decay_steps": 4, "decay_type": "linear"} if schedule == "wsd" else {}
    name = {"constant": "constant_with_warmup", "wsd": "warmup_stable_decay"}.get(schedule, schedule)
    factor = transformers.get_scheduler(name, optimizer, 5, 40, extra).lr_lambdas[0]
    # Theirs spends its first step at rate zero; our warm-up is one step ahead of it.
    expected = [0.5 * factor(step if step <= 5 else step - 1) for step in range(1, 41)]
    options = skylift.OptimConfig(schedule=schedule, warmup=5)
    assert [learning_rate(step, 40, 0.5, options) for step in range(1, 41)] == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon to compare with")
def test_muon_follows_torchs_own(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.clone())
    optimizer = Muon([ours], weight_decay=0.1, dtype=torch.float32)
    optimizer.param_groups[0]["lr"] = 0.02
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(1.0), torch.tensor(0.0)
    reference = torch.optim.Muon([theirs], lr=0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        optimizer.step()
        reference.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # theirs iterates in bf16


def test_muon_treats_each_expert_as_a_matrix_and_leaves_embeddings_to_adamw(family):
    stack = torch.randn(3, 8, 16) * torch.tensor([1.0, 100.0, 0.01])[:, None, None]
    each = torch.stack([newton_schulz(matrix, torch.float32) for matrix in stack])
    torch.testing.assert_close(newton_schulz(stack, torch.float32), each, rtol=1e-3, atol=1e-4)
    engine = harness.engine(family("gpt_oss"), optim__name="muon")
    engine.train(step_of(engine), 1e-3)
    state = engine.optimizer.state()
    assert "model.layers.0.mlp.experts.down_proj/momentum" in state
    for name in ("model.embed_tokens.weight", "lm_head.weight", "model.layers.0.mlp.experts.down_proj_bias"):
        assert f"{name}/exp_avg" in state


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_nan_gradient_under_a_finite_loss_reaches_nothing(family, optimizer):
    options = {"optim__name": optimizer, "optim__weight_decay": 0.1, "moe__bias_rate": 0.01}
    spoiled, clean = (harness.engine(family("deepseek_v3"), **options) for _ in range(2))
    for engine in (spoiled, clean):
        engine.train(step_of(engine, 0), 1e-2)
    with spoiled.decoder.model.model.layers[0].self_attn.o_proj.weight.register_hook(lambda grad: grad * math.nan):
        terms = spoiled.train(step_of(spoiled, 1), 1e-2)
    assert terms["loss"].isfinite() and terms["grad_norm"].isnan()
    for engine in (spoiled, clean):
        engine.train(step_of(engine, 2), 1e-2)
    torch.testing.assert_close(spoiled.decoder.model.state_dict(), clean.decoder.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe", "glm5"])
@pytest.mark.parametrize("micro_tokens", [40, 4096])
def test_the_router_bias_moves_against_the_whole_steps_counts(family, name, micro_tokens):
    reference = plain.load(family(name))
    router, counts = reference.model.layers[1].mlp.gate, Counter()
    router.register_forward_hook(lambda _, __, output: counts.update(output[2].flatten().tolist()))
    plain.backward(reference, harness.listed(forests.related(0)))
    load = torch.tensor([counts[expert] for expert in range(8)], dtype=torch.float64)
    engine = harness.engine(family(name), micro_tokens=micro_tokens, moe__bias_rate=0.01)
    engine.accumulate(step_of(engine))
    assert engine.balancer.counts[0].tolist() == load.tolist()  # a shared token counts once for each sample
    engine.balancer.step(torch.tensor(False))
    moved = engine.decoder.model.model.layers[1].mlp.gate.e_score_correction_bias - router.e_score_correction_bias
    torch.testing.assert_close(moved, 0.01 * torch.sign(load.mean() - load).float())


def test_each_mixture_gets_its_own_rule_by_default(family, chats, tmp_path):
    (line,) = harness.train(family("qwen3_moe"), chats, tmp_path / "aux", steps=1)
    reference = plain.load(family("qwen3_moe"))
    step = chat_steps(family("qwen3_moe"), tiny.chat_rows(24), 4)[0]
    each = [plain.forward(reference, *sample, output_router_logits=True)[1].aux_loss.item() for sample in step]
    assert line["aux_loss"] == pytest.approx(sum(each) / 4, rel=1e-5)
    harness.train(family("glm4_moe"), chats, tmp_path / "bias", steps=1)
    before, after = (plain.load(x).model.layers[1].mlp.gate for x in (family("glm4_moe"), tmp_path / "bias" / "model"))
    assert (after.e_score_correction_bias - before.e_score_correction_bias).abs().max() == pytest.approx(1e-3, rel=1e-3)


class Waits(TorchDispatchMode):
    """Notes the ops that would make the host wait for an accelerator."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        waits = any(word in str(function) for word in ("_local_scalar", "nonzero", "unique", "bincount", "aten.equal"))
        self.seen += [str(function)] * waits
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "gpt_oss"])
def test_a_step_reads_no_value_from_the_device(family, name):
    harness.needs_grouped_mm(name)
    rule = {"deepseek_v3": {"moe__bias_rate": 0.01}, "gpt_oss": {"moe__aux_weight": 0.1}}.get(name, {})
    engine = harness.engine(family(name), micro_tokens=100, optim__name="muon", **rule)
    step = step_of(engine)
    with Waits() as waits:
        loss = engine.train(step, 1e-3)["loss"]
        assert waits.seen == []
        loss.item()
    assert len(waits.seen) == 1
