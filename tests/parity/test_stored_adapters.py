"""Adapters that peft has trained and saved, on every path that loads one. The reference is peft's own, unmerged."""

import json
import re
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import harness
import plain
import skylift
import tiny
from skylift import SkyliftError
from skylift.models.stored_adapter import StoredAdapter

TOKENS = torch.tensor([[2, 40, 7, 258, 7, 100, 3, 259]])
BOTH, GROWN, SHRUNK = ["embed_tokens", "lm_head"], tiny.VOCABULARY + 5, tiny.VOCABULARY - 9
# name: (family, peft's options, the vocabulary's size, save_embedding_layers). qwen2 has a tied head.
CASES = {
    "lora on a tied embedding": ("qwen2", {"target_modules": ["embed_tokens"]}, None, False),
    "lora on both, grown": ("qwen2", {"target_modules": BOTH}, GROWN, True),
    "a stored embedding": ("qwen2", {}, None, True),
    "tied tokens, grown": ("qwen2", {"trainable_token_indices": [7, GROWN - 1]}, GROWN, True),
    "lora on a tied head, shrunk": ("qwen2", {"target_modules": ["lm_head"]}, SHRUNK, False),
    "tied lora": ("qwen2", {"target_modules": BOTH, "ensure_weight_tying": True}, None, False),
    "whole embedding, grown": ("qwen2", {"modules_to_save": ["embed_tokens"]}, GROWN, True),
    "whole and tied": ("qwen2", {"modules_to_save": BOTH, "ensure_weight_tying": True}, None, False),
    "whole, shrunk": ("llama", {"modules_to_save": BOTH}, SHRUNK, False),
    "stored and untied, grown": ("llama", {}, GROWN, True),
    "a head with a bias, grown": ("phi", {"bias": "all"}, GROWN, True),
    "tokens of each": ("qwen2", {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [3, 9]}}, None, False),
    "a scaled embedding": ("gemma3", {"target_modules": ["embed_tokens"]}, GROWN, True),
    "dora": ("qwen2", {"use_dora": True}, None, False),
    "pissa": ("llama", {"init_lora_weights": "pissa"}, None, False),
    "olora": ("llama", {"init_lora_weights": "olora"}, None, False),
}
QUICK = ["lora on a tied embedding", "tied tokens, grown"]


