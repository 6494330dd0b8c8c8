"""Releases in integers against the libraries that wrote them, and quantisation in the experts."""

import base64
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
import quantisers
import tiny
from skylift import SkyliftError
from skylift.models.tokenizer import load_tokenizer
from skylift.ops import experts, experts_fp8, nf4
from skylift.ops.packed import PackedWeight
from skylift.torch_compat import scaled_grouped_mm

WIDE = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 16}
WIDE |= {"initializer_range": 0.05}
STEPS = {"steps": 3, "lr": 3e-3, "optim__eps": 1e-4, "optim__schedule": "constant"}
needs_sharded_integers = pytest.mark.skipif(torch.__version__ < (2, 13), reason="before that, FSDP takes no integers")


def wide(folder, name="qwen3_moe"):
    return tiny.save(folder, name, **WIDE)


def release(folder, write, model=wide):
    """(a quantised folder, a plain one with the weights that its library reads from it)."""
    shutil.copytree(quantised := model(folder / "quantised"), folder / "plain")
    weights = {name: x.float().contiguous() for name, x in write(quantised).items()}
    save_file(weights, folder / "plain" / "model.safetensors", {"format": "pt"})
    return quantised, folder / "plain"


def assert_same_step(engine, reference):
    loss = engine.accumulate(engine.plan([(x,) for x in forests.related(0)]))["loss"].item()
    assert loss == pytest.approx(plain.backward(reference, harness.listed(forests.related(0))), rel=1e-5)
    ours, theirs = ([x.grad for x in m.parameters() if x.grad is not None] for m in (engine.decoder.model, reference))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6)


