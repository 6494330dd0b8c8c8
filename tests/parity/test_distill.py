"""Each divergence and each kind of teacher, against its formula on plain transformers' logits."""

import json
import math

import pytest
import tokenizers
import torch
import transformers

import harness
import plain
import serving
import skylift
import tiny
from skylift.ops import head_reference, head_sum

SYSTEM = {"role": "system", "content": "the sky lifts a red kite over nine quiet hills " * 2}
ROWS = [
    {"messages": [SYSTEM, {"role": "user", "content": x["prompt"]}, {"role": "assistant", "content": x["completion"]}]}
    for x in tiny.chat_rows(3) + tiny.chat_rows(1)
]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Its head is padded to another size than the student's."""
    folder = tmp_path_factory.mktemp("teacher")
    return tiny.save(folder, "qwen3", hidden_size=48, tie_word_embeddings=True, vocab_size=tiny.VOCABULARY + 16)


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("peer"), "qwen3", hidden_size=48)


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", ROWS)


def answer_of(tokenizer, row):
    """(ids, where the answer starts), through the end of its turn."""
    prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_dict=False)
    return prompt + tokenizer.encode(row["messages"][-1]["content"] + "<|im_end|>"), len(prompt)


def probabilities(model, sequences, temperature=1.0):
    logits = [model(input_ids=torch.tensor([ids])).logits[0, start - 1 : -1] for ids, start in sequences]
    return (torch.cat(logits)[:, : tiny.VOCABULARY].double() / temperature).softmax(-1)


def formula(student, teacher, divergence, beta=0.5):
    def kl(p, q):
        return (p * (p / q).log()).sum(-1)

    mixture = beta * teacher + (1 - beta) * student
    jsd = beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
    return {"forward": kl(teacher, student), "reverse": kl(student, teacher), "jsd": jsd}[divergence]


def expected(student, teacher, divergence, beta=0.5, temperature=1.0, top_k=None, sequences=None):
    """(the loss, the student with its gradients)."""
    model, sequences = plain.load(student), sequences or [answer_of(tiny.tokenizer(), row) for row in ROWS]
    ours, theirs = (probabilities(x, sequences, temperature) for x in (model, plain.load(teacher)))
    if top_k:
        tokens = theirs.topk(top_k).indices
        ours, theirs = (torch.cat([y := x.gather(1, tokens), 1 - y.sum(1, keepdim=True)], 1) for x in (ours, theirs))
    (loss := formula(ours, theirs.detach(), divergence, beta).mean()).backward()
    return loss.item(), model


def norm_of(model):
    return torch.nn.utils.get_total_norm([x.grad for x in model.parameters()]).item()


def one_step(student, options, parallel):
    """(metrics, each whole gradient)."""
    trainer = skylift.Trainer.from_pretrained(student, precision="fp32", parallel=parallel, distill=options)
    teacher, samples = skylift.Teacher(trainer), list(map(trainer.encode, ROWS))
    teacher.prepare(lambda: [samples])
    objective = {"teacher": teacher.in_step, "temperature": options.get("temperature", 1.0), "keep_together": False}
    metrics = dict(trainer.forward_backward(teacher.annotate(samples), teacher.loss, **objective))
    if trainer.world_size == 1:
        return metrics, trainer.model
    return metrics | trainer.optim_step(1e-2), None


CASES = {
    "forward": {"divergence": "forward"},
    "reverse": {"divergence": "reverse", "temperature": 0.7},
    "jsd": {"divergence": "jsd", "beta": 0.2},
    "top-k": {"divergence": "reverse", "temperature": 2.0, "top_k": 5},
}


@pytest.mark.parametrize("case", CASES)
def test_a_divergence_is_its_formula(llama, teacher, peer, monkeypatch, case):
    monkeypatch.setattr(head_reference, "CHUNK_LOGITS", 30 * tiny.VOCABULARY)
    monkeypatch.setattr(head_sum, "_CPU_SLICE_LOGITS", 7 * tiny.VOCABULARY)
    teacher = peer if case == "top-k" else teacher
    loss, reference = expected(llama, teacher, **CASES[case])
    metrics, model = one_step(llama, {"teacher": str(teacher), **CASES[case]}, {})
    assert metrics["loss"] == pytest.approx(loss, rel=1e-4) and metrics["computed_tokens"] < 0.6 * metrics["tokens"]
    plain.assert_same_gradients(model, reference)


