"""An export keeps its source's config and tokenizer, so that it loads wherever the source does."""

import io
import json
import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers

import harness
import plain
import skylift
import tiny
from skylift.models import export_config
from skylift.models.source import config_alone

TRANSFORMERS_4 = Path(sys.prefix, "transformers-4")  # `make test-slow` installs it
TEXT = "Steps:\n\n1. Mix  250 g of flour.\n\n2. Bake at\t180\u00b0C, caf\u00e9 style.<|im_end|>"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
TEMPLATE = tiny.CHATML.replace("{{ m.role }}", "[{{ m.role }}]").replace(">assistant", ">[assistant]")


def read(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def export(model, chats, output, **options):
    harness.train(model, chats, output, **{"steps": 1, "lr": 0} | options)
    return output / "model"


@pytest.fixture
def older(llama, tmp_path):
    """A folder as transformers 4 wrote them, with the clutter that published ones have."""
    folder = shutil.copytree(llama, tmp_path / "older")
    config = {key: x for key, x in read(llama).items() if key not in ("dtype", "rope_parameters")}
    names = {"eos_token": "<|endoftext|>"}
    contents = {
        "config.json": config | {"torch_dtype": "float32", "rope_theta": 500.0, "rope_scaling": None, "note": "kept"},
        "tokenizer_config.json": names | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.CHATML},
        "special_tokens_map.json": names,
        "generation_config.json": {"eos_token_id": tiny.END_OF_TEXT, "temperature": 0.7, "do_sample": True},
    }
    for name, values in contents.items():
        (folder / name).write_text(json.dumps(values))
    (folder / "chat_template.jinja").unlink()
    for name in ("LICENSE", "tokenizer_code.py", "weights.gguf", "my-rows.json"):
        (folder / name).write_text("text")
    return folder


@pytest.mark.parametrize("rank", [0, 2])
def test_what_training_did_not_change_keeps_its_bytes(older, chats, tmp_path, capsys, rank):
    exported = export(older, chats, tmp_path / "out", lora__rank=rank)
    same = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "LICENSE"]
    for name in same + ["config.json"] * (not rank):
        assert (exported / name).read_bytes() == (older / name).read_bytes(), name
    stops = {"eos_token_id": [tiny.END_OF_TEXT, tiny.TURN_END]}
    assert read(exported, "generation_config.json") == read(older, "generation_config.json") | stops
    left_out = ["my-rows.json", "tokenizer_code.py", "weights.gguf"]
    assert not any((exported / name).exists() for name in left_out)
    assert f"source: {', '.join(left_out)}." in capsys.readouterr().err


def test_changes_are_made_in_the_sources_spelling(older, chats, tmp_path):
    (tmp_path / "new.jinja").write_text(TEMPLATE)
    changes = {"num_hidden_layers": 1, "rope_theta": 9000.0, "rope_scaling": YARN}
    options = {"model_config": changes, "export_dtype": "bf16", "data__chat_template": str(tmp_path / "new.jinja")}
    exported = export(older, chats, tmp_path / "out", **options)
    assert read(exported) == read(older) | changes | {"torch_dtype": "bfloat16"}
    assert read(exported, "tokenizer_config.json") == read(older, "tokenizer_config.json") | {"chat_template": TEMPLATE}
    assert transformers.AutoTokenizer.from_pretrained(exported).chat_template == TEMPLATE


def test_a_reward_model_gains_only_its_label_and_padding(older, tmp_path):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(4))
    exported = export(older, pairs, tmp_path / "out", method="reward")
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "pad_token_id": tiny.END_OF_TEXT}
    assert read(exported) == read(older) | labels | {"architectures": ["LlamaForSequenceClassification"]}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        assert read(exported, name) == read(older, name) | {"pad_token": "<|endoftext|>"}


@pytest.mark.parametrize("twice", [False, True])
def test_a_multimodal_config_with_its_text_fields_at_the_top_stays_so(tmp_path, twice):
    rope = {"type": "mrope", "mrope_section": [16, 24, 24]}
    text = {"num_hidden_layers": 4, "rope_theta": 1e6, "rope_scaling": rope, "max_position_embeddings": 4096}
    values = (
        text | {"model_type": "qwen2_5_vl", "vision_config": {"depth": 2}} | ({"text_config": text} if twice else {})
    )
    (tmp_path / "config.json").write_text(json.dumps(values))
    changes = {"rope_theta": 5e6, "max_position_embeddings": 8192}
    source = config_alone(str(tmp_path), changes)
    (tmp_path / "out").mkdir()
    export_config.save(tmp_path / "out", source, source.config)
    assert read(tmp_path / "out") == values | changes | ({"text_config": text | changes} if twice else {})