def test_a_model_saved_by_compressed_tensors_gives_that_librarys_logits(tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = plain.load(wide(tmp_path, "qwen3")).bfloat16()
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for layer in (x for x in model.modules() if hasattr(x, "weight_scale")):
        layer.weight_scale.data = layer.weight.unflatten(1, (-1, 32)).abs().amax(2) / 7.5
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    reference = plain.load(wide(tmp_path / "plain", "qwen3"))
    assert not reference.load_state_dict(model.state_dict(), strict=False).missing_keys
    ids = torch.arange(3, 40)[None]
    for options in ({}, {"lora__rank": 2, "lora__alpha": 4, "quant__base": "packed"}):
        decoder = harness.engine(tmp_path, **options).decoder
        decoder.model.set_attn_implementation("eager")
        torch.testing.assert_close(decoder.model(ids).logits, reference(ids).logits, rtol=0, atol=1e-5)


FORMS = {
    "symmetric": lambda folder, _: quantisers.by_compressed_tensors(folder),
    "asymmetric": lambda folder, _: quantisers.by_compressed_tensors(folder, symmetric=False),
    "8 bits by channel": lambda x, _: quantisers.by_compressed_tensors(
        x, num_bits=8, strategy="channel", group_size=None
    ),
    "awq": quantisers.by_awq,
    "gptq": quantisers.by_gptq,
    "gptq, 8 bits": lambda folder, patch: quantisers.by_gptq(folder, patch, bits=8),
    "gptq in activation order": lambda folder, patch: quantisers.by_gptq(folder, patch, desc_act=True),
}


@pytest.mark.parametrize("form", harness.mostly_slow(FORMS, quick=["asymmetric"]))
def test_each_form_has_the_weights_that_its_library_reads(tmp_path, monkeypatch, chats, form):
    quantised, expected = release(tmp_path, lambda folder: FORMS[form](folder, monkeypatch))
    ours = harness.engine(quantised).decoder.model.state_dict()
    torch.testing.assert_close(ours, plain.load(expected).state_dict(), rtol=0, atol=0)
    options = {"lora__rank": 2, **STEPS}
    if "order" in form:
        with pytest.raises(SkyliftError, match="groups of neighbouring columns"):
            harness.train(quantised, chats, tmp_path / "packed", quant__base="packed", **options)
        return
    harness.train(quantised, chats, tmp_path / "packed", quant__base="packed", **options)
    harness.train(expected, chats, tmp_path / "whole", **options)
    harness.assert_same_run(tmp_path / "packed", tmp_path / "whole")


def kimi_k25(folder):
    """As it is published, with its language model inside a multimodal one."""
    text = tiny.config("deepseek_v3", **WIDE | {"head_dim": 8}).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "kimi_k25", text_config=text, vision_config=vision, projection_hidden_size=16, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    if "kimi_k25" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no Kimi-K2.5")
    folder = tmp_path_factory.mktemp("kimi")
    return release(folder, lambda x: quantisers.by_compressed_tensors(x, only="mlp.experts"), kimi_k25)


def test_kimi_trains_an_adapter_on_packed_experts_and_merges_it(kimi, cli, chats, tmp_path):
    options = {"lora__rank": 2, "quant__base": "packed"}
    harness.train(kimi[0], chats, tmp_path / "out", **options, **STEPS)
    engine = harness.engine(adapter := tmp_path / "out" / "model", **options)
    packed = [x for x in engine.decoder.model.modules() if isinstance(x, PackedWeight)]
    assert len(packed) == 2 and all(sum(y.nbytes for y in x.parameters()) < 0.3 * 2 * x.shape.numel() for x in packed)
    base = plain.load(kimi[1], transformers.AutoModelForImageTextToText)
    reference = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()
    assert_same_step(engine, reference)
    assert cli("convert", "--model", adapter, "--output", tmp_path / "merged", "--to", "hf")[0] == 0
    assert (
        load_file(tmp_path / "merged" / "model.safetensors").keys() == load_file(kimi[1] / "model.safetensors").keys()
    )
    merged = plain.load(tmp_path / "merged", transformers.AutoModelForImageTextToText)
    torch.testing.assert_close(merged.state_dict(), reference.merge_and_unload().state_dict())


def test_every_weight_of_an_integer_release_can_be_trained(kimi, chats, tmp_path):
    for name, folder in zip(("quantised", "plain"), kimi, strict=True):
        harness.train(folder, chats, tmp_path / name, **STEPS)
    harness.assert_same_run(tmp_path / "quantised", tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "quantised" / "model" / "config.json").read_text()


@pytest.mark.slow
@needs_sharded_integers
@pytest.mark.parametrize(("base", "size", "words"), [("packed", 4, "ep=2"), ("packed", 4, "pp=2 cp=2"), ("nf4", 3, "")])
def test_packed_experts_are_sharded(kimi, ranks, chats, tmp_path, base, size, words):
    options = {"lora__rank": 2, "quant__base": base, **STEPS}
    harness.train(kimi[0], chats, tmp_path / "one", **options)
    ranks.run(size, harness.train, kimi[0], chats, tmp_path / "many", **options, **harness.parallel(words))
    harness.assert_same_run(tmp_path / "many", tmp_path / "one")


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, {}, "cannot be read in this form: gemv"),
        ({"quant_method": "gptq", "bits": 3}, {}, "3 bits"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, {}, "cannot be read in this form"),
        ({"quant_method": "bitsandbytes"}, {}, "bitsandbytes cannot be trained"),
        (None, {"lora__rank": 2, "quant__base": "packed"}, "none of those. Use --quant.base nf4"),
    ],
)
def test_what_cannot_be_read_is_refused(llama, chats, tmp_path, scheme, options, message):
    file = shutil.copytree(llama, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | ({"quantization_config": scheme} if scheme else {})))
    with pytest.raises(SkyliftError, match=message):
        harness.train(tmp_path / "model", chats, tmp_path / "out", **options)


@pytest.mark.parametrize("name", harness.mostly_slow(["qwen3_moe", "gpt_oss"], quick=["qwen3_moe"]))
def test_lora_on_experts_in_nf4_equals_peft_on_the_rounded_weights(chats, tmp_path, name):
    folder, options = wide(tmp_path / "model", name), {"lora__rank": 2, "quant__base": "nf4"}
    harness.train(folder, chats, tmp_path / "out", **options, **STEPS)
    base = plain.load(folder)
    for key, weight in base.named_parameters():
        if key.endswith(("_proj", "_proj.weight")):
            rows = weight.data.flatten(0, -2)
            weight.data = nf4.dequantise(*nf4.quantise(rows).values(), torch.float32).view_as(weight)
    reference = peft.PeftModel.from_pretrained(base, tmp_path / "out" / "model", is_trainable=True).eval()
    assert_same_step(harness.engine(tmp_path / "out" / "model", **options), reference)


def test_experts_train_as_their_integer_export_has_them(chats, tmp_path):
    pytest.importorskip("torchao"), pytest.importorskip("compressed_tensors")
    options = {"quant__aware": "int4", "quant__export": "int4", "eval_data": chats, **STEPS}
    last = harness.train(source := wide(tmp_path / "model"), chats, tmp_path / "out", **options)[-1]
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "model-int4")
    samples = [sample[0] for sample in harness.epoch(source, chats)]
    total = sum(plain.forward(exported, *sample)[0].item() for sample in samples)
    assert last["eval_loss"] == pytest.approx(-total / sum(sum(mask) for _, mask in samples), rel=1e-5)
    before, after = load_file(source / "model.safetensors"), harness.weights(tmp_path / "out")
    assert not any(torch.equal(x, after[name]) for name, x in before.items() if "experts.0" in name)