@pytest.mark.slow
def test_a_soft_capped_student_has_the_formulas_gradients(family, teacher):
    loss, reference = expected(family("gemma2"), teacher, "jsd")
    metrics, model = one_step(family("gemma2"), {"teacher": str(teacher), "divergence": "jsd"}, {})
    assert metrics["loss"] == pytest.approx(loss, rel=1e-4)
    plain.assert_same_gradients(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "axis"),
    [*((x, "") for x in CASES), ("jsd", "tp"), ("reverse", "cp"), ("forward", "pp"), ("top-k", "cp"), ("top-k", "tp")],
)
def test_two_ranks_give_the_formula(ranks, llama, teacher, peer, tmp_path, case, axis):
    teacher = peer if case == "top-k" else teacher
    loss, reference = expected(llama, teacher, **CASES[case])
    for metrics, _ in ranks.run(
        2, one_step, llama, {"teacher": str(teacher), **CASES[case]}, {axis: 2} if axis else {}
    ):
        assert [metrics["loss"], metrics["grad_norm"]] == pytest.approx([loss, norm_of(reference)], rel=1e-4)


def distil(student, teacher, rows, output, **options):
    return harness.train(student, rows, output, method="distill", distill__teacher=str(teacher), **options)


def test_the_students_own_answers_are_scored_by_both_and_resume(llama, peer, rows, tmp_path):
    seen = []

    def recording(out):
        seen.extend((x.tokens.tolist(), int(x.mask.argmax())) for x in out.sequences)
        return skylift.losses.distillation(out)

    options = {"distill__on_policy": 0.5, "distill__max_new_tokens": 6, "lr": 1e-2, "optim__schedule": "constant"}
    config = harness.settings(llama, rows, tmp_path / "a", method="distill", distill__teacher=peer, steps=1, **options)
    skylift.train(config, loss=recording)
    given = [answer_of(tiny.tokenizer(), row) for row in ROWS]
    own = [(ids, start) for ids, start in seen if (ids[: len(ids) - 1], start) not in given]
    assert sorted(ids[:start] for ids, start in own) == sorted(ids[:start] for ids, start in given[1::2])
    sequences = own + given[::2]
    assert harness.metrics(tmp_path / "a")[0]["loss"] == pytest.approx(
        expected(llama, peer, "forward", sequences=sequences)[0], rel=1e-4
    )
    for steps, name in ((2, "whole"), (1, "cut"), (2, "cut")):
        distil(llama, peer, rows, tmp_path / name, steps=steps, **options)
    harness.assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_cache_is_made_once_and_mended(llama, peer, rows, tmp_path, monkeypatch):
    options = {"distill__top_k": 5, "steps": 2, "data__cache": tmp_path / "cache", "eval_data": rows, "eval_samples": 0}
    first = distil(llama, peer, rows, tmp_path / "a", **options)
    assert first[0]["loss"] == pytest.approx(expected(llama, peer, "forward", top_k=5)[0], rel=1e-4)
    (file,) = (tmp_path / "cache").glob("teachers-v1/*/*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    distil(llama, peer, rows, tmp_path / "b", **options)
    monkeypatch.setattr(skylift.Trainer, "top_logprobs", None)
    distil(llama, peer, rows, tmp_path / "c", **options)
    for name in "bc":
        harness.assert_same_run(tmp_path / name, tmp_path / "a")


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """A teacher with another template, and with tokens for whole words where the student has bytes."""
    template = tiny.CHATML.replace("<|im_start|>", "### ")
    folder, words = tiny.save(tmp_path_factory.mktemp("stranger"), "qwen3", vocab_size=320), tiny.tokenizer()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = words.backend_tokenizer.pre_tokenizer, tokenizers.decoders.ByteLevel()
    alphabet, specials = tokenizers.pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, special_tokens=specials)
    backend.train_from_iterator([SYSTEM["content"]], trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template
    ).save_pretrained(folder)
    return folder