def save_adapter(folder, base, options, size=None, embeddings=False):
    torch.manual_seed(1)
    model = plain.load(base)
    if size:
        model.resize_token_embeddings(size, mean_resizing=False)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if embeddings:  # as when new tokens take over spare rows
            model.get_input_embeddings().weight[[7, -1]] = torch.randn(2, model.config.hidden_size)
        options = options | {"target_modules": ["q_proj", *options.get("target_modules", ())]}
        wrapper = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, task_type="CAUSAL_LM", **options))
        for parameter in (x for x in wrapper.parameters() if x.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
        wrapper.save_pretrained(folder, save_embedding_layers=embeddings)
    return folder


def in_peft(base, adapter, size=None):
    model = plain.load(base)
    if size:
        model.resize_token_embeddings(size)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return peft.PeftModel.from_pretrained(model, adapter).eval()


def assert_same_logits(model, reference, tolerance=1e-4):
    torch.testing.assert_close(model(TOKENS).logits, reference(TOKENS).logits, rtol=tolerance, atol=tolerance)


def loss_of(reference, model, chats, count=24):
    samples = [sample[0] for sample in harness.epoch(model, chats)[:count]]
    return plain.backward(reference.requires_grad_(True), samples)


@pytest.fixture
def chats(tmp_path):
    return tiny.write_rows(tmp_path / "chats.jsonl", tiny.chat_rows(4))


@pytest.mark.parametrize("case", harness.mostly_slow(CASES, QUICK))
def test_an_adapter_is_merged_and_trained_further_as_peft_runs_it(case, family, chats, cli, tmp_path):
    name, options, size, embeddings = CASES[case]
    base = family(name)
    adapter = save_adapter(tmp_path / "adapter", base, options, size, embeddings)
    reference = in_peft(base, adapter, size)
    status, _, said = cli("convert", "--model", adapter, "--output", tmp_path / "converted")
    assert not status and "warning" not in said, said
    assert_same_logits(plain.load(tmp_path / "converted"), reference)

    expected = loss_of(reference, adapter, chats)
    assert harness.train(adapter, chats, tmp_path / "full", steps=1, lr=0)[0]["loss"] == pytest.approx(expected, 1e-5)
    assert_same_logits(plain.load(tmp_path / "full/model"), reference)
    stays_tied = case in ("a stored embedding", "tied tokens, grown", "whole and tied", "dora")
    assert plain.load(tmp_path / "full/model").config.tie_word_embeddings == stays_tied

    further = {"lr": 1e-2, "lora__rank": 2, "eval_data": chats, "optim__schedule": "constant"}
    harness.train(adapter, chats, tmp_path / "lora", steps=1, **further)
    lines = harness.train(adapter, chats, tmp_path / "lora", steps=2, **further)  # a resume
    assert lines[0]["loss"] == pytest.approx(expected, 1e-5)
    trained = in_peft(base, tmp_path / "lora/model", size)
    assert lines[1]["eval_loss"] == pytest.approx(loss_of(trained, adapter, chats), 1e-5)
    assert not cli("convert", "--model", tmp_path / "lora", "--output", tmp_path / "from-checkpoint")[0]
    assert_same_logits(plain.load(tmp_path / "from-checkpoint"), trained)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("case", CASES)
def test_several_ranks_train_an_adapter_as_one_does(case, rank, family, chats, ranks, tmp_path):
    name, options, size, embeddings = CASES[case]
    adapter = save_adapter(tmp_path / "adapter", family(name), options, size, embeddings)
    steps = {"steps": 2, "lr": 1e-2, "optim__eps": 1e-4, "lora__rank": rank}
    harness.train(adapter, chats, tmp_path / "one", **steps)
    for axis in ("replicas=1", "pp=2", "tp=2"):
        arguments = 2, harness.train, adapter, chats, tmp_path / axis
        if rank and axis == "tp=2" and {"trainable_token_indices", "use_dora"} & options.keys():
            with pytest.raises(SkyliftError, match="tp cannot divide"):
                ranks.run(*arguments, **steps, **harness.parallel(axis))
        else:
            ranks.run(*arguments, **steps, **harness.parallel(axis))
            harness.assert_same_run(tmp_path / axis, tmp_path / "one")


def test_rows_that_an_adapter_does_not_store_and_tensors_without_a_place_are_named(llama, cli, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", llama, {"modules_to_save": ["embed_tokens"]}, GROWN)
    file = adapter / "adapter_model.safetensors"
    extra = {"base_model.model.value_head.weight": torch.ones(3)}
    save_file({name: x.clone() for name, x in load_file(file).items()} | extra, file)
    status, _, said = cli("convert", "--model", adapter, "--output", tmp_path / "merged")
    assert not status and said.count("does not store lm_head") == said.count("value_head.weight") == 1
    assert_same_logits(plain.load(tmp_path / "merged"), in_peft(llama, adapter, GROWN), 1e-3)


def test_a_merge_keeps_its_models_type_and_says_what_rounding_loses(llama, cli, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    plain.load(llama).bfloat16().save_pretrained(base)
    adapter = save_adapter(tmp_path / "adapter", base, {})
    options = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(options | {"lora_alpha": 0.02}))
    said = cli("convert", "--model", adapter, "--output", tmp_path / "rounded")[2]
    assert "round" not in cli("convert", "--model", adapter, "--output", tmp_path / "all", "--export-dtype", "fp32")[2]
    assert_same_logits(plain.load(tmp_path / "all"), in_peft(base, adapter), 1e-5)
    before, rounded, exact = (
        torch.cat([x for name, x in load_file(tmp_path / folder / "model.safetensors").items() if "q_proj" in name])
        for folder in ("base", "rounded", "all")
    )
    assert (rounded.dtype, exact.dtype) == (torch.bfloat16, torch.float32)
    expected = [(rounded - exact).norm() / (exact - before).norm(), (rounded == before).float().mean()]
    assert [int(x) for x in re.findall(r"(\d+)%", said)] == pytest.approx([100 * float(x) for x in expected], abs=1)
    assert "warning: rounding" in said and "--export-dtype fp32" in said


def test_targets_that_get_no_gradient_are_refused_alone_and_named_beside_others(family, chats, tmp_path, capsys):
    options = {"steps": 1, "lora__rank": 2}
    with pytest.raises(SkyliftError, match=r"cannot learn.*indexer\.wq_b.*--lora\.targets"):
        harness.train(family("glm5"), chats, tmp_path / "out", lora__targets=["wq_b"], **options)
    harness.train(family("glm5"), chats, tmp_path / "out", lora__targets=["wq_b", "o_proj"], **options)
    assert "indexer.wq_b and the like will not learn" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Model with `tie_word_embeddings")
def test_a_run_that_kept_the_tie_through_its_merge_still_resumes(family, chats, cli, tmp_path, monkeypatch, capsys):
    adapter = save_adapter(tmp_path / "adapter", family("qwen2"), {"target_modules": ["embed_tokens"]})
    options = {"lr": 1e-2, "optim__schedule": "constant", "eval_data": chats}
    with monkeypatch.context() as released:
        released.setattr(StoredAdapter, "merge", lambda self, _: self.wrapper.merge_and_unload().requires_grad_(True))
        harness.train(adapter, chats, tmp_path / "run", steps=1, **options)
    assert not cli("convert", "--model", tmp_path / "run", "--output", tmp_path / "exported")[0]
    assert_same_logits(plain.load(tmp_path / "exported"), plain.load(tmp_path / "run/model"))
    first, second = harness.train(adapter, chats, tmp_path / "run", steps=2, **options)
    assert second["loss"] == pytest.approx(first["eval_loss"], 1e-5)
    assert "head tied to the embedding" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("case", ["lora on both, grown", "whole and tied", "tied tokens, grown"])
def test_generation_a_reference_and_a_reward_model_start_from_the_adapter(case, family, chats, cli, tmp_path):
    name, options, size, embeddings = CASES[case]
    adapter = save_adapter(tmp_path / "adapter", family(name), options, size, embeddings)
    reference, row = in_peft(family(name), adapter, size), {"prompt": "the sky", "completion": "a kite"}
    trainer = skylift.Trainer.from_pretrained(adapter, precision="fp32")
    ((completion,),) = trainer.sample([{"prompt": row["prompt"]}], n=1, max_new_tokens=6, temperature=0)
    (sequence,) = completion.sample
    tokens, count = torch.tensor(sequence.tokens.tolist()), len(completion.tokens)
    assert reference(tokens[None]).logits[0, -count - 1 : -1].argmax(-1).tolist() == list(completion.tokens)
    samples = [trainer.encode(row)]
    before = trainer.logprobs(samples)
    trainer.forward_backward(samples, skylift.losses.cross_entropy)
    trainer.optim_step(lr=0.1)
    torch.testing.assert_close(trainer.logprobs(samples, reference=True), before, rtol=1e-4, atol=1e-4)
    flags = ["--data", chats, "--precision", "bf16", "--max-new-tokens", 2, "--output", tmp_path / "answers.jsonl"]
    status, _, said = cli("generate", "--model", adapter, *flags)
    assert not status and "merged weights to bf16" in said, said
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(4))
    harness.train(adapter, pairs, tmp_path / "reward", method="reward", steps=1, lr=0)
    scorer = plain.load(tmp_path / "reward/model", transformers.AutoModelForSequenceClassification)
    torch.testing.assert_close(scorer.model(TOKENS)[0], reference.model.model(TOKENS)[0], rtol=1e-4, atol=1e-4)
