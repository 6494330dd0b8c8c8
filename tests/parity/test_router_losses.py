"""The router z-loss and the sequence-wise balancing loss, against their papers' formulas on one sequence at a time."""

from dataclasses import replace

import pytest
import torch

import forests
import harness
import plain
from skylift import SkyliftError
from skylift.models import balance

WEIGHTS = {"moe__z_weight": 0.02, "moe__seq_aux_weight": 0.3}


def paper_losses(model, sequences, is_sigmoid):
    """ST-MoE's equation 5 over all tokens, and DeepSeek-V3's 17 to 20 averaged over the sequences."""
    logits, top_k, z, spread, loss = [], model.config.num_experts_per_tok, 0.0, 0.0, 0.0
    for layer in (x.mlp for x in model.model.layers if hasattr(x.mlp, "experts")):
        layer.register_forward_pre_hook(lambda mlp, x: logits.append(x[0][0] @ mlp.gate.weight.T))
    for ids, mask in sequences:
        logits.clear()
        loss -= plain.forward(model, ids, mask)[0] / sum(sum(mask) for _, mask in sequences)
        for each in logits:
            z += each.exp().sum(dim=1).log().square().sum() / sum(len(ids) for ids, _ in sequences)
            scores = each.sigmoid() if is_sigmoid else each.exp()
            counts = scores.topk(top_k).indices.flatten().bincount(minlength=each.shape[1])
            fractions = counts * each.shape[1] / (top_k * len(ids))
            spread += fractions @ (scores / scores.sum(dim=1, keepdim=True)).mean(dim=0) / len(sequences)
    return {"loss": loss, "z_loss": z, "seq_aux_loss": spread}


@pytest.mark.parametrize(("name", "tokens"), [("qwen3_moe", 4096), ("deepseek_v3", 70)])
def test_both_follow_their_papers_on_shared_prefixes(family, name, tokens):
    engine, reference, sequences = harness.engine(family(name), **WEIGHTS), plain.load(family(name)), forests.related(0)
    if not balance.has_routers(reference):
        pytest.skip("this transformers does not report the family's router logits")
    engine.budget = replace(engine.budget, tokens=tokens)
    wanted = paper_losses(reference, harness.listed(sequences), is_sigmoid=name == "deepseek_v3")
    found = engine.accumulate(engine.plan([(x,) for x in sequences]))
    torch.testing.assert_close(found, {name: x.detach() for name, x in wanted.items()})
    (wanted["loss"] + 0.02 * wanted["z_loss"] + 0.3 * wanted["seq_aux_loss"]).backward()
    plain.assert_same_gradients(engine.decoder.model, reference)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "words"), [("qwen3_moe", "pp=2 cp=2"), ("deepseek_v3", "tp=2 ep=2")])
def test_no_layout_changes_them(ranks, family, chats, tmp_path, name, words):
    options = {"steps": 2, "lr": 1e-2, "optim__eps": 1e-4, "micro_tokens": 120, **WEIGHTS}
    assert {"z_loss", "seq_aux_loss"} <= harness.train(family(name), chats, tmp_path / "one", **options)[0].keys()
    ranks.run(4, harness.train, family(name), chats, tmp_path / "many", **options, **harness.parallel(words))
    harness.assert_same_run(tmp_path / "many", tmp_path / "one")


@pytest.mark.parametrize("option", WEIGHTS)
def test_a_dense_model_refuses_them(llama, chats, tmp_path, option):
    with pytest.raises(SkyliftError, match="needs a model with routers"):
        harness.train(llama, chats, tmp_path, **{option: 0.1})
