"""`skylift convert`. test_convert_peers.py holds the layout against megatron-core and MindSpeed-LLM."""

import argparse
import enum
import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import harness
import tiny
from skylift.checkpoint.dcp_io import TensorReader
from skylift.mindspeed.checkpoints import as_hugging_face

WITH_MTP = {"glm4_moe": True, "deepseek_v3": True, "glm5": False}  # whether they repeat the embedding and head there


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def tensors(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def assert_same_bits(folder, expected):
    torch.testing.assert_close(tensors(folder), tensors(expected), rtol=0, atol=0)


def model_folder(folder, name, **changes):
    """Four layers in bf16, and multi-token prediction as the family publishes it."""
    tiny.save(folder, name, **{"num_hidden_layers": 4, **changes})
    weights = {key: x if "e_score" in key else x.bfloat16() for key, x in tensors(folder).items()}
    config = json.loads((folder / "config.json").read_text()) | {"dtype": "bfloat16"}
    if name in WITH_MTP:
        own = {key[15:]: torch.randn_like(x) for key, x in weights.items() if key.startswith("model.layers.3.")}
        own |= {f"{norm}.weight": torch.randn(32).bfloat16() for norm in ("enorm", "hnorm", "shared_head.norm")}
        own["eh_proj.weight"] = torch.randn(32, 64).bfloat16()
        if WITH_MTP[name]:
            own["embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
            own["shared_head.head.weight"] = weights["lm_head.weight"].clone()
        weights |= {f"model.layers.4.{key}": x for key, x in own.items()}
        config["num_nextn_predict_layers"] = 1
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def convert(cli):
    def call(model, output, *flags):
        status, _, said = cli("convert", "--model", model, "--output", output, *flags)
        assert status == 0, said
        return said

    return call


@pytest.fixture
def refused(cli, tmp_path):
    def call(model, *flags):
        status, _, said = cli("convert", "--model", model, "--output", tmp_path / "never", *flags)
        assert status == 1
        assert not list(tmp_path.glob("*never*"))
        return said

    return call


def rank_files(folder):
    return sorted(folder.glob("iter_*/mp_rank_*/model_optim_rng.pt"))


def edit(folder, change):
    for file in rank_files(folder):
        saved = torch.load(file, weights_only=False)
        change(saved)
        torch.save(saved, file, pickle_protocol=4)


@pytest.mark.parametrize(
    ("name", "flags", "changes"),
    [
        ("llama", "--tp 2 --pp 2 --vpp 2", {"attention_bias": True, "mlp_bias": True, "vocab_size": 273}),
        ("qwen2", "--tp 2 --pp 3 --pp-layers 1 3 0", {}),
        slow("qwen2", "", {}),
        ("qwen3", "--tp 2 --pp 2 --transformer-engine --noop-layers 0 3", {}),
        slow("qwen3_moe", "--ep 2", {}),
        ("qwen3_moe", "--tp 2 --pp 2 --ep 4 --etp 1 --grouped-gemm --transformer-engine", {}),
        slow("glm", "--pp 2", {}),
        ("glm4", "--tp 2 --pp 2", {}),
        slow("glm4_moe", "--tp 2 --ep 2 --grouped-gemm", {"attention_bias": True, "use_qk_norm": True}),
        slow("glm5", "--tp 4 --pp 2 --vpp 2 --ep 2 --etp 2 --mla-mm-split --grouped-gemm", {}),
        slow("seed_oss", "--tp 2 --pp 4", {}),
        ("deepseek_v3", "--tp 2 --pp 2 --dualpipev --ep 2 --tp-extend-ep --grouped-gemm", {}),
        slow("deepseek_v3", "--tp 2 --pp 2 --ep 2", {"q_lora_rank": None}),
    ],
)
def test_a_round_trip_keeps_every_bit(tmp_path, convert, name, flags, changes):
    model = model_folder(tmp_path / "model", name, **changes)
    convert(model, tmp_path / "megatron", *flags.split())
    convert(tmp_path / "megatron", tmp_path / "back")
    assert_same_bits(tmp_path / "back", model)
    for file in ("config.json", "tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "back" / file).read_bytes() == (model / file).read_bytes()


def test_a_rank_holds_its_heads_and_its_columns(tmp_path, convert, llama):
    convert(llama, tmp_path / "megatron", "--tp", 2, "--pp", 2)
    saved = torch.load(tmp_path / "megatron/iter_0000001/mp_rank_01_001/model_optim_rng.pt", weights_only=False)
    whole = {name.split(".")[-2]: x for name, x in tensors(llama).items() if ".layers.1." in name or "head" in name}
    expected = {
        "decoder.layers.0.self_attention.linear_qkv.weight": [
            whole["q_proj"][16:],
            whole["k_proj"][8:],
            whole["v_proj"][8:],
        ],
        "decoder.layers.0.self_attention.linear_proj.weight": [whole["o_proj"][:, 16:]],
        "decoder.layers.0.mlp.linear_fc1.weight": [whole["gate_proj"][24:], whole["up_proj"][24:]],
        "output_layer.weight": [whole["lm_head"][136:]],
    }
    for name, parts in expected.items():
        assert torch.equal(saved["model"][name], torch.cat(parts))


def test_a_new_layout_keeps_the_step_and_drops_the_layers_that_are_not_wanted(tmp_path, convert):
    model = model_folder(tmp_path / "model", "deepseek_v3")
    convert(model, tmp_path / "first", "--tp", 2, "--ep", 2)

    def trained(saved):
        saved["iteration"], saved["args"].consumed_train_samples = 7, 56

    edit(tmp_path / "first", trained)
    convert(tmp_path / "first", tmp_path / "second", "--pp", 2, "--mtp-layers", 0)
    saved = torch.load(tmp_path / "second/iter_0000007/mp_rank_00_001/model_optim_rng.pt", weights_only=False)
    assert (saved["iteration"], saved["args"].consumed_train_samples) == (7, 56)
    assert "decoder.final_layernorm.weight" in saved["model"]
    convert(tmp_path / "second", tmp_path / "back")
    expected = {name: x for name, x in tensors(model).items() if ".layers.4." not in name}
    torch.testing.assert_close(tensors(tmp_path / "back"), expected, rtol=0, atol=0)


class Backend(enum.Enum):
    FLASH = 1


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_what_a_pickle_asks_for_is_not_run(tmp_path, convert, llama):
    convert(llama, tmp_path / "megatron")

    def change(saved):
        vars(saved["args"]).update(
            backend=Backend.FLASH, noop={1}, dtype=torch.bfloat16, extra=Command(tmp_path / "ran")
        )
        saved["model"]["decoder.layers.0.mlp.linear_fc1._extra_state"] = Command(tmp_path / "ran")

    edit(tmp_path / "megatron", change)
    convert(tmp_path / "megatron", tmp_path / "back")
    assert not (tmp_path / "ran").exists()
    assert_same_bits(tmp_path / "back", llama)


def test_a_damaged_or_mismatched_checkpoint_is_refused_by_name(tmp_path, convert, refused, family):
    model, megatron = family("qwen3_moe"), tmp_path / "megatron"
    convert(model, megatron, "--tp", 2, "--pp", 2, "--ep", 2, "--grouped-gemm")
    assert "which the config's experts do not fill" in refused(megatron, "--config", family("qwen3"))
    other = tiny.save(tmp_path / "other", "qwen3_moe", num_attention_heads=2, num_key_value_heads=1, head_dim=16)
    assert "num_attention_heads 4" in refused(megatron, "--config", other)
    deeper = tiny.save(tmp_path / "deeper", "qwen3_moe", num_hidden_layers=3)
    assert "has 2 layers, and the config 3" in refused(megatron, "--config", deeper)
    last = rank_files(megatron)[-1]
    whole = last.read_bytes()
    last.write_bytes(whole[: len(whole) // 2])
    assert f"{last} is not a whole" in refused(megatron)
    shutil.rmtree(last.parent)
    assert "lacks a part of model.layers.1.mlp.experts.2" in refused(megatron)
    last.parent.mkdir()
    last.write_bytes(whole)
    edit(megatron, lambda saved: saved.pop("args"))
    shutil.rmtree(megatron / "huggingface")
    assert "--tp-extend-ep" in refused(megatron)
    assert "--config" in refused(megatron, "--to", "hf", "--etp", 2)
    convert(megatron, tmp_path / "back", "--to", "hf", "--etp", 2, "--config", model)
    assert_same_bits(tmp_path / "back", model)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 4", "do not divide by --tp"),
        ("--pp 3", "2 layers do not divide over 3 stages"),
        ("--pp 2 --pp-layers 1 2", "add up to 2"),
        ("--vpp 2", "need --pp 2"),
        ("--ep 2", "need a model with experts"),
        ("--mtp-layers 1", "has 0"),
        ("--to hf", "already"),
        ("--tp 0", "at least 1"),
        ("--config x", "for a Megatron checkpoint"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(refused, llama, flags, message):
    assert message in refused(llama, *flags.split())


def test_no_folder_is_overwritten_and_no_family_guessed(cli, refused, llama, family):
    before = sorted(llama.iterdir())
    assert "already exists" in cli("convert", "--model", llama, "--output", llama)[2]
    assert sorted(llama.iterdir()) == before
    assert "gemma2 model" in refused(family("gemma2"))


def test_mindspeeds_adapter_is_merged(tmp_path, convert, family):
    model, megatron, adapter = family("qwen3_moe"), tmp_path / "megatron", tmp_path / "adapter"
    convert(model, megatron, "--tp", 2, "--grouped-gemm")
    shutil.copytree(megatron, adapter)
    a, b, down_a, down_b = torch.randn(3, 32), torch.randn(32, 3), torch.randn(4, 16, 3), torch.randn(4, 3, 32)
    for rank, file in enumerate(rank_files(adapter)):
        own = {
            "self_attention.linear_proj.lora_A.default.weight": a.chunk(2, 1)[rank],
            "self_attention.linear_proj.lora_B.default.weight": b,
            "mlp.experts.weight2_lora_a": down_a.chunk(2, 1)[rank].reshape(-1, 3),
            "mlp.experts.weight2_lora_b": down_b.reshape(3, -1),
        }
        saved = {"model": {f"decoder.layers.1.{name}": x for name, x in own.items()}, "iteration": 5}
        torch.save(saved | {"args": argparse.Namespace(lora_r=3, lora_alpha=6)}, file)
    convert(megatron, tmp_path / "merged", "--lora", adapter)
    expected = tensors(model)
    expected["model.layers.1.self_attn.o_proj.weight"] += 2 * b @ a
    for expert in range(4):
        expected[f"model.layers.1.mlp.experts.{expert}.down_proj.weight"] += 2 * (down_a[expert] @ down_b[expert]).T
    torch.testing.assert_close(tensors(tmp_path / "merged"), expected)
    for file, base in zip(rank_files(adapter), rank_files(megatron), strict=True):  # saved with its base, as by peft
        saved, weights = torch.load(file, weights_only=False), torch.load(base, weights_only=False)["model"]
        saved["model"] |= {key.replace("linear_proj.", "linear_proj.base_layer."): x for key, x in weights.items()}
        torch.save(saved, file)
    convert(adapter, tmp_path / "again")
    assert_same_bits(tmp_path / "again", tmp_path / "merged")


@pytest.mark.parametrize(
    "case",
    harness.mostly_slow(["qwen2", "deepseek_v3 lora", "deepseek_v3 mtp", "llama reward", "llama ppo"], ["qwen2"]),
)
def test_a_checkpoint_exports_as_its_run_did_at_that_step(tmp_path, convert, family, case):
    name, _, kind = case.partition(" ")
    options = {"lora": {"lora__rank": 2}, "reward": {"method": "reward"}, "mtp": {"mtp__layers": 1}}.get(kind, {})
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pair_rows(8))
    if kind == "ppo":
        options = {"method": "ppo", "rl__reward": ["length"], "rl__max_new_tokens": 4, "rl__workers": 1}
    saving = {"checkpoint__every": 1, "checkpoint__export_every": 1}
    harness.train(family(name), rows, tmp_path / "run", steps=2, lr=0.01, **saving, **options)
    flags = ["--keep-adapter"] * (kind == "lora")
    convert(tmp_path / "run/checkpoints/step-00000001", tmp_path / "first", *flags)
    expected = tmp_path / "run/exports/step-00000001"
    assert_same_bits(tmp_path / "first", expected)
    assert {x.name: x.read_bytes() for x in (tmp_path / "first").glob("[cg]*")} == {
        x.name: x.read_bytes() for x in expected.glob("[cg]*")
    }
    rows.unlink()
    assert "data cannot be read" in convert(tmp_path / "run", tmp_path / "last", *flags)
    assert_same_bits(tmp_path / "last", tmp_path / "run/model")


@pytest.mark.parametrize("name", harness.mostly_slow(["qwen2", "qwen3_moe"], ["qwen2"]))
def test_an_adapter_merges_as_peft_runs_it(tmp_path, convert, family, chats, name):
    targets = {"lora__targets": ["q_proj", "down_proj", "lm_head"]} if name == "qwen2" else {}
    harness.train(family(name), chats, tmp_path / "run", steps=2, lr=0.05, lora__rank=2, **targets)
    convert(tmp_path / "run/model", tmp_path / "merged")
    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(20)[None]
    expected = peft.PeftModel.from_pretrained(load(family(name)), tmp_path / "run/model")(tokens).logits
    merged = load(tmp_path / "merged")
    assert not torch.allclose(load(family(name))(tokens).logits, expected, atol=0.01)
    torch.testing.assert_close(merged(tokens).logits, expected, atol=1e-4, rtol=1e-4)
    assert tiny.TURN_END in merged.generation_config.eos_token_id
    convert(tmp_path / "run", tmp_path / "megatron", "--tp", 2)
    assert (tmp_path / "megatron/latest_checkpointed_iteration.txt").read_text() == "2"
    convert(tmp_path / "megatron", tmp_path / "back")
    assert_same_bits(tmp_path / "back", tmp_path / "merged")


def save_as_megatron_would(convert, tmp_path, run, flags, alignment=64):
    """The run's checkpoint, with Adam's state as a flat buffer for each rank: the weights in reverse order, aligned."""
    (checkpoint,) = (run / "checkpoints").iterdir()
    convert(checkpoint, tmp_path / "megatron", *flags)
    saved, slots = TensorReader(checkpoint), {"param": tmp_path / "megatron"}
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    for slot in ("exp_avg", "exp_avg_sq"):
        for name, weight in model.named_parameters():
            weight.data = saved.whole(f"optimizer/{name}/{slot}", tuple(weight.shape))
        model.save_pretrained(shutil.copytree(run / "model", tmp_path / f"{slot}-whole"))
        convert(tmp_path / f"{slot}-whole", slots.setdefault(slot, tmp_path / slot), *flags)
    for files in zip(*map(rank_files, slots.values()), strict=True):
        buffer = {}
        for slot, file in zip(slots, files, strict=True):
            flat = torch.zeros(0)
            for tensor in reversed(torch.load(file, weights_only=False)["model"].values()):
                flat = torch.cat([flat, torch.zeros(-len(flat) % alignment), tensor.flatten()])
            buffer[slot] = flat
        torch.save({0: {(torch.float32, torch.float32): buffer}}, files[0].with_name("distrib_optim.pt"))
    edit(tmp_path / "megatron", lambda saved: saved.update(optimizer={"optimizer": {"param_groups": [{"step": 2}]}}))
    return tmp_path / "megatron"


@pytest.mark.parametrize("layout", harness.mostly_slow(["", "--nproc 2 --parallel.ep 2"], [""]))
def test_a_run_goes_on_from_megatron_as_if_it_had_never_stopped(tmp_path, cli, convert, family, chats, layout):
    model, options = family("qwen3_moe"), {"lr": 0.01, "optim__schedule": "constant", "shuffle": True}
    expected = harness.train(model, chats, tmp_path / "whole", steps=4, **options)
    harness.train(model, chats, tmp_path / "half", steps=2, **options)
    megatron = save_as_megatron_would(convert, tmp_path, tmp_path / "half", ["--tp", 2, "--pp", 2, "--ep", 2])
    command = ["train", "--model", megatron, "--data", chats, "--lr", 0.01, "--optim.schedule", "constant"]
    command += ["--batch-size", 4, "--precision", "fp32", *layout.split()]
    status, _, said = cli(*command, "--resume", "--steps", 4, "--output", tmp_path / "rest")
    assert status == 0, said
    ours = harness.metrics(tmp_path / "rest")
    assert harness.column(ours, "step") == [3, 4]
    assert harness.column(ours, "loss") == pytest.approx(harness.column(expected[2:], "loss"), rel=1e-4)
    torch.testing.assert_close(
        harness.weights(tmp_path / "rest"), harness.weights(tmp_path / "whole"), rtol=0, atol=1e-4
    )
    if layout:
        return
    assert "over by then" in cli(*command, "--resume", "--steps", 2, "--output", tmp_path / "short")[2]
    assert cli(*command, "--steps", 1, "--output", tmp_path / "anew")[0] == 0
    assert harness.column(harness.metrics(tmp_path / "anew"), "step") == [1]
    next(megatron.glob("*/mp_rank_01_001_001/distrib_optim.pt")).unlink()
    assert "Adam's state does not" in convert(megatron, tmp_path / "partial")
    assert sorted(x.name for x in (tmp_path / "partial/resume").glob("[emr]*")) == ["model.safetensors", "resume.json"]


@pytest.mark.slow
def test_moments_come_along_without_the_master_weights_that_mindspeed_overlays(tmp_path, convert, llama, chats):
    harness.train(llama, chats, tmp_path / "half", steps=2)
    megatron = save_as_megatron_would(convert, tmp_path, tmp_path / "half", ["--tp", 2], alignment=1)
    for file in megatron.glob("*/*/distrib_optim.pt"):
        saved = torch.load(file, weights_only=False)
        saved[0][torch.float32, torch.float32]["param"].normal_()
        torch.save(saved, file)
    assert "Adam's state does not" in convert(megatron, tmp_path / "unexplained")
    edit(megatron, lambda saved: vars(saved["args"]).update(reuse_fp32_param=True))
    convert(megatron, tmp_path / "back")
    assert_same_bits(tmp_path / "back/resume", tmp_path / "half/model")
    assert_same_bits(tmp_path / "back/resume/exp_avg", tmp_path / "exp_avg-whole")


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_diffusion_checkpoint_exports_as_its_run_did(tmp_path, convert, rank):
    pytest.importorskip("diffusers")
    import tiny_diffusion

    options = {"method": "diffusion", "diffusion__resolution": 16, "diffusion__text_length": 12, "lora__rank": rank}
    model, pictures = tiny_diffusion.save(tmp_path / "model", "flux"), tiny_diffusion.write_pictures(tmp_path, "flux")
    harness.train(model, pictures, tmp_path / "run", steps=2, lr=0.01, diffusion__ema=0.2, **options)
    convert(tmp_path / "run", tmp_path / "exported", *["--keep-adapter"] * bool(rank))
    homes = tmp_path / "exported", tmp_path / "run/model"
    ours, theirs = ({x.relative_to(home): x.read_bytes() for x in home.rglob("*.*")} for home in homes)
    card, whole_card = (files.pop(Path("README.md")).splitlines() for files in (ours, theirs))
    assert ours == theirs and set(card) < set(whole_card)  # `convert` does not open the data, and so has no counts.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5"])
def test_a_multimodal_checkpoint_exports_and_its_adapter_merges(tmp_path, convert, name):
    import tiny_media

    model, (rows, _) = tiny_media.save(tmp_path / "model", name), tiny_media.write_chats(tmp_path)
    harness.train(model, rows, tmp_path / "full", steps=1, lr=0.01, media__freeze=["encoder"])
    convert(tmp_path / "full", tmp_path / "exported")
    assert_same_bits(tmp_path / "exported", tmp_path / "full/model")
    harness.train(model, rows, tmp_path / "run", steps=2, lr=0.01, lora__rank=2)
    convert(tmp_path / "run", tmp_path / "merged")
    load = tiny_media.model_class(name).from_pretrained
    expected = peft.PeftModel.from_pretrained(load(model), tmp_path / "run/model").merge_and_unload()
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), expected.state_dict())
    assert any((tmp_path / "merged").glob("*processor_config.json"))


def test_an_fp8_release_is_multiplied_by_its_scales(tmp_path, convert, llama):
    source, name = shutil.copytree(llama, tmp_path / "source"), "model.layers.0.self_attn.k_proj.weight"
    small, scales = tensors(llama)[name].to(torch.float8_e4m3fn), torch.tensor([[2.0, 3.0]])
    save_file(tensors(llama) | {name: small, f"{name}_scale_inv": scales}, source / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    config = json.loads((llama / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    convert(source, tmp_path / "megatron", "--tp", 2)
    convert(tmp_path / "megatron", tmp_path / "back")
    expected = tensors(llama) | {name: small.float() * scales.repeat_interleave(16, 1)}
    torch.testing.assert_close(tensors(tmp_path / "back"), expected, rtol=0, atol=0)
    assert json.loads((tmp_path / "back/config.json").read_text()) == config


def test_the_cache_follows_the_checkpoint(tmp_path, convert, llama):
    convert(llama, tmp_path / "megatron", "--tp", 2)
    first = as_hugging_face(tmp_path / "megatron", None, tmp_path / "cache")
    assert as_hugging_face(tmp_path / "megatron/iter_0000001", llama, tmp_path / "cache") == first
    edit(tmp_path / "megatron", lambda saved: saved["model"]["decoder.final_layernorm.weight"].fill_(3))
    assert (tensors(as_hugging_face(tmp_path / "megatron", None, tmp_path / "cache"))["model.norm.weight"] == 3).all()
