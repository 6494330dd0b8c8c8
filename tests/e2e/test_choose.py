"""The best validation, early stopping, and what a validation reports."""

import json

import pytest
import torch

import harness
import plain
import skylift
import tiny
from skylift.monitoring.best import higher_is_better

HELD_OUT = tiny.chat_rows(6, seed=5)


@pytest.fixture
def overfit(llama, tmp_path):
    """Runs whose validation loss falls at first, and then rises."""
    rows = tiny.write_rows(tmp_path / "few.jsonl", [{"prompt": "sky", "completion": "the sky lifts a kite"}] * 4)
    options = {"steps": 14, "lr": 3e-2, "optim__schedule": "constant", "eval_every": 2, "eval_samples": 0}
    options["eval_data"] = tiny.write_rows(tmp_path / "held.jsonl", HELD_OUT)
    return lambda name, **more: harness.settings(llama, rows, tmp_path / name, **options | more)


def plain_scores(folder, rows):
    """(the loss, the token accuracy)."""
    model, total, correct, count = plain.load(folder), 0.0, 0, 0
    for ids, mask in (plain.encode(tiny.tokenizer(), row["prompt"], row["completion"]) for row in rows):
        logprob, output = plain.forward(model, ids, mask)
        correct += int((output.logits[0, :-1].argmax(-1) == torch.tensor(ids[1:]))[torch.tensor(mask[1:])].sum())
        total, count = total - logprob.item(), count + sum(mask)
    return total / count, correct / count


def validations(output):
    return {line["step"]: line["eval_loss"] for line in harness.metrics(output) if "eval_loss" in line}


def stop_at(step):
    return lambda run, _: run.stop() if run.step == step else None


def test_the_best_is_exported_and_an_early_stop_survives_resumes(overfit, tmp_path, capsys):
    skylift.train(overfit("last"))
    losses = validations(tmp_path / "last")
    best = min(losses, key=losses.get)
    assert best <= 8 and f"its best eval_loss {losses[best]:.4f} at step {best}" in capsys.readouterr().err
    config = overfit("best", checkpoint__best="eval_loss", early_stop=2, checkpoint__keep=1, checkpoint__every=1)
    for callbacks in ([stop_at(best + 3)], [], []):
        model = skylift.train(config, callbacks=callbacks)
        assert plain_scores(model, HELD_OUT)[0] == pytest.approx(losses[best], rel=1e-5)
    assert validations(model.parent) == pytest.approx({x: y for x, y in losses.items() if x <= best + 4})
    assert sorted(int(x.name[5:]) for x in model.parent.glob("checkpoints/*")) == [best, best + 4]
    assert "already finished" in capsys.readouterr().err
    skylift.train(config.updated({"early_stop": None, "checkpoint.best": None}))
    harness.assert_same_run(model.parent, tmp_path / "last")


def test_a_misspelt_metric_loses_no_step(overfit, tmp_path):
    with pytest.raises(skylift.SkyliftError, match=r"has no eval_acc.*eval_token_accuracy"):
        skylift.train(overfit("run", checkpoint__best="eval_acc", steps=4))
    assert [x.name for x in tmp_path.glob("run/checkpoints/*")] == ["step-00000002"]
    with pytest.raises(skylift.SkyliftError, match="--early-stop has no effect here: it needs --eval-data"):
        overfit("run", eval_data=(), eval_every=None, eval_samples=None, early_stop=1)


@pytest.mark.slow
def test_ranks_export_the_best_too(ranks, overfit, tmp_path):
    ranks.run(2, skylift.train, overfit("run", early_stop=1, eval_samples=1))
    losses = validations(tmp_path / "run")
    assert plain_scores(tmp_path / "run/model", HELD_OUT)[0] == pytest.approx(min(losses.values()), rel=1e-5)
    assert max(losses) < 14 and list(tmp_path.glob("run/samples/*/samples.json"))


def test_a_metrics_name_gives_its_direction():
    higher = ["eval_reward", "eval_token_accuracy", "eval_gsm8k", "max:eval_loss", "eval_glossary"]
    lower = ["eval_loss", "eval_loss/accuracy", "eval_wiki_perplexity", "min:eval_truncated", "eval_kl"]
    assert all(map(higher_is_better, higher)) and not any(map(higher_is_better, lower))


def test_a_validation_has_each_sources_loss_the_accuracy_and_answers(llama, chats, tmp_path):
    parts = {"poems": HELD_OUT[:5], "sums": HELD_OUT[5:]}
    files = [tiny.write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in parts.items()]
    line = harness.train(llama, chats, tmp_path / "run", steps=6, lr=3e-2, eval_data=files)[-1]
    folder = tmp_path / "run/model"
    assert [line["eval_loss"], line["eval_token_accuracy"]] == pytest.approx(plain_scores(folder, HELD_OUT), rel=1e-5)
    assert line["eval_token_accuracy"] > 0
    for name, rows in parts.items():
        assert line[f"eval_loss/{name}"] == pytest.approx(plain_scores(folder, rows)[0], rel=1e-5)
    samples = json.loads((tmp_path / "run/samples/step-00000006/samples.json").read_text())["samples"]
    assert [x["reference"] for x in samples] == [row["completion"] + "<|im_end|>" for row in HELD_OUT[::2]]
    ids = torch.tensor([tiny.tokenizer().encode(samples[0]["prompt"])])
    greedy = plain.load(folder).generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert samples[0]["answer"].startswith(tiny.tokenizer().decode(greedy))
