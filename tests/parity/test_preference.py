"""DPO, its relatives and reward models, against TRL and against formulas."""

import importlib
import shutil

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import harness
import plain
import tiny
from harness import column
from skylift import SkyliftError
from skylift.engine.engine import Engine

STEPS = {"steps": 5, "lr": 1e-3, "optim__schedule": "constant"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """TRL also supervises what follows the end-of-turn token, so here nothing does."""
    folder = tiny.save(tmp_path_factory.mktemp("model"), "llama")
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|im_end|>{{ '\\n' }}", "<|im_end|>"))
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def pairs(tmp_path):
    return tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(20))


def labelled_rows():
    rows = enumerate(tiny.pair_rows(20))
    return [{"prompt": row["prompt"], "completion": row["chosen"], "label": index % 3 > 0} for index, row in rows]


def trl_log(module, name, model, tokenizer, rows, output, **options):
    library = importlib.import_module(module)
    arguments = getattr(library, f"{name}Config")(
        str(output),
        max_steps=5,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **options,
    )
    trainer = getattr(library, f"{name}Trainer")(
        model=str(model),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(tokenizer),
    )
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def assert_follows(lines, log):
    assert len(log) == 5
    assert column(lines, "loss") == pytest.approx(column(log, "loss"), rel=2e-4, abs=1e-5)
    assert column(lines, "grad_norm") == pytest.approx(column(log, "grad_norm"), rel=1e-3)


@pytest.mark.parametrize(
    ("ours", "module", "name", "theirs"),
    [
        ({}, "trl", "DPO", {}),
        ({"dpo__loss": "ipo", "dpo__beta": 0.3}, "trl", "DPO", {"loss_type": ["ipo"], "beta": 0.3}),
        ({"dpo__loss": "hinge"}, "trl", "DPO", {"loss_type": ["hinge"]}),
        (
            {"dpo__loss": "simpo", "dpo__label_smoothing": 0.1},
            "trl.experimental.cpo",
            "CPO",
            {"loss_type": "simpo", "beta": 2.0, "cpo_alpha": 0.0, "label_smoothing": 0.1},
        ),
        ({"dpo__loss": "orpo"}, "trl.experimental.orpo", "ORPO", {}),
    ],
    ids=["sigmoid", "ipo", "hinge", "simpo", "orpo"],
)
def test_five_steps_follow_trl(model, pairs, tmp_path, ours, module, name, theirs):
    lines = harness.train(model, pairs, tmp_path / "out", method="dpo", micro_tokens=200, **STEPS, **ours)
    log = trl_log(module, name, model, model, tiny.pair_rows(20), tmp_path / "trl", **theirs)
    assert_follows(lines, log)
    assert column(lines, "reward_margin") == pytest.approx(column(log, "rewards/margins"), abs=2e-4)
    assert column(lines, "reward_accuracy")[1:] == column(log, "rewards/accuracies")[1:]
    assert all(line["computed_tokens"] < line["tokens"] for line in lines)


def test_kto_follows_trl(model, tmp_path):
    pytest.importorskip("trl", "1.20")  # 1.14 gives other losses from the second step on
    in_trls_order = datasets.Dataset.from_list(labelled_rows()).shuffle(seed=42).to_list()  # it always shuffles these
    data = tiny.write_rows(tmp_path / "labelled.jsonl", in_trls_order)
    lines = harness.train(
        model, data, tmp_path / "out", method="dpo", micro_tokens=70, dpo__undesirable_weight=2, **STEPS
    )
    assert_follows(
        lines, trl_log("trl", "KTO", model, model, labelled_rows(), tmp_path / "trl", undesirable_weight=2.0)
    )
    assert max(column(lines, "kl")) > 0


def test_a_reward_model_follows_trl(model, pairs, tmp_path):
    harness.train(model, pairs, tmp_path / "start", method="reward", steps=1, lr=0)  # the same random head for both
    start = tmp_path / "start" / "model"
    lines = harness.train(start, pairs, tmp_path / "out", method="reward", micro_tokens=200, **STEPS)
    assert_follows(lines, trl_log("trl", "Reward", start, start, tiny.pair_rows(20), tmp_path / "trl"))


def answer_logprobs(network, tokenizer, rows):
    """[pairs, 2]"""
    chats = [(row["prompt"][0]["content"], row[side][0]["content"]) for row in rows for side in ("chosen", "rejected")]
    return torch.stack([plain.forward(network, *plain.encode(tokenizer, *chat))[0] for chat in chats]).view(-1, 2)


def margins(policy, reference, rows):
    gains = (
        answer_logprobs(policy, tiny.tokenizer(), rows) - answer_logprobs(reference, tiny.tokenizer(), rows).detach()
    )
    return 0.1 * (gains[:, 0] - gains[:, 1])


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5"])
def test_label_smoothing_follows_its_formula(family, name, pairs, tmp_path):
    lines = harness.train(family(name), pairs, tmp_path / "out", method="dpo", dpo__label_smoothing=0.2, **STEPS)
    policy, reference = plain.load(family(name)), plain.load(family(name))
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3, weight_decay=0)
    for step, line in enumerate(lines):
        margin = margins(policy, reference, tiny.pair_rows(20)[4 * step : 4 * step + 4])
        loss = (-0.8 * F.logsigmoid(margin) - 0.2 * F.logsigmoid(-margin)).mean()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()


