"""The public Trainer against plain transformers."""

import copy
import json
import math

import pytest
import torch
import transformers

import harness
import plain
import skylift
import tiny
from skylift import SkyliftError, Trainer
from skylift.models.decoder import Decoder

ROWS = tiny.chat_rows(6)


def load(model, **options):
    return Trainer.from_pretrained(model, **{"precision": "fp32", "micro_tokens": 150, **options})


def per_token(model, sequence, temperature=1.0):
    """(log-probabilities of the whole vocabulary, the targets) at the supervised tokens."""
    ids, mask = torch.tensor(sequence.tokens).long(), torch.tensor(sequence.mask)[1:]
    return (model(input_ids=ids[None]).logits[0, :-1][mask] / temperature).log_softmax(-1), ids[1:][mask]


def logprobs(model, sequence, temperature=1.0):
    table, targets = per_token(model, sequence, temperature)
    return table.gather(1, targets[:, None])[:, 0]


def norm_of(model):
    return torch.nn.utils.get_total_norm([x.grad for x in model.parameters() if x.grad is not None]).item()


def test_encode_gives_what_the_chat_template_gives(llama):
    trainer = load(llama)
    expected = plain.encode(trainer.tokenizer, ROWS[0]["prompt"], ROWS[0]["completion"])
    assert harness.listed(trainer.encode(ROWS[0])) == [expected]
    pair = tiny.pair_rows(1)[0]
    answers = [trainer.tokenizer.decode(x.tokens[x.mask]) for x in trainer.encode(pair)]
    assert answers == [pair[side][0]["content"] + "<|im_end|>" for side in ("chosen", "rejected")]


