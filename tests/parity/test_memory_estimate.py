"""The traced estimate of memory against the tensors of a real pass, and what is chosen from it."""

import json

import pytest
import transformers
import yaml

import forests
import harness
import plain
import tiny
import tiny_media
from allocations import Alive
from skylift import MemoryConfig, devices
from skylift.devices.cpu import Cpu
from skylift.distributed.layout import Layout
from skylift.engine import resolve
from skylift.engine.model_loader import ModelLoader
from skylift.engine.peak_memory import PeakMemory
from skylift.engine.tower_memory import Recompute, TowerMemory
from skylift.models.options import ModelOptions

TOKENS = 1000


def estimate_for(model, **options):
    config = harness.settings(model, "unused", max_length=TOKENS, **options)
    loader = ModelLoader(ModelOptions.of(config), resolve.open_model(config, "all")[0], TOKENS, devices.select("cpu"))
    return PeakMemory(resolve.workload_of(config, False, TOKENS, False, False, True), loader.meta_model, False, False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("qwen3_moe", {"memory__recompute": "selective"}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("qwen3", {"memory__recompute": "full"}),
                ("qwen3", {"precision": "bf16"}),
                ("qwen3_moe", {"lora__rank": 4, "lora__alpha": 8}),
                ("deepseek_v3", {}),
                ("gpt2", {}),
                ("qwen3_5", {}),
                ("bloom", {}),
            ]
        ),
    ],
)
def test_the_traced_activations_are_those_of_a_real_pass(tmp_path, name, options):
    harness.needs_grouped_mm(name)
    model = tiny.save(tmp_path, name, max_position_embeddings=TOKENS)
    engine, peak = (
        harness.engine(model, TOKENS, device=devices.select("cpu"), **options),
        estimate_for(model, **options),
    )
    step = engine.plan([(x,) for x in forests.unrelated(0, [TOKENS])])
    engine.accumulate(step)
    weights = [*engine.decoder.model.parameters()]
    with Alive(ignoring=[*weights, *(x.grad for x in weights if x.grad is not None)]) as alive:
        engine.accumulate(step)
    parts = peak.parts(Layout(), MemoryConfig(recompute=options.get("memory__recompute", "none")), TOKENS)
    assert 0.95 < (parts["activations"] + parts["head"]) / alive.peak < 1.35  # It allows 10% for the allocator.
    assert peak.counts.trainable == sum(x.numel() for x in weights if x.requires_grad)


def test_recompute_is_chosen_from_free_memory(tmp_path, monkeypatch):
    model, chosen = tiny.save(tmp_path / "model", "llama", num_hidden_layers=8, intermediate_size=256), []
    data = tiny.write_rows(tmp_path / "text.jsonl", [{"text": "kite " * 100}])
    for megabytes in (60, 20, 12):
        monkeypatch.setattr(Cpu, "free_bytes", lambda _: int(megabytes * 1e6))  # noqa: B023
        options = {"method": "pretrain", "max_length": 400, "batch_size": 1, "steps": 1, "device": "cpu"}
        harness.train(model, data, output := tmp_path / str(megabytes), **options)
        chosen.append(yaml.safe_load((output / "config.yaml").read_text())["memory"]["recompute"])
    assert chosen == ["none", "selective", "full"]


def planned(cli, folder, *words):
    return json.loads(cli("plan", "--model", folder, "--device", "h100", "--count", 8, "--json", *words)[1])


@pytest.mark.slow
def test_8b_at_8k_needs_no_recompute_and_rl_plans_for_its_replica(cli, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    transformers.Qwen3Config(**sizes).save_pretrained(tmp_path)
    best = planned(cli, tmp_path, "--max-length", 8192, "--batch-size", 16)[0]
    assert best["recompute"] == "none" and best["layout"]["shards"] == 8 and not best["memory"]["replica"]
    assert planned(cli, tmp_path, "--method", "grpo")[0]["memory"]["replica"] == pytest.approx(2 * 8.19e9, rel=1e-2)


@pytest.mark.slow
def test_30b_a3b_on_eight_cards_gets_no_tensor_parallelism_and_no_pipeline(cli, tmp_path):
    transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128).save_pretrained(tmp_path)
    best = planned(cli, tmp_path, "--max-length", 4096, "--batch-size", 32)[0]
    assert best["fits"] and best["layout"]["tp"] == best["layout"]["pp"] == 1


TOWERS = ["idefics3", "qwen2_5_vl", "qwen3_vl", "internvl", "glm4v", "kimi_k25", "qwen2_audio", "mistral3", "qwen3_asr"]


@pytest.mark.parametrize("name", tiny_media.mostly_vision(TOWERS, quick=["idefics3"]))
def test_an_encoder_recomputes_as_much_as_its_memory_demands(saved_once, tmp_path, monkeypatch, name):
    file, cases = tiny_media.write_chats(tmp_path, ("audio" if tiny_media.KINDS[name] == ("audio",) else "image",))
    engines, choices, choose = [], [], TowerMemory.choose
    monkeypatch.setattr(TowerMemory, "choose", lambda *args: choices.extend(found := choose(*args)) or found)
    for spare in (1e12, 1.0):
        engine, data = harness.engine_for(saved_once(tiny_media.save, name), file, device="cpu", media__chunk=10**6)
        memory, step = engine.media._memory, engine.plan(data.samples(0, len(cases)))
        memory._spare, chunk = spare, step.media.chunks[0].result()[0].batch
        engine.accumulate(step)
        engines.append(engine)
    assert choices == [Recompute(), Recompute(whole=True, blocks=True)]
    plain.assert_same_gradients(*(x.decoder.model for x in engines))
    weights = [*engine.decoder.model.parameters()]
    with Alive(ignoring=[*weights, *(x.grad for x in weights if x.grad is not None), *chunk.inputs.values()]) as alive:
        engine.decoder.media_encoders.encode(chunk.media, chunk.inputs)[0].sum().backward()
    traced = sum(memory._bytes(chunk, "none")) / alive.peak
    assert 1 < traced < 1.7 or (name in ("qwen2_audio", "mistral3") and traced == float("inf"))
