"""Multi-token prediction as Qwen publishes it, apart from the model's layers, and under LoRA."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from test_extra_losses import STEPS, sequences, write_published
from torch import nn

import harness
import plain
import tiny
from skylift import SkyliftError
from skylift.types import Sequence

NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def publish(folder, name):
    """Qwen3.5 has its language model inside a multimodal one, its own experts stacked, and MTP's one by one."""
    donor = tiny.save(folder / "donor", name, num_hidden_layers=1, layer_types=["full_attention"])
    tensors = load_file(tiny.save(folder, name) / "model.safetensors")
    if name != "qwen3_next":
        tensors = {
            key.replace("model.", "model.language_model."): x for key, x in plain.load(folder).state_dict().items()
        }
        kind, vision = tiny.config(name).model_type.removesuffix("_text"), {"depth": 1}
        config = transformers.AutoConfig.for_model(kind, text_config=tiny.config(name).to_dict(), vision_config=vision)
        config.save_pretrained(folder)
    block = {key: x for key, x in load_file(donor / "model.safetensors").items() if ".layers.0." in key}
    tensors |= {"mtp.layers.0." + key.partition(".layers.0.")[2]: x for key, x in block.items()}
    tensors |= {f"mtp.{x}.weight": 0.2 * torch.randn(32) for x in NORMS} | {"mtp.fc.weight": 0.1 * torch.randn(32, 64)}
    save_file({key: x.clone() for key, x in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    return folder


def losses(folder):
    """(the model, the two losses). The drafter is vLLM's Qwen3_5MultiTokenPredictor, from transformers' own modules."""
    model, drafter, stored = (
        plain.load(folder),
        plain.load(folder / "donor").model,
        load_file(folder / "model.safetensors"),
    )
    norms, join = [copy.deepcopy(drafter.norm) for _ in NORMS], nn.Linear(64, 32, bias=False)
    for name, module in zip((*NORMS, "fc"), (*norms, join), strict=True):
        module.weight.data = stored[f"mtp.{name}.weight"]
    drafter.norm, sums = norms[2], torch.zeros(2)
    for ids, mask in ((torch.tensor(ids), torch.tensor(mask)) for ids, mask in sequences()):
        states = [model.model(ids[None], use_cache=False)[0][0]]
        both = torch.cat([norms[0](model.model.embed_tokens(ids[1:])), norms[1](states[0][:-1])], dim=-1)
        states.append(drafter(inputs_embeds=join(both)[None], use_cache=False)[0][0])
        each = (F.cross_entropy(model.lm_head(x[:-1]), ids[k + 1 :], reduction="none") for k, x in enumerate(states))
        sums = sums + torch.stack([x[mask[k + 1 :]].sum() for k, x in enumerate(each)])
    block = drafter.layers[0]
    block.enorm, block.hnorm, block.eh_proj, block.shared_head = *norms[:2], join, nn.ModuleDict({"norm": norms[2]})
    model.model.layers.append(block)
    return model, sums / sum(mask.sum() for _, mask in sequences())


@pytest.mark.parametrize("name", harness.mostly_slow(["qwen3_5", "qwen3_5_moe", "qwen3_next"], quick=["qwen3_5_moe"]))
def test_the_stored_layer_is_trained_and_exported_under_its_own_names(tmp_path, chats, name):
    folder = publish(tmp_path / "model", name)
    engine, (reference, (loss, ahead)) = harness.engine(folder, mtp__layers=1, mtp__weight=0.3), losses(folder)
    found = engine.accumulate(engine.plan([(Sequence(*pair),) for pair in sequences()]))
    torch.testing.assert_close(found, {"loss": loss.detach(), "mtp_loss": ahead.detach()})
    (loss + 0.3 * ahead).backward()
    plain.assert_same_gradients(engine.decoder.model, reference)
    harness.train(folder, chats, tmp_path / "out", mtp__layers=1, **STEPS | {"lr": 1e-4})
    before, after = load_file(folder / "model.safetensors"), harness.weights(tmp_path / "out")
    torch.testing.assert_close(after, before, rtol=0, atol=1e-3)
    assert not any(torch.equal(x, after[key]) for key, x in before.items() if key.startswith("mtp."))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora__rank": 2}])
def test_a_layout_equals_one_process(ranks, chats, tmp_path, options):
    folder, options = publish(tmp_path / "model", "qwen3_5_moe"), STEPS | {"mtp__layers": 1} | options
    harness.train(folder, chats, tmp_path / "one", **options)
    ranks.run(4, harness.train, folder, chats, tmp_path / "many", **options, **harness.parallel("pp=2 cp=2 ep=2"))
    harness.assert_same_run(tmp_path / "many", tmp_path / "one")


@pytest.mark.parametrize("name", harness.mostly_slow(["qwen3_5_moe", "glm4_moe"], quick=["glm4_moe"]))
def test_an_adapter_reaches_the_layer_and_merges_into_it(cli, chats, tmp_path, name):
    folder = publish(tmp_path / "model", name) if "qwen" in name else write_published(tmp_path / "model", name, 1)
    harness.train(folder, chats, tmp_path / "out", mtp__layers=1, lora__rank=2, **STEPS)
    adapter, merged = tmp_path / "out" / "model", tmp_path / "merged"
    assert cli("convert", "--model", adapter, "--output", merged, "--to", "hf")[0] == 0
    engines = [
        harness.engine(x, mtp__layers=1, lora__rank=rank) for x, rank in ((folder, 0), (adapter, 2), (merged, 0))
    ]
    before, adapted, after = (x.evaluate(x.plan([(Sequence(*pair),) for pair in sequences()])) for x in engines)
    torch.testing.assert_close(adapted, after)
    assert abs(after["mtp_loss"] - before["mtp_loss"]) > 1e-3
    join = "mtp.fc.weight" if "qwen" in name else "model.layers.2.eh_proj.weight"
    assert not torch.equal(*(load_file(x / "model.safetensors")[join] for x in (folder, merged)))
    in_peft, ids = peft.PeftModel.from_pretrained(plain.load(folder), adapter), torch.arange(3, 20)[None]
    torch.testing.assert_close(in_peft(ids).logits, plain.load(merged)(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mtp__layers": 2}, "room for one"), ({"mtp__layers": 1, "lora__rank": 2}, "no .* to adapt")],
)
def test_a_layer_that_could_not_be_stored_or_adapted_is_refused(family, chats, tmp_path, options, message):
    with pytest.raises(SkyliftError, match=message):
        harness.train(family("qwen3_5"), chats, tmp_path, **options)