def aligned_loss(student, teacher, chats):
    """The student's tokens are bytes, so a piece is one of the teacher's tokens, or those of one character."""
    own, other = tiny.tokenizer(), transformers.AutoTokenizer.from_pretrained(teacher)
    models, total, count = (plain.load(student), plain.load(teacher)), 0.0, 0
    for row in ({"messages": x[: n + 1]} for x in chats for n in range(len(x)) if x[n]["role"] == "assistant"):
        answers = []
        for model, (ids, start) in zip(models, (answer_of(x, row) for x in (own, other)), strict=True):
            logprobs = model(input_ids=torch.tensor([ids])).logits[0, start - 1 : -1].double().log_softmax(-1)
            answers.append((ids[start:], logprobs.gather(1, torch.tensor(ids[start:])[:, None])[:, 0]))
        (_, ours), (tokens, theirs), at, first = *answers, 0, 0
        for end in range(1, len(tokens) + 1):
            if "\ufffd" not in (text := other.decode(tokens[first:end])):
                width = len(own.encode(text))
                q, p = ours[at : at + width].sum().exp(), theirs[first:end].sum().exp().detach()
                total, at, first = total + p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log(), at + width, end
        count += len(ours)
    (total / count).backward()
    return total.item() / count, norm_of(models[0])


CHATS = [
    [*ROWS[0]["messages"], {"role": "user", "content": "and?"}, {"role": "assistant", "content": "a red 风筝 kite"}],
    *(row["messages"] for row in ROWS[1:]),
]


def test_another_tokenizer_is_aligned_by_text(llama, stranger, tmp_path):
    rows = tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    (line,) = distil(llama, stranger, rows, tmp_path / "a", steps=1)
    assert [line["loss"], line["grad_norm"]] == pytest.approx(aligned_loss(llama, stranger, CHATS), rel=1e-3)
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "the sky"}] * 4)
    options = {"distill__on_policy": 1, "distill__max_new_tokens": 8, "eval_data": prompts}
    (line,) = distil(llama, stranger, prompts, tmp_path / "b", steps=1, **options)
    assert line["loss"] > 0 and math.isfinite(line["eval_loss"])


@pytest.mark.slow
def test_a_server_teaches_as_its_model_does(llama, stranger, peer, rows, tmp_path):
    with serving.served(peer) as server:
        (line,) = distil(llama, server.url, rows, tmp_path / "a", steps=1, distill__divergence="jsd")
        loss, reference = expected(llama, peer, "jsd", top_k=20)
        assert [line["loss"], line["grad_norm"]] == pytest.approx([loss, norm_of(reference)], rel=1e-4)
        (echoed,) = server.client.completions.create(
            model=server.name, prompt="the sky", echo=True, logprobs=1, max_tokens=1
        ).choices
        ids = tiny.tokenizer().encode("the sky")
        own = probabilities(plain.load(peer), [(ids, 1)])[range(6), ids[1:]].log().tolist()
        assert echoed.text.startswith("the sky") and echoed.logprobs.token_logprobs[0] is None
        assert echoed.logprobs.token_logprobs[1:7] == pytest.approx(own, abs=1e-4)
    with serving.served(stranger) as server:
        with pytest.raises(skylift.SkyliftError, match=r"another tokenizer.*--distill\.tokenizer"):
            distil(llama, server.url, rows, tmp_path / "b", steps=1)
        (line,) = distil(llama, server.url, rows, tmp_path / "b", steps=1, distill__tokenizer=stranger)
        wanted = aligned_loss(llama, stranger, [row["messages"] for row in ROWS])
        assert [line["loss"], line["grad_norm"]] == pytest.approx(wanted, rel=1e-3)


def test_a_teacher_is_frozen_in_the_type_that_it_computes_in(llama, peer, rows, tmp_path):
    options = {"precision": "bf16", "lora": {"rank": 2}, "distill": {"teacher": peer}}
    model = skylift.Teacher(skylift.Trainer.from_pretrained(llama, **options)).model.model
    assert {(x.dtype, x.requires_grad) for x in model.parameters()} == {(torch.bfloat16, False)}
    teacher = tiny.save(tmp_path / "teacher", "qwen3")
    distil(llama, teacher, rows, tmp_path / "run", steps=1)
    config = json.loads((teacher / "config.json").read_text())
    (teacher / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    with pytest.raises(skylift.SkyliftError, match="the teacher has changed"):
        distil(llama, teacher, rows, tmp_path / "run", steps=2)