@pytest.mark.parametrize("lora", [{}, {"lora__rank": 2}])
@pytest.mark.slow
def test_the_reference_is_the_starting_adapter_even_when_its_cache_is_gone(llama, chats, pairs, tmp_path, lora):
    harness.train(llama, chats, tmp_path / "sft", steps=4, lr=3e-2, lora__rank=2)
    start, options = tmp_path / "sft" / "model", {"method": "dpo", **STEPS, "eval_data": pairs, **lora}
    whole = harness.train(start, pairs, tmp_path / "whole", **options)
    harness.train(start, pairs, tmp_path / "parts", **options | {"steps": 2})
    (tmp_path / "parts" / "reference.dat").unlink()
    assert column(harness.train(start, pairs, tmp_path / "parts", **options), "loss") == pytest.approx(
        column(whole, "loss")
    )
    policy, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(x) for x in (tmp_path / "parts" / "model", start)
    )
    expected = -F.logsigmoid(margins(policy, reference, tiny.pair_rows(20))).mean()
    assert whole[-1]["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_the_reference_pass_covers_only_what_the_run_uses_and_only_once(llama, pairs, tmp_path, monkeypatch):
    measured, measure = [], Engine.sequence_logprobs
    monkeypatch.setattr(Engine, "sequence_logprobs", lambda self, xs: measured.extend(xs) or measure(self, xs))
    options = {"method": "dpo", "optim__schedule": "constant"}
    harness.train(llama, pairs, tmp_path / "out", steps=2, **options)
    assert len(measured) == 2 * 4 * 2
    with (tmp_path / "out" / "reference.dat").open("ab") as file:
        file.write(b"half a record")
    harness.train(llama, pairs, tmp_path / "out", steps=12, **options)
    assert len(measured) == 20 * 2
    harness.train(llama, pairs, tmp_path / "free", steps=2, dpo__loss="simpo", **options)
    assert len(measured) == 20 * 2


def test_a_resume_refuses_a_starting_model_that_has_changed(llama, chats, pairs, tmp_path):
    start = shutil.copytree(llama, tmp_path / "start")
    harness.train(start, pairs, tmp_path / "out", method="dpo", steps=1)
    harness.train(llama, chats, tmp_path / "other", steps=1)
    shutil.copy(tmp_path / "other" / "model" / "model.safetensors", start)
    with pytest.raises(SkyliftError, match="the model has changed"):
        harness.train(start, pairs, tmp_path / "out", method="dpo", steps=2)


def scores(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    is_adapter = (folder / "adapter_config.json").exists()
    options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id} if is_adapter else {}
    kind = transformers.AutoModelForSequenceClassification
    classifier = kind.from_pretrained(folder, attn_implementation="eager", **options)
    if is_adapter and transformers.__version__.startswith("5.17."):  # whose own loader loses an adapter's head
        classifier = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, **options)
    return classifier(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0]


def rendered(folder, turns):
    return transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, tokenize=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in ("qwen2", "qwen3_moe", "gemma2", "gpt2", "deepseek_v3", "qwen3_5")]
    + [("llama", {"lora__rank": 2}), ("llama", {"data__chat_template": "none"})],  # the last ends in the pad token
)
def test_transformers_scores_a_reward_model_identically(family, name, options, pairs, tmp_path):
    lines = harness.train(family(name), pairs, tmp_path / "out", method="reward", eval_data=pairs, **STEPS, **options)
    folder = tmp_path / "out" / "model"
    texts = [
        rendered(folder, row["prompt"] + row[side]) for row in tiny.pair_rows(20) for side in ("chosen", "rejected")
    ]
    chosen, rejected = scores(folder, texts).view(-1, 2).T
    assert lines[-1]["eval_reward_chosen"] == pytest.approx(chosen.mean().item(), abs=1e-5)
    assert lines[-1]["eval_loss"] == pytest.approx(-F.logsigmoid(chosen - rejected).mean().item(), rel=1e-4)


@pytest.mark.parametrize("name", ["glm4_moe", "glm5", "mamba2"])
def test_a_family_with_no_classifier_still_gives_a_reward_model(family, name, pairs, tmp_path):
    lines = harness.train(family(name), pairs, tmp_path / "out", method="reward", eval_data=pairs, **STEPS)
    (again,) = harness.train(tmp_path / "out" / "model", pairs, tmp_path / "again", method="reward", batch_size=20)
    assert again["loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)


def test_outcome_labels_train_a_classifier(llama, tmp_path):
    rows = labelled_rows()
    data = tiny.write_rows(tmp_path / "labelled.jsonl", rows)
    lines = harness.train(llama, data, tmp_path / "out", method="reward", eval_data=data, **STEPS)
    logits = scores(tmp_path / "out" / "model", [rendered(llama, row["prompt"] + row["completion"]) for row in rows])
    expected = F.binary_cross_entropy_with_logits(logits, torch.tensor([float(row["label"]) for row in rows]))
    assert lines[-1]["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_step_labels_are_scored_at_the_end_of_each_step(llama, tmp_path):
    rows = [
        {"prompt": "2+2*3?", "completions": ["2*3=6", "2+6=9", "so 9"], "labels": [True, False, False]},
        {"prompt": "2+2*3?", "completions": ["2*3=6", "2+6=8"], "labels": [True, True]},
    ]
    data = tiny.write_rows(tmp_path / "steps.jsonl", rows)
    lines = harness.train(llama, data, tmp_path / "out", method="reward", eval_data=data, **STEPS)
    opening = "<|im_start|>user\n2+2*3?<|im_end|>\n<|im_start|>assistant\n"
    texts = [opening + "\n".join(row["completions"][: n + 1]) for row in rows for n in range(len(row["labels"]))]
    expected = F.binary_cross_entropy_with_logits(
        scores(tmp_path / "out" / "model", texts), torch.tensor([1.0, 0, 0, 1, 1])
    )
    assert lines[-1]["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