def save_own_model(model, folder):
    """From objects in memory, with a token added."""
    model, tokenizer = plain.load(model), transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"extra_special_tokens": ["flour"]})
    return skylift.Trainer.from_pretrained(model, tokenizer=tokenizer, precision="fp32").save_pretrained(folder)


def test_a_model_in_memory_and_a_changed_tokenizer_are_written_in_the_older_spelling(older, tmp_path):
    exported = save_own_model(older, tmp_path / "own")
    assert read(exported)["rope_theta"] == 500.0
    assert read(exported, "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    tokenizer = transformers.AutoTokenizer.from_pretrained(older)
    tokenizer.add_tokens(["flour"])
    named = skylift.Trainer.from_pretrained(older, tokenizer=tokenizer).save_pretrained(tmp_path / "named")
    for folder in (exported, named):
        assert transformers.AutoTokenizer.from_pretrained(folder)("flour").input_ids == [tiny.TURN_END + 1]


def with_sentencepiece(folder, kind):
    """Replace the folder's tokenizer by a tokenizer.model, and return SentencePiece's own reader of it."""
    generator, model = random.Random(0), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(tiny.words(generator, 3, 8) for _ in range(100)),
        model_writer=model,
        model_type=kind,
        vocab_size=60,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    for name in ("tokenizer.json", "special_tokens_map.json"):
        (folder / name).unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    options = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | options))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_folder_with_only_a_sentencepiece_model_gives_its_ids(older, tmp_path, kind):
    text = "nine red kites lift over the quiet hill"
    expected = with_sentencepiece(older, kind).encode(text, add_bos=True)
    trainer = skylift.Trainer.from_pretrained(older)
    assert trainer.tokenizer(text).input_ids == expected
    exported = trainer.save_pretrained(tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(exported)(text).input_ids == expected
    assert (exported / "tokenizer.model").read_bytes() == (older / "tokenizer.model").read_bytes()


@pytest.mark.parametrize(("rank", "limit"), [(0, 50_000), (2, 3000), (0, 100)])
def test_a_full_disk_gives_a_message_and_leaves_the_last_export(llama, tmp_path, rank, limit):
    trainer = skylift.Trainer.from_pretrained(llama, lora=skylift.LoraConfig(rank=rank))
    folder = trainer.save_pretrained(tmp_path / "model")
    before, limits = {x.name: x.read_bytes() for x in folder.iterdir()}, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(skylift.SkyliftError, match=r"cannot be written in .*model: File too large\. Make room"):
            trainer.save_pretrained(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {x.name: x.read_bytes() for x in folder.iterdir()} == before


READER = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.57.")
text, result, *folders = sys.argv[1:]
found = []
for folder in folders:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": text}])
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    with torch.no_grad():
        found.append((ids, kind.from_pretrained(folder, dtype=torch.float32)(torch.tensor([ids])).logits))
torch.save(found, result)
"""


@pytest.mark.slow
@pytest.mark.skipif(not TRANSFORMERS_4.is_dir(), reason="transformers 4.57 is not installed: run `make test-slow`")
def test_transformers_4_reads_an_export_as_5_does(smollm, older, chats, tmp_path):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(4))
    tuned = export(smollm, chats, tmp_path / "smollm", lr=1e-4, batch_size=1)
    exports = {
        tuned: smollm,
        export(older, chats, tmp_path / "yarn", model_config={"rope_theta": 9000.0, "rope_scaling": YARN}): older,
        export(older, pairs, tmp_path / "reward", method="reward"): older,
        save_own_model(older, tmp_path / "own"): tmp_path / "own",
    }
    command = [sys.executable, "-c", READER, TEXT, tmp_path / "found.pt", *exports]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)}, check=True)
    for (folder, source), (ids, logits) in zip(exports.items(), torch.load(tmp_path / "found.pt"), strict=True):
        for home in (folder, source):  # The source's ids are those that training used.
            tokenizer = transformers.AutoTokenizer.from_pretrained(home)
            assert tokenizer.apply_chat_template([{"role": "user", "content": TEXT}])["input_ids"] == ids
        model = plain.load(folder, getattr(transformers, read(folder)["architectures"][0]))
        torch.testing.assert_close(model(torch.tensor([ids])).logits, logits, rtol=1e-4, atol=1e-4)


def test_a_rope_override_that_a_family_would_ignore_is_named(family, capsys):
    source = config_alone(str(family("gemma3")), {"rope_theta": 777.0})
    assert source.config.rope_parameters == read(family("gemma3"))["rope_parameters"]
    assert "no effect on this model's RoPE" in capsys.readouterr().err
