"""The README.md of an export, and what `convert` says before it starts."""

import shutil

import pytest
from huggingface_hub import ModelCard

import harness
import skylift
import tiny


@pytest.mark.slow
def test_a_card_follows_a_model_from_its_base_through_two_runs_and_a_merge(llama, cli, tmp_path, capsys):
    base = shutil.copytree(llama, tmp_path / "hub" / "models--someone--tiny" / "snapshots" / "abc123")
    (base / "README.md").write_text("---\nlicense: mit\nbase_model: someone/older\n---\nIts own card.")
    chats = tiny.write_rows(tmp_path / "<a>|b.jsonl", tiny.chat_rows(12))
    options = {"steps": 2, "lr": 0.003, "data__validation": 4, "eval_every": 1, "checkpoint__export_every": 1}
    lines = harness.train(base, chats, tmp_path / "sft", **options)
    card = ModelCard.load(tmp_path / "sft" / "model" / "README.md")
    assert (card.data.base_model, card.data.license, card.data.tags) == ("someone/tiny", "mit", ["skylift", "sft"])
    tokens = sum(len(sample[0][0]) for sample in harness.epoch(llama, chats))
    assert f"| \\<a\\>\\|b.jsonl | prompt/completion | 12 | {tokens:,} |" in card.text
    assert "8 samples, and 4 more" in card.text and "| --lr | 0.003 |" in card.text
    early = (tmp_path / "sft" / "exports" / "step-00000001" / "README.md").read_text()
    for step, text in enumerate([early, card.text], 1):
        assert f"| eval_loss | {lines[step - 1]['eval_loss']:.4f} | {step} |" in text

    capsys.readouterr()
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(4))
    harness.train(tmp_path / "sft" / "model", pairs, tmp_path / "dpo", method="dpo", lora__rank=2, steps=1)
    assert "leaves out" not in capsys.readouterr().err
    assert ModelCard.load(tmp_path / "dpo" / "model" / "README.md").data.library_name == "peft"
    for source, said in (("dpo/model", "with the adapter merged into its base"), ("dpo", "the Skylift checkpoint of")):
        _, _, errors = cli("convert", "--model", tmp_path / source, "--output", tmp_path / f"from-{len(source)}")
        assert said in errors.splitlines()[0] and "into a Hugging Face model" in errors.splitlines()[0]
        merged = ModelCard.load(tmp_path / f"from-{len(source)}" / "README.md")
        assert (merged.data.base_model, merged.data.library_name) == ("someone/tiny", "transformers")
        now, _, before = merged.text.partition("## Earlier training")
        assert "`sft/model` by `--method dpo`" in now and "| pairs.jsonl |" in now and "| --lr | 0.003 |" in before
        assert str(tmp_path) not in merged.content
    said = cli("convert", "--model", llama, "--output", tmp_path / "megatron")[2]
    assert said.startswith(f"Converting the Hugging Face model {llama} into a Megatron checkpoint.")


def test_a_card_of_the_users_own_stays(llama, tmp_path):
    trainer, file = skylift.Trainer.from_pretrained(llama, precision="fp32"), tmp_path / "README.md"
    trainer.save_pretrained(tmp_path)
    assert "in a Python loop of its own" in file.read_text()
    file.write_text("mine")
    trainer.save_pretrained(tmp_path)
    assert file.read_text() == "mine"
