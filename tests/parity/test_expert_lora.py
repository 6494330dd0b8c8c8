"""LoRA on stacked experts, against peft's own layers."""

import copy

import peft
import pytest
import torch
import transformers

import forests
import harness
import plain
import tiny
from allocations import Alive
from skylift import LoraConfig
from skylift.models import lora


@pytest.mark.parametrize(("name", "rank"), [("qwen3_moe", 3), ("gpt_oss", 8), ("deepseek_v3", 2)])
def test_the_gradients_are_those_of_peft(family, name, rank):
    engine, reference = harness.engine(family(name), lora__rank=rank, lora__alpha=5), plain.load(family(name))
    model = engine.decoder.model
    peft.get_peft_model(reference, copy.deepcopy(model.peft_config["default"]))
    adapter = {key: x.data.normal_(std=0.1) for key, x in model.named_parameters() if x.requires_grad}
    assert not reference.load_state_dict(adapter, strict=False).unexpected_keys and any("experts" in x for x in adapter)
    loss = engine.accumulate(engine.plan([(x,) for x in forests.related(0)]))["loss"]
    assert loss.item() == pytest.approx(plain.backward(reference, harness.listed(forests.related(0))), rel=1e-5)
    plain.assert_same_gradients(model, reference)


@pytest.mark.parametrize("width", [256, 254], ids=["grouped", "looped"])
def test_no_copy_of_the_experts_weights_is_made(tmp_path, width):
    sizes = {"num_experts": 32, "moe_intermediate_size": width, "hidden_size": 64}
    engine = harness.engine(tiny.save(tmp_path, "qwen3_moe", **sizes), lora__rank=1, lora__alpha=2)
    weights = [x for name, x in engine.decoder.model.named_parameters() if name.endswith("gate_up_proj")]
    step = engine.plan([(x,) for x in forests.unrelated(0, [8])])
    engine.accumulate(step)
    with Alive(ignoring=engine.decoder.model.parameters()) as alive:
        engine.accumulate(step)
    assert alive.peak < sum(x.nbytes for x in weights) / 2


def test_a_meta_models_adapter_takes_no_memory():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny.config("qwen3_moe"))
    lora.add(model, LoraConfig(rank=2, alpha=4), "", False, 0)
    assert any("experts.lora_A" in name for name, _ in model.named_parameters())
    assert all(x.is_meta for x in model.parameters())