def test_experts_in_fp8_round_each_row_and_keep_their_own_gradient_exact():
    torch.manual_seed(0)
    rows, weights = (torch.randn(shape, requires_grad=True) for shape in ((40, 32), (3, 32, 16)))
    ends, owners, grad = torch.tensor([9, 9, 40]), torch.tensor([0] * 9 + [2] * 31), torch.randn(40, 16)

    def rounded(x, dim):
        scale = x.abs().amax(dim, keepdim=True) / 448
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    output = experts_fp8.grouped_matmul(experts.looped_matmul, rows, weights, ends)
    output.backward(grad)
    torch.testing.assert_close(output, torch.einsum("ri,rio->ro", rounded(rows, 1), rounded(weights, 1)[owners]))
    torch.testing.assert_close(rows.grad, torch.einsum("ro,rio->ri", rounded(grad, 1), rounded(weights, 2)[owners]))
    torch.testing.assert_close(
        weights.grad, torch.zeros(3, 32, 16).index_add(0, owners, rows[..., None] * grad[:, None])
    )


@pytest.mark.skipif(not scaled_grouped_mm or torch.__version__ < (2, 9), reason="this torch has no such kernel")
def test_torch_accepts_the_calls_to_its_fp8_grouped_matmul():
    shapes = (48, 32), (3, 32, 16)
    rows, weights = (torch.empty(x, dtype=torch.bfloat16, device="meta", requires_grad=True) for x in shapes)
    ends = torch.empty(3, dtype=torch.int64, device="meta")
    experts_fp8._GroupedMatmul.apply(rows, weights, ends, experts._grouped_matmul, True).sum().backward()
    assert (rows.grad.shape, weights.grad.shape) == shapes


def test_fp8_reaches_the_experts(chats, tmp_path, monkeypatch):
    pytest.importorskip("torchao")
    calls, matmul = [], experts_fp8.grouped_matmul
    monkeypatch.setattr(experts_fp8, "grouped_matmul", lambda *x: calls.append(1) or matmul(*x))
    exact = harness.train(folder := wide(tmp_path / "model"), chats, tmp_path / "exact", **STEPS)
    rough = harness.train(folder, chats, tmp_path / "rough", precision="fp8", **STEPS)
    assert len(calls) == 2 * 2 * 3
    for name, tolerance in (("loss", 2e-2), ("grad_norm", 1e-1)):
        assert harness.column(rough, name) == pytest.approx(harness.column(exact, name), rel=tolerance)


KIMI_PATTERN = "|".join(  # from Moonshot's tokenization_kimi.py
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
TEXT = "It's 20481 HTTPServers,  they'LL say:\r\n\n  天空abc托起风筝。"
TEXT += "カタカナ漢字 cafe\u0301 x_y!!\t😀 <think>the sky<|im_end|>[EOS]"


def test_kimis_tokenizer_gives_tiktokens_ids_without_its_code_and_is_exported(chats, tmp_path):
    tiktoken = pytest.importorskip("tiktoken")
    folder, data = tiny.save(tmp_path / "model", "llama", vocab_size=1024), TEXT.removesuffix("[EOS]").encode()
    pieces = [*(bytes([x]) for x in range(256)), *(data[at : at + n] for n in (2, 3, 5) for at in range(len(data)))]
    ranks = {piece: rank for rank, piece in enumerate(dict.fromkeys(pieces))}  # Many span the pattern's cuts.
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(x), n) for x, n in ranks.items()))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('it ran')")
    offsets = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|im_start|>": 4, "<think>": 22, "[PAD]": 255}
    added = {str(len(ranks) + n): {"content": x, "special": x != "<think>"} for x, n in offsets.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "bos_token": "[BOS]"}
    settings |= {
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    specials = {x: len(ranks) + n for x, n in offsets.items()}
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=specials)
    harness.train(folder, chats, tmp_path / "out", steps=1)
    for ours in (load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(tmp_path / "out" / "model")):
        assert ours.encode(TEXT) == theirs.encode(TEXT, allowed_special="all")
        assert ours.decode(ours.encode(TEXT)) == TEXT and ours.pad_token_id == specials["[PAD]"]
