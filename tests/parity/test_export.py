"""What goes into a run's model/ folder, and what comes out of a source."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import forests
import harness
import plain
import tiny
from skylift import SkyliftError


def tensors(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def edit(source, target, weights=None, **config):
    shutil.copytree(source, target)
    if weights:
        save_file(weights(tensors(source)), target / "model.safetensors", metadata={"format": "pt"})
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return target


def unchanged_export(model, chats, output, **options):
    harness.train(model, chats, output, steps=1, lr=0, **options)
    return output / "model"


def logits(model):
    return model(torch.arange(2, 30)[None]).logits


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_the_export_has_the_sources_tensors_under_their_names(family, name, chats, tmp_path):
    rule = {"moe__bias_rate": 0} if any("e_score" in key for key in tensors(family(name))) else {}
    exported = unchanged_export(family(name), chats, tmp_path / "out", **rule)
    torch.testing.assert_close(tensors(exported), tensors(family(name)), rtol=0, atol=0)
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (family(name), exported))
    assert after == before  # the dropout rates too


def test_multi_token_prediction_layers_survive_in_a_sharded_export(family, chats, tmp_path, monkeypatch):
    extra = {"model.layers.2.eh_proj.weight": torch.randn(32, 64), "mtp.norm.weight": torch.randn(32)}
    source = edit(family("deepseek_v3"), tmp_path / "source", lambda weights: weights | extra)
    monkeypatch.setattr("skylift.models.export.SHARD_BYTES", 50_000)
    exported = unchanged_export(source, chats, tmp_path / "out", moe__bias_rate=0)
    assert len(list(exported.glob("*.safetensors"))) > 2
    torch.testing.assert_close(tensors(exported), tensors(source), rtol=0, atol=0)
    torch.testing.assert_close(logits(plain.load(exported)), logits(plain.load(source)))


def test_kimi_k2_trains_as_the_deepseek_v3_that_it_is(family, chats, tmp_path):
    own_code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    source = edit(family("deepseek_v3"), tmp_path / "source", model_type="kimi_k2", auto_map=own_code)
    exported = unchanged_export(source, chats, tmp_path / "out", moe__bias_rate=0)
    torch.testing.assert_close(logits(plain.load(exported)), logits(plain.load(family("deepseek_v3"))))
    assert "auto_map" not in (exported / "config.json").read_text()


def test_names_without_a_prefix_stay_so(family, chats, tmp_path):
    def published(weights):
        return {name.removeprefix("transformer."): x for name, x in weights.items()} | {"h.0.attn.bias": torch.ones(4)}

    source = edit(family("gpt2"), tmp_path / "source", published)
    torch.testing.assert_close(tensors(unchanged_export(source, chats, tmp_path / "out")), tensors(source))


def test_a_multimodal_checkpoint_keeps_its_vision_tower(chats, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=tiny.config("qwen3_5").to_dict(), vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "source")
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    exported = unchanged_export(tmp_path / "source", chats, tmp_path / "out")
    torch.testing.assert_close(tensors(exported), tensors(tmp_path / "source"), rtol=0, atol=0)
    assert plain.load(exported, transformers.AutoModelForImageTextToText).config.vision_config.depth == 1


def test_weights_that_differ_lose_their_tie_flag(llama, chats, tmp_path):
    source = edit(llama, tmp_path / "source", tie_word_embeddings=True)
    exported = unchanged_export(source, chats, tmp_path / "out")
    assert json.loads((exported / "config.json").read_text())["tie_word_embeddings"] is False
    torch.testing.assert_close(logits(plain.load(exported)), logits(plain.load(llama)))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
def test_fp8_weights_load_with_their_scales(family, name, chats, tmp_path):
    expected, stored = {}, {}
    for key, weight in (tensors(family(name)) | {"mtp.up_proj.weight": torch.randn(32, 32)}).items():
        expected[key] = stored[key] = weight
        if key.endswith("_proj.weight"):
            blocks = weight.unflatten(0, (-1, 16)).unflatten(2, (-1, 16))
            scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
            small = (blocks / scales).to(torch.float8_e4m3fn)
            stored |= {key: small.view(weight.shape), f"{key}_scale_inv": scales[:, 0, :, 0].contiguous()}
            expected[key] = (small.float() * scales).view(weight.shape)
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    source = edit(family(name), tmp_path / "source", lambda _: stored, quantization_config=scheme)
    exported = unchanged_export(source, chats, tmp_path / "out")
    torch.testing.assert_close(tensors(exported), expected)
    assert "quantization_config" not in json.loads((exported / "config.json").read_text())
    with pytest.raises(SkyliftError, match="without their scales"):
        unchanged_export(edit(family(name), tmp_path / "bare", lambda _: stored), chats, tmp_path / "refused")


def test_the_tuned_model_stops_at_the_end_of_its_turn(llama, tmp_path):
    data = tiny.write_rows(tmp_path / "yes.jsonl", [{"prompt": word, "completion": "yes"} for word in "abcd"])
    harness.train(llama, data, tmp_path / "out", steps=40, lr=1e-2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out" / "model")
    turn = [{"role": "user", "content": "a"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    answer = plain.load(tmp_path / "out" / "model").generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(answer[0, prompt.input_ids.shape[1] :]) == "yes<|im_end|>"


def test_lora_warns_when_a_frozen_head_must_learn_to_stop(llama, chats, tmp_path, capsys):
    harness.train(llama, chats, tmp_path / "frozen", steps=1, lora__rank=2)
    assert "--lora.full lm_head" in capsys.readouterr().err
    harness.train(llama, chats, tmp_path / "free", steps=1, lora__rank=2, lora__full="lm_head")
    said = capsys.readouterr().err
    assert "warning" not in said and f"eos_token_id=[{tiny.TURN_END}]" in said
    assert tiny.TURN_END in transformers.GenerationConfig.from_pretrained(tmp_path / "free" / "model").eos_token_id


def adapted(base, adapter):
    return peft.PeftModel.from_pretrained(plain.load(base), adapter, is_trainable=True).eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [pytest.param(name, {}, marks=pytest.mark.slow) for name in tiny.FAMILIES]
    + [("qwen2", {"lora__targets": ["lm_head", "q_proj"]}), ("qwen2", {"lora__full": "lm_head"})]
    + [("qwen3_moe", {"lora__targets": ["q_proj"]}), ("qwen3_moe", {"lora__targets": ["down_proj"]})],
)
def test_a_lora_output_loads_in_peft_and_is_a_valid_model(family, name, options, chats, tmp_path):
    lines = harness.train(
        family(name), chats, tmp_path / "first", steps=3, lr=3e-2, lora__rank=2, eval_data=chats, **options
    )
    adapter = tmp_path / "first" / "model"
    stored = tensors(adapter)
    assert all(tensor.any() for tensor in stored.values())  # every B has left zero
    has_experts = any("experts.down_proj" in key for key, _ in plain.load(family(name)).named_parameters())
    wanted = has_experts and options.get("lora__targets") != ["q_proj"]
    assert any(".experts." in key for key in stored) == wanted
    reference = adapted(family(name), adapter)
    samples = [sequence for sample in harness.epoch(family(name), chats) for sequence in sample]
    assert lines[-1]["eval_loss"] == pytest.approx(plain.backward(reference, samples), rel=1e-5)

    engine, sequences = harness.engine(adapter, lora__rank=2), forests.related(0)
    engine.accumulate(engine.plan([(sequence,) for sequence in sequences]))
    plain.backward(reference, harness.listed(sequences))
    plain.assert_same_gradients(engine.decoder.model, reference.base_model.model)

    rule = {"moe__bias_rate": 0} if name in ("glm4_moe", "glm5", "deepseek_v3") else {}
    merged = unchanged_export(adapter, chats, tmp_path / "merged", **rule)
    torch.testing.assert_close(logits(plain.load(merged)), logits(reference), rtol=1e-4, atol=1e-4)
    if "lm_head" in str(options):
        assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] is False


def test_an_adapter_on_a_deep_mixture_with_dense_layers_loads_again(chats, tmp_path):
    base = tiny.save(tmp_path / "base", "qwen3_moe", num_hidden_layers=5, mlp_only_layers=[0])
    harness.train(base, chats, tmp_path / "lora", steps=2, lr=3e-2, lora__rank=2)
    adapter = tmp_path / "lora" / "model"
    expected = logits(adapted(base, adapter))
    options = json.loads((adapter / "adapter_config.json").read_text())
    options["target_modules"] = sorted({name.rpartition(".")[2] for name in options["target_modules"]})
    (adapter / "adapter_config.json").write_text(json.dumps(options))  # as peft alone would have written it
    merged = unchanged_export(adapter, chats, tmp_path / "merged")
    torch.testing.assert_close(logits(plain.load(merged)), expected, rtol=1e-4, atol=1e-4)


def test_an_adapter_on_the_wrong_model_is_refused(llama, chats, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    adapter = unchanged_export(base, chats, tmp_path / "lora", lora__rank=2)
    tiny.save(base, "llama", intermediate_size=64)
    with pytest.raises(SkyliftError, match="does not fit its model"):
        unchanged_export(adapter, chats, tmp_path / "out")


def test_lora_in_bf16_keeps_the_adapter_in_fp32(family, chats, tmp_path):
    options = {"steps": 8, "batch_size": 24, "lr": 1e-2, "lora__rank": 4}
    exact = harness.train(family("qwen3_moe"), chats, tmp_path / "fp32", **options)
    rough = harness.train(family("qwen3_moe"), chats, tmp_path / "bf16", precision="bf16", **options)
    assert harness.column(rough, "loss") == pytest.approx(harness.column(exact, "loss"), rel=1e-2)
    assert {tensor.dtype for tensor in tensors(tmp_path / "bf16" / "model").values()} == {torch.float32}
    assert (
        harness.engine(family("cohere"), precision="bf16", lora__rank=4, lora__alpha=8).decoder.no_packing_reason
        is None
    )


def test_model_config_sets_yarn_and_depth(family, chats, tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    changes = {"num_hidden_layers": 1, "rope_scaling": yarn}
    lines = harness.train(family("qwen3"), chats, tmp_path / "out", steps=1, lr=0, model_config=changes)
    exported = plain.load(tmp_path / "out" / "model")
    assert exported.model.rotary_emb.rope_type == "yarn"
    assert not any(".layers.1." in name for name in tensors(tmp_path / "out" / "model"))
    samples = [sample[0] for sample in harness.epoch(family("qwen3"), chats)[:4]]
    assert lines[0]["loss"] == pytest.approx(plain.backward(exported, samples), rel=1e-5)
    deeper = tensors(unchanged_export(family("qwen3"), chats, tmp_path / "deep", model_config={"num_hidden_layers": 3}))
    assert all(torch.equal(deeper[name], tensor) for name, tensor in tensors(family("qwen3")).items())
    assert deeper["model.layers.2.mlp.up_proj.weight"].std() == pytest.approx(0.1, rel=0.1)


def test_pickled_weights_need_the_flag(llama, chats, tmp_path):
    source = edit(llama, tmp_path / "source")
    (source / "model.safetensors").unlink()
    torch.save(tensors(llama), source / "pytorch_model.bin")
    with pytest.raises(SkyliftError, match="--allow-pickle"):
        unchanged_export(source, chats, tmp_path / "out")
    exported = unchanged_export(source, chats, tmp_path / "out", allow_pickle=True, export_dtype="bf16")
    torch.testing.assert_close(tensors(exported), {name: x.bfloat16() for name, x in tensors(llama).items()})