@pytest.mark.parametrize(
    ("normalize", "fused"), [("tokens", True), ("sequences", False), ("samples", True), (7, False)]
)
def test_inputs_for_samples_sequences_and_tokens_reach_their_tokens(llama, normalize, fused):
    trainer, reference, total = load(llama), plain.load(llama), 0
    samples = [trainer.encode(row) for row in tiny.pair_rows(5)]
    batch = []
    for number, sample in enumerate(samples):
        ramp = torch.arange(sample.num_supervised) / 10
        batch.append(sample.with_inputs(scale=number + 1, sign=[1, -0.5], ramp=ramp))
        signed = torch.cat([logprobs(reference, sample[0], 0.7), -0.5 * logprobs(reference, sample[1], 0.7)])
        total -= ((number + 1) * ramp * signed).sum()
    total /= {"tokens": sum(x.num_supervised for x in samples), "sequences": 10, "samples": 5}.get(normalize, normalize)
    total.backward()

    def loss(out):
        assert out.sequence_inputs["sign"].tolist() == [1, -0.5] * (len(out.sequences) // 2)  # chosen first
        weights = out.inputs["scale"] * out.inputs["sign"] * out.inputs["ramp"]
        return -out.total_logprob(weights) if fused else -(weights * out.logprobs).sum()

    metrics = trainer.forward_backward(batch, loss, normalize=normalize, temperature=0.7)
    plain.assert_same_gradients(trainer.model, reference)
    metrics |= trainer.optim_step(0.0)
    assert [metrics["loss"], metrics["grad_norm"]] == pytest.approx([total.item(), norm_of(reference)], rel=1e-5)
    assert json.loads(json.dumps(metrics))["tokens"] == sum(len(x) for sample in samples for x in sample)


def test_entropy_and_sums_by_sequence(llama):
    trainer, reference = load(llama), plain.load(llama)
    samples = list(map(trainer.encode, ROWS))
    tables = [per_token(reference, sequence)[0] for (sequence,) in samples]
    expected = sum(-(table.exp() * table).sum(-1).mean() for table in tables) / 6
    expected.backward()

    def loss(out):
        return {"loss": (out.sum_by_sequence(out.entropy) / out.lengths).sum(), "count": len(out.sequences)}

    metrics = trainer.forward_backward(samples, loss, normalize="samples")
    assert [metrics["loss"], metrics["count"]] == pytest.approx([expected.item(), 1.0], rel=1e-5)  # before the update
    plain.assert_same_gradients(trainer.model, reference)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_several_calls_in_a_step_equal_one(family, name):
    """With experts, the balancing loss is a mean over the sequences of all calls."""
    trainer, reference = load(family(name)), plain.load(family(name))
    samples = list(map(trainer.encode, ROWS))
    expected = plain.backward(reference, [harness.listed(x)[0] for x in samples], trainer.config.moe.aux_weight or 0)
    tokens = sum(sample.num_supervised for sample in samples)
    first = trainer.forward_backward(samples[:1], normalize=tokens)
    assert 0 < first["loss"] < expected  # reading early changes nothing
    second = trainer.forward_backward(samples[1:], normalize=tokens)
    step = trainer.optim_step(0.0)
    assert [step["loss"], step["grad_norm"]] == pytest.approx([expected, norm_of(reference)], rel=1e-5)
    assert first["loss"] + second["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_step_of_several_calls_is_replayed_after_an_overflow_and_out_of_memory(llama, monkeypatch):
    trainer, reference, forward = load(llama, precision="fp16", micro_tokens=4096), plain.load(llama), Decoder.forward
    samples = list(map(trainer.encode, ROWS))
    plain.backward(reference, [harness.listed(x)[0] for x in samples])

    def cramped(decoder, body, batch, *rest):
        if len(batch.sequences) > 2:
            raise torch.OutOfMemoryError
        return forward(decoder, body, batch, *rest)

    monkeypatch.setattr(Decoder, "forward", cramped)
    for part in (samples[:1], samples[1:]):
        trainer.forward_backward(part, normalize=sum(x.num_supervised for x in samples) / 100)
    step = trainer.optim_step(0.0)
    assert step["loss_scale"] < 2**16 and step["grad_norm"] == pytest.approx(100 * norm_of(reference), rel=2e-2)


def test_the_loop_waits_for_the_device_once_a_step(llama, monkeypatch):
    trainer, reads = load(llama), []
    samples = [trainer.encode(row).with_inputs(weight=2.0) for row in ROWS]
    trainer.evaluate(samples)  # the fast ops check themselves at first use
    for name in ("item", "tolist", "__float__", "__bool__", "cpu"):
        own = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, own=own: reads.append(own) or own(x))
    metrics = trainer.forward_backward(samples, lambda out: -(out.logprobs * out.inputs["weight"]).sum()) | {"mine": 1}
    assert reads == []
    metrics |= trainer.optim_step(1e-3)
    assert metrics["loss"] > 0 and metrics["mine"] == 1 and len(reads) == 1


@pytest.mark.parametrize("options", [{}, {"lora": skylift.LoraConfig(rank=2, full=("norm",))}], ids=["full", "lora"])
def test_logprobs_follow_the_weights_and_the_reference_does_not(llama, tmp_path, options):
    trainer, start = load(llama, **options), plain.load(llama)
    samples = [trainer.encode(row) for row in tiny.pair_rows(3)]
    trainer.forward_backward(samples)
    trainer.optim_step(1e-2)
    trained = plain.load(trainer.save_pretrained(tmp_path / "model"))
    for model, reference in ((start, True), (trained, False), (start, True)):
        expected = [torch.cat([logprobs(model, x, 0.5) for x in sample]).detach() for sample in samples]
        ours = trainer.logprobs(samples, temperature=0.5, reference=reference)
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def test_samples_come_from_the_present_weights_and_are_ready_to_train_on(llama):
    trainer, options = load(llama), {"n": 3, "max_new_tokens": 6, "temperature": 0.8, "seed": 5}
    before = trainer.sample([ROWS[0], "sky"], **options)
    later = trainer.sample_async([ROWS[0], "sky"], **options)
    trainer.forward_backward([x.sample.with_inputs(advantage=1) for x in before[0]], skylift.losses.ppo_clip)
    trainer.optim_step(1e-1)
    assert [[(x.tokens, x.version) for x in group] for group in later.result()] == [
        [(x.tokens, 0) for x in group] for group in before
    ]
    for completion in before[0]:
        assert completion.logprobs == pytest.approx(
            logprobs(plain.load(llama), completion.sample[0], 0.8).tolist(), abs=1e-4
        )
        assert completion.text == trainer.tokenizer.decode(completion.tokens[: -1 if completion.stopped else None])
    (after, _) = trainer.sample([ROWS[0], "sky"], **options)
    ours = trainer.logprobs([x.sample for x in after], temperature=0.8)
    assert [x.version for x in after] == [1] * 3 and after[0].logprobs == pytest.approx(ours[0].tolist(), abs=1e-4)
    assert (
        trainer.sample(["sky"], max_new_tokens=6)[0][0].tokens != trainer.sample(["sky"], max_new_tokens=6)[0][0].tokens
    )
    trainer.close()


def test_a_model_object_learns_in_place_and_keeps_what_the_user_did_to_it(family, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(family("gpt2"))  # which has dropout
    model.transformer.wpe.requires_grad_(False)
    model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    start, reference = copy.deepcopy(model), copy.deepcopy(model)
    trainer = load(model, tokenizer=tiny.tokenizer(), optim=skylift.OptimConfig(eps=1e-4))
    samples = list(map(trainer.encode, ROWS))
    expected = plain.backward(reference, [harness.listed(x)[0] for x in samples])
    metrics = trainer.forward_backward(samples) | trainer.optim_step(1e-2)
    assert [metrics["loss"], metrics["grad_norm"]] == pytest.approx([expected, norm_of(reference)], rel=1e-5)
    assert torch.equal(model.transformer.wpe.weight, start.transformer.wpe.weight)
    assert not torch.equal(model.transformer.wte.weight, start.transformer.wte.weight)
    for own, is_reference in ((model, False), (start, True)):
        ours = trainer.logprobs(samples[:1], reference=is_reference)[0]
        torch.testing.assert_close(ours, logprobs(own, samples[0][0]), rtol=1e-4, atol=1e-4)
    (tmp_path / "notes.txt").write_text("mine")
    torch.testing.assert_close(plain.load(trainer.save_pretrained(tmp_path)).state_dict(), model.state_dict())
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_classifier_gets_scores_as_in_transformers(llama):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        llama, num_labels=1, pad_token_id=tiny.END_OF_TEXT
    )
    trainer = load(model, tokenizer=tiny.tokenizer(), lora=skylift.LoraConfig(rank=2))
    pairs = [trainer.encode(row) for row in tiny.pair_rows(2)]
    expected = torch.tensor(
        [[model(input_ids=torch.tensor(x.tokens[None])).logits.item() for x in pair] for pair in pairs]
    )
    torch.testing.assert_close(torch.stack(trainer.scores(pairs)), expected)
    loss = trainer.evaluate(pairs, skylift.losses.bradley_terry, normalize="samples")["loss"]
    assert loss == pytest.approx(
        -torch.nn.functional.logsigmoid(expected[:, 0] - expected[:, 1]).mean().item(), rel=1e-5
    )


def distil(student, teacher, held, parallel):
    model = plain.load(student) if held else student
    trainer = load(model, tokenizer=tiny.tokenizer(), parallel=parallel)
    other = Trainer.from_pretrained(teacher, like=trainer)

    def divergence(logits, teacher_logits):
        return (teacher_logits.softmax(-1) * (teacher_logits.log_softmax(-1) - logits.log_softmax(-1))).sum(-1)

    samples = list(map(trainer.encode, ROWS))
    metrics = trainer.forward_backward(samples, lambda out: out.map_logits(divergence).sum(), teacher=other)
    metrics |= trainer.optim_step(1e-2)
    return metrics["loss"], metrics["grad_norm"], trainer.logprobs(samples[:1], reference=True)[0].tolist()


LAYOUTS = {"one": (1, {}), "tp+pp": (4, {"tp": 2, "pp": 2}), "fsdp": (2, {}), "cp": (2, {"cp": 2})}


@pytest.mark.parametrize("layout", harness.mostly_slow(LAYOUTS, quick=["one", "tp+pp"]))
def test_a_function_of_both_models_logits_is_the_same_on_any_layout(ranks, llama, tmp_path, layout):
    teacher = tiny.save(tmp_path, "qwen3", hidden_size=48, tie_word_embeddings=True)
    student, other, sequences = plain.load(llama), plain.load(teacher), [x[0] for x in map(load(llama).encode, ROWS)]
    ours, theirs = (torch.cat([per_token(model, x)[0] for x in sequences]) for model in (student, other))
    (expected := torch.nn.functional.kl_div(ours, theirs.detach(), log_target=True, reduction="batchmean")).backward()
    size, parallel = LAYOUTS[layout]
    arguments = llama, teacher, layout != "cp", parallel
    for loss, norm, reference in ranks.run(size, distil, *arguments) if size > 1 else [distil(*arguments)]:
        assert [loss, norm] == pytest.approx([expected.item(), norm_of(student)], rel=1e-4)
        assert reference == pytest.approx(logprobs(student, sequences[0]).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t, x: t.forward_backward(ROWS), "trainer.encode"),
        (lambda t, x: t.forward_backward([]), "at least one"),
        (lambda t, x: t.forward_backward(x, normalize="token"), "'tokens', 'sequences', 'samples' or a positive"),
        (lambda t, x: t.forward_backward(x, normalize=0), "positive"),
        (lambda t, x: t.forward_backward(x, lambda out: out.logprobs), "Return its sum"),
        (lambda t, x: t.forward_backward(x, lambda out: {"nll": out.logprobs.sum()}), '"loss" among them'),
        (lambda t, x: t.forward_backward(x, lambda out: out.logprobs.sum().detach()), "no gradient"),
        (lambda t, x: t.forward_backward(x, lambda out: out.inputs["weight"].sum()), "with_inputs"),
        (lambda t, x: t.forward_backward(x, lambda out: out.scores.sum()), 'head="score"'),
        (lambda t, x: x[0].with_inputs(weight=[1, 2]), "one for each of the"),
        (lambda t, x: x[0].with_inputs(weight="high"), "must hold numbers"),
        (lambda t, x: t.optim_step(1e-3), "Call forward_backward first"),
        (lambda t, x: t.optim_step(math.nan), "at least 0"),
        (lambda t, x: t.sample(x), "a prompt has an answer"),
        (lambda t, x: t.sample("sky"), "list of prompts"),
        (lambda t, x: t.logprobs(x, temperature=0), "above 0"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_the_trainer_usable(shared_trainer, mistake, message):
    trainer, samples, expected = shared_trainer
    with pytest.raises(SkyliftError, match=message):
        mistake(trainer, samples)
    trainer.forward_backward(samples)
    with pytest.raises(SkyliftError, match="same number as `normalize`"):
        trainer.forward_backward(samples)
    assert trainer.optim_step(0.0)["grad_norm"] == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def shared_trainer(llama):
    trainer, reference = load(llama), plain.load(llama)
    samples = list(map(trainer.encode, ROWS[:2]))
    plain.backward(reference, [harness.listed(x)[0] for x in samples])
    return trainer, samples, norm_of(reference)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"learning_rate": 1}, "unknown option"), ({"nproc": 2}, "skylift.train"), ({"dpo": {"beta": 1}}, "no effect")],
)
def test_an_option_that_a_trainer_cannot_use_is_refused(llama, options, message):
    with pytest.raises(SkyliftError, match=message):
        load(llama, **options)


def test_a_sample_beyond_what_the_fast_path_was_chosen_for_is_refused(family):
    window = transformers.AutoConfig.from_pretrained(family("qwen2_moe")).sliding_window  # it is only in the mask
    long = load(family("qwen2_moe")).encode("sky " * window)
    with pytest.raises(SkyliftError, match="larger max_length"):
        load(family("qwen2_moe"), max_length=window).logprobs([long])
