"""rsLoRA, DoRA, NEFTune, DPO's SFT term, and the options that shape chats."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import harness
import plain
import skylift
import tiny

ROWS = tiny.chat_rows(4)
SEQUENCES = [plain.encode(tiny.tokenizer(), row["prompt"], row["completion"]) for row in ROWS]


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", ROWS)


@pytest.mark.parametrize(("name", "variant"), [("llama", "rslora"), ("llama", "dora"), ("gpt2", "dora")])
def test_a_lora_variant_trains_as_in_peft(family, rows, tmp_path, name, variant):
    options = {"lora__rank": 4, f"lora__{variant}": True, "optim__schedule": "constant"}
    harness.train(family(name), rows, tmp_path / "start", steps=1, lr=0, **options)
    lines = harness.train(family(name), rows, tmp_path / "run", steps=3, lr=1e-2, **options)
    config = peft.LoraConfig.from_pretrained(tmp_path / "run/model")
    assert getattr(config, f"use_{variant}")
    config.inference_mode = False
    model = peft.get_peft_model(plain.load(family(name)), config).eval()
    start = load_file(tmp_path / "start/model/adapter_model.safetensors")
    for key, parameter in model.named_parameters():  # All else starts as peft starts it.
        if "lora_A" in key:
            parameter.data = start[key.replace(".default", "")]
    losses, norms = plain.fit(model, [SEQUENCES] * 3, 1e-2)
    assert harness.column(lines, "loss") + harness.column(lines, "grad_norm") == pytest.approx(losses + norms, rel=1e-4)
    exported = peft.PeftModel.from_pretrained(plain.load(family(name)), tmp_path / "run/model")
    assert plain.forward(exported, *SEQUENCES[0])[0].item() == pytest.approx(
        plain.forward(model, *SEQUENCES[0])[0].item(), rel=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "layout"),
    [({"lora__rank": 4, "lora__dora": True}, ""), *(({"neftune": 30}, x) for x in ("tp=2", "cp=2", "pp=2"))],
)
def test_ranks_train_as_one_process_does(ranks, llama, rows, tmp_path, options, layout):
    options = options | {"steps": 2, "lr": 1e-2}
    harness.train(llama, rows, tmp_path / "one", **options)
    ranks.run(2, skylift.train, harness.settings(llama, rows, tmp_path / "two", **options, **harness.parallel(layout)))
    harness.assert_same_run(tmp_path / "two", tmp_path / "one", 1e-3)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_neftune_adds_uniform_noise_of_its_size_in_training_alone(family, name):
    trainer = skylift.Trainer.from_pretrained(family(name), precision="fp32", neftune=5, micro_tokens=64)
    samples, model, seen = list(map(trainer.encode, ROWS)), plain.load(family(name)), []
    assert trainer.evaluate(samples)["loss"] == pytest.approx(plain.backward(model, SEQUENCES), rel=1e-5)
    first = trainer.model.transformer.word_embeddings_layernorm if name == "bloom" else trainer.model.model.layers[0]
    first.register_forward_pre_hook(lambda _, args: seen.append(args[0][0].detach()))
    for sample in samples:
        trainer.forward_backward([sample], normalize=sum(x.num_supervised for x in samples))
    noises = [
        x - model.get_input_embeddings().weight.detach()[ids] for x, (ids, _) in zip(seen, SEQUENCES, strict=True)
    ]
    for noise in noises:
        scaled = noise * noise.numel() ** 0.5 / 5
        assert 0.98 < scaled.abs().max() <= 1.001 and scaled.std() == pytest.approx(3**-0.5, rel=0.1)
    remaining = iter(noises)
    model.get_input_embeddings().register_forward_hook(lambda *call: call[-1] + next(remaining))
    loss = plain.backward(model, SEQUENCES)
    plain.assert_same_gradients(trainer.model, model)
    trainer.optim_step(0.0)
    assert trainer.forward_backward(samples)["loss"] != pytest.approx(loss, rel=1e-5)
    together = skylift.Trainer.from_pretrained(family(name), precision="fp32", neftune=5)
    assert together.forward_backward(samples)["loss"] == pytest.approx(loss, rel=1e-5)


def test_dpo_adds_the_chosen_answers_mean_cross_entropy(llama, tmp_path):
    pairs, model = tiny.pair_rows(4), plain.load(llama)
    rows = tiny.write_rows(tmp_path / "pairs.jsonl", pairs)
    (line,) = harness.train(llama, rows, tmp_path / "run", method="dpo", steps=1, dpo__sft_weight=0.3)
    loss = 0.0
    for pair in pairs:
        both = [
            plain.encode(tiny.tokenizer(), pair["prompt"][0]["content"], pair[x][0]["content"])
            for x in ("chosen", "rejected")
        ]
        chosen, rejected = (plain.forward(model, *each)[0] for each in both)
        margin = chosen - chosen.detach() - rejected + rejected.detach()
        loss += (-torch.nn.functional.logsigmoid(0.1 * margin) - 0.3 * chosen / sum(both[0][1])) / 4
    loss.backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters()])
    assert [line["loss"], line["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)


def turns(*texts, system=None):
    roles = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + roles


def shown(model, rows, **options):
    """Each sample's text, and its supervised text."""
    decode, samples = tiny.tokenizer().decode, harness.epoch(model, rows, **options)
    return [(decode(ids), decode(torch.tensor(ids)[torch.tensor(mask)])) for ((ids, mask),) in samples]


def test_a_system_prompt_the_last_turn_and_a_cap_on_rows(llama, tmp_path):
    chats = [turns("a", "b", "c", "d"), turns("e", "f", system="own"), turns("g", "h")]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats])
    rows.write_text(rows.read_text() + "not JSON, and never read\n")
    render = tiny.tokenizer().apply_chat_template
    assert shown(llama, rows, data__system="Be kind.", data__last_turn_only=True, data__max_rows=2) == [
        (render(turns("a", "b", "c", "d", system="Be kind."), tokenize=False), "d<|im_end|>"),
        (render(chats[1], tokenize=False), "f<|im_end|>"),
    ]
    assert [x for _, x in shown(llama, rows, data__max_rows=1)] == ["b<|im_end|>d<|im_end|>"]
    (text := tmp_path / "plain.txt").write_text("one\ntwo\nthree\n")
    with pytest.raises(skylift.SkyliftError, match=r"--data\.system has no effect here: it applies to chats"):
        harness.epoch(llama, text, data__system="Be kind.")


def test_the_thinking_switch_reaches_the_rows_and_the_export(llama, tmp_path, capsys):
    template = "{% if enable_thinking is defined and not enable_thinking %}/no_think{% endif %}" + tiny.CHATML
    model = tiny.save(tmp_path / "model", "llama", template)
    rows = [
        {"messages": turns("a", "b")},
        {"messages": turns("a", "b"), "chat_template_kwargs": {"enable_thinking": True}},
    ]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    assert [x.startswith("/no_think") for x, _ in shown(model, rows, data__thinking=False)] == [True, False]
    harness.train(model, rows, tmp_path / "run", steps=1, data__thinking=False)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert exported.apply_chat_template(turns("a"), tokenize=False).startswith("/no_think<|im_start|>")
    harness.epoch(llama, rows, data__thinking=True)
    assert "--data.thinking has no effect here" in capsys.readouterr().err
