"""Multi-token prediction and the indexer's loss, against their papers' formulas on one sequence at a time."""

import copy
import json
import random
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.modeling_layers import MtpModel

import harness
import plain
import skylift
import tiny
from skylift import SkyliftError
from skylift.ops import sparse_attention
from skylift.types import Sequence

DEPTH = 2  # of the tiny models, without the layers that predict further
COPIES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
INDEXED = ("glm5", "deepseek_v32")
STEPS = {"steps": 2, "batch_size": 5, "lr": 1e-2, "optim__eps": 1e-4, "optim__weight_decay": 0.1, "micro_tokens": 200}


def write_published(folder, name, layers=2, **changes):
    """A checkpoint as DeepSeek publishes it: further blocks, with a few more tensors, that the config leaves out."""
    tiny.save(folder, name, num_hidden_layers=DEPTH + layers, **changes)
    shutil.copy(folder / "config.json", folder / "deeper.json")
    config = tiny.config(name, **changes)
    config.num_nextn_predict_layers = layers
    config.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for prefix in (f"model.layers.{DEPTH + k}." for k in range(layers)):
        tensors |= {f"{prefix}{x}.weight": 1 + 0.2 * torch.randn(32) for x in ("enorm", "hnorm", "shared_head.norm")}
        tensors[f"{prefix}eh_proj.weight"] = 0.1 * torch.randn(32, 64)
        if name != "glm5":
            embedding = tensors["model.embed_tokens.weight"]
            tensors |= {prefix + twin: tensors.get(own, embedding).clone() for twin, own in COPIES.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folders = {}

    def folder(name, **changes):
        if (key := json.dumps([name, changes])) not in folders:
            folders[key] = write_published(tmp_path_factory.mktemp(name), name, **changes)
        return folders[key]

    return folder


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """They start alike, and so share tokens."""
    generator = random.Random(0)
    rows = [x | {"prompt": "the sky lifts a red kite " + tiny.words(generator, 1, 2)} for x in tiny.chat_rows(16)]
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", rows)


def sequences():
    """They part at neighbouring places. One is another's start, two are equal, and two are too short to look ahead."""
    generator = np.random.default_rng(0)
    trunk = generator.integers(0, 256, 30)
    runs = [np.concatenate([trunk[:common], generator.integers(0, 256, 7)]) for common in (20, 21, 22, 30)]
    runs += [trunk[:25], trunk[:25], trunk[:2], trunk[5:8]]
    return [(ids, (np.arange(len(ids)) > 0) & (np.arange(len(ids)) % 5 != 3)) for ids in runs]


class Paper:
    """transformers' model with the further blocks as ordinary ones, which are run one at a time."""

    def __init__(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder / "deeper.json")
        options = {"config": config, "attn_implementation": "eager", "experts_implementation": "eager"}
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        self.blocks, self.norm, self.divergences = list(self.model.model.layers), self.model.model.norm, []
        stored = load_file(folder / "model.safetensors")
        for number, block in enumerate(self.blocks[DEPTH:], DEPTH):
            block.enorm, block.hnorm = (nn.RMSNorm(32, config.rms_norm_eps) for _ in range(2))
            block.shared_head = nn.ModuleDict({"norm": nn.RMSNorm(32, config.rms_norm_eps)})
            block.eh_proj = nn.Linear(64, 32, bias=False)
            for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj"):
                block.get_submodule(name).weight.data = stored[f"model.layers.{number}.{name}.weight"]
        for block in self.blocks:
            if getattr(block.self_attn, "indexer", None):
                block.self_attn.register_forward_hook(self._note_divergence, with_kwargs=True)

    def through(self, blocks, norm, embedded):
        body = copy.copy(self.model.model)
        body._modules = body._modules | {"layers": nn.ModuleList(blocks), "norm": norm}
        return body(inputs_embeds=embedded[None], use_cache=False)[0][0]

    def _note_divergence(self, attention, _, given, output):
        """DeepSeek-V3.2, equations 1 and 4, a token at a time."""
        own, x = attention.indexer, given["hidden_states"][0].detach()
        cos, sin = (angles[0, :, None, :4] for angles in given["position_embeddings"])

        def rotated(y):
            paired = self.model.config.model_type == "glm_moe_dsa"
            a, b = (y[..., 0:8:2], y[..., 1:8:2]) if paired else (y[..., :4], y[..., 4:8])
            return torch.cat([a * cos - b * sin, b * cos + a * sin, y[..., 8:]], dim=-1)

        q = rotated(own.wq_b(attention.q_a_layernorm(attention.q_a_proj(x)).detach()).view(len(x), 32, 16))
        k, w = rotated(own.k_norm(own.wk(x))[:, None])[:, 0], own.weights_proj(x) / (32 * 16) ** 0.5
        for t, summed in enumerate(output[1][0].detach().sum(dim=0)):
            scores = w[t] @ (q[t] @ k[: t + 1].T).relu()
            selected = scores.topk(min(t + 1, own.index_topk)).indices
            assert sorted(selected.tolist()) == summed.nonzero()[:, 0].tolist()  # so these are the model's scores
            p = summed[selected] / summed[selected].sum()
            self.divergences.append((p * (p.log() - scores[selected].log_softmax(dim=0))).sum())

    def losses(self, pairs, layers):
        """DeepSeek-V3, equations 21 to 25."""
        embed, sums, self.divergences = self.model.model.embed_tokens, [0.0] * (1 + layers), []
        for ids, mask in ((torch.tensor(ids), torch.tensor(mask)) for ids, mask in pairs):
            hidden = self.through(self.blocks[:DEPTH], self.norm, embed(ids))
            for k in range(min(1 + layers, len(ids))):
                if k:
                    block = self.blocks[DEPTH + k - 1]
                    mixed = block.eh_proj(torch.cat([block.enorm(embed(ids[k:])), block.hnorm(hidden[:-1])], dim=-1))
                    hidden = self.through([block], block.shared_head["norm"], mixed)
                each = F.cross_entropy(self.model.lm_head(hidden[:-1]), ids[k + 1 :], reduction="none")
                sums[k] += each[mask[k + 1 :]].sum()
        supervised, tokens = sum(mask.sum() for _, mask in pairs), sum(len(ids) for ids, _ in pairs)
        losses = {"loss": sums[0] / supervised} | ({"mtp_loss": sum(sums[1:]) / layers / supervised} if layers else {})
        return losses | ({"indexer_loss": sum(self.divergences) / tokens} if self.divergences else {})


def assert_follows_the_papers(folder, layers, indexer_weight, **options):
    options |= {"mtp__layers": layers, "mtp__weight": 0.3} if layers else {}
    engine, paper = harness.engine(folder, indexer_weight=indexer_weight, **options), Paper(folder)
    step = engine.plan([(Sequence(*pair),) for pair in sequences()])
    terms, wanted = engine.accumulate(step), paper.losses(sequences(), layers)
    if not indexer_weight:
        wanted.pop("indexer_loss", None)
    torch.testing.assert_close(terms, {name: x.detach() for name, x in wanted.items()})
    (wanted["loss"] + 0.3 * wanted.get("mtp_loss", 0) + indexer_weight * wanted.get("indexer_loss", 0)).backward()
    del paper.model.model.layers[DEPTH + layers :]
    plain.assert_same_gradients(engine.decoder.model, paper.model)
    torch.testing.assert_close(engine.evaluate(step), terms)
    return step


@pytest.mark.parametrize(
    ("name", "layers", "options"),
    [
        ("deepseek_v3", 2, {}),
        ("deepseek_v3", 1, {"micro_tokens": 50, "memory__recompute": "full"}),
        ("glm4_moe", 2, {"share_prefixes": False, "memory__recompute": "selective"}),
        ("glm5", 1, {}),
    ],
)
def test_multi_token_prediction_follows_its_paper(published, name, layers, options):
    step = assert_follows_the_papers(published(name), layers, 0.0, **options)
    if name == "deepseek_v3":
        assert step.computed_tokens < 0.8 * step.tokens


@pytest.mark.parametrize(
    ("name", "layers", "options"),
    [
        ("glm5", 0, {}),
        ("glm5", 2, {"micro_tokens": 50, "memory__recompute": "full"}),
        ("deepseek_v32", 1, {"memory__recompute": "selective"}),
    ],
)
def test_the_indexer_loss_follows_its_paper(published, monkeypatch, name, layers, options):
    monkeypatch.setattr(
        sparse_attention, "chunks", lambda n, *_, **__: [slice(x, min(x + 9, n)) for x in range(0, n, 9)]
    )
    assert_follows_the_papers(published(name), layers, 0.7, **options)


@pytest.mark.slow
def test_the_indexer_learns_in_compiled_blocks(published):
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):
        assert_follows_the_papers(published("glm5", first_k_dense_replace=4), 0, 0.7, compile=True)


def test_the_indexer_learns_in_a_model_that_cannot_pack(published):
    folder = published("glm5", max_position_embeddings=200, **DYNAMIC)
    step = assert_follows_the_papers(folder, 0, 0.7)
    assert step.computed_tokens == step.tokens


def test_a_layer_that_shares_its_selection_adds_no_indexer_loss(tmp_path):
    folder = write_published(tmp_path, "glm5", layers=1, index_topk_freq=2, index_skip_topk_offset=1)
    assert json.loads((folder / "config.json").read_text())["indexer_types"] == ["full", "shared"]
    assert_follows_the_papers(folder, 1, 0.7)


def test_balancing_counts_only_the_places_that_have_a_token_ahead(published):
    engine = harness.engine(published("deepseek_v3"), mtp__layers=2, moe__bias_rate=0.001)
    engine.accumulate(engine.plan([(Sequence(*pair),) for pair in sequences()]))
    wanted = [2 * sum(max(0, len(ids) - k) for ids, _ in sequences()) for k in range(3)]
    assert [counts.sum().item() for counts in engine.balancer.counts] == wanted


@pytest.mark.parametrize("name", ["deepseek_v3", "glm5"])
def test_the_export_has_the_trained_layers_under_their_published_names(published, chats, tmp_path, name):
    harness.train(published(name), chats, tmp_path, mtp__layers=1, **STEPS)
    before, after = load_file(published(name) / "model.safetensors"), harness.weights(tmp_path)
    assert after.keys() == before.keys()
    for key in (x for x in after if "indexer" not in x and "experts." not in x):
        assert torch.equal(after[key], before[key]) == key.startswith(f"model.layers.{DEPTH + 1}."), key
    for twin, own in COPIES.items() if name != "glm5" else ():
        assert torch.equal(after[f"model.layers.{DEPTH}.{twin}"], after[own])
    assert json.loads((tmp_path / "model" / "config.json").read_text())["num_nextn_predict_layers"] == 2
    plain.load(tmp_path / "model")


def test_transformers_drafts_with_a_layer_that_started_from_random_weights(family, published, chats, tmp_path):
    harness.train(family("glm4_moe"), chats, tmp_path, mtp__layers=1, **STEPS)
    assert harness.weights(tmp_path).keys() == load_file(published("glm4_moe", layers=1) / "model.safetensors").keys()
    model, ids = plain.load(tmp_path / "model"), torch.tensor(sequences()[0][0])
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{DEPTH}.*"]  # it knows the published depths only
    drafter = MtpModel.from_pretrained(model)
    hidden, places = model.model(ids[None])[0][:, :-2], torch.arange(1, len(ids) - 1)[None]
    logits = drafter(ids[None, 1:-1], hidden, torch.ones_like(places), places, None)[1][0, 0]
    engine = harness.engine(tmp_path / "model", mtp__layers=1)
    last = Sequence(ids.numpy(), np.arange(len(ids)) == len(ids) - 1)
    torch.testing.assert_close(engine.evaluate(engine.plan([(last,)]))["mtp_loss"], F.cross_entropy(logits, ids[-1]))


def test_stored_layers_in_fp8_are_multiplied_by_their_scales(chats, tmp_path):
    wanted = load_file(file := write_published(tmp_path, "glm4_moe", layers=1) / "model.safetensors")
    stored = {name: x.clone() for name, x in wanted.items()}
    for name in [x for x in wanted if x.endswith("_proj.weight") and "eh_proj" not in x]:
        scales = torch.rand([size // 16 for size in wanted[name].shape]) + 1
        stored |= {name: wanted[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        wanted[name] = stored[name].float() * scales.kron(torch.ones(16, 16))
    save_file(stored, tmp_path / "fp8", {"format": "pt"})
    (tmp_path / "fp8").replace(file)
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    harness.train(tmp_path, chats, tmp_path / "run", steps=1, lr=0.0, moe__bias_rate=0.0, mtp__layers=1)
    torch.testing.assert_close(harness.weights(tmp_path / "run"), wanted)


def extras(name):
    return {"mtp__layers": 2, **({"indexer_weight": 0.5} if name in INDEXED else {})}


def test_a_resumed_run_equals_an_unbroken_one(family, chats, tmp_path):
    options = STEPS | extras("glm5") | {"optim__schedule": "constant", "batch_size": 2}
    harness.train(family("glm5"), chats, tmp_path / "whole", **options)
    for steps in (1, 2):
        harness.train(family("glm5"), chats, tmp_path / "parts", **options | {"steps": steps})
    harness.assert_same_run(tmp_path / "parts", tmp_path / "whole", 1e-6)


def test_both_losses_fall_in_bf16(tmp_path, chats):
    tiny.config("glm5").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    text = tiny.write_rows(tmp_path / "text.jsonl", [{"text": "the sky lifts a red kite " * 4}] * 8)
    options = {"method": "pretrain", "max_length": 32, "steps": 12, "batch_size": 1, "lr": 5e-3, "precision": "bf16"}
    first, *_, last = harness.train(tmp_path, text, tmp_path / "run", **options, **extras("glm5"))
    assert last["mtp_loss"] < 0.8 * first["mtp_loss"]
    assert last["indexer_loss"] < 0.8 * first["indexer_loss"]


TIED = {"tie_word_embeddings": True}
DEEPER = {"model_config": {"num_hidden_layers": 4}}
# (ranks, layout, family, changes to its config, options)
LAYOUTS = {
    "pp+ep": (4, "pp=2 ep=2", "deepseek_v3", {"layers": 1}, {}),
    "tp+pp+ep": (4, "tp=2 pp=2 ep=2", "glm5", {"layers": 1}, {"memory__recompute": "full"}),
    "fsdp": (2, "", "glm5", {"layers": 0}, {"memory__recompute": "selective"}),
    "fsdp, several batches to a gather": (2, "", "glm5", {}, {"memory__batches_per_gather": 2, "micro_tokens": 90}),
    "idle ranks": (4, "pp=2", "glm5", {}, {"batch_size": 1}),
    "replicas+ep": (4, "replicas=2 ep=2", "glm5", {}, {}),
    "tp+cp": (4, "tp=2 cp=2", "glm5", {}, {}),
    "ring+pp": (4, "cp=2 cp_mode=ring pp=2", "glm4_moe", {}, {"optim__name": "muon"}),
    "a tied head": (4, "tp=2 pp=2", "deepseek_v3", TIED, {}),
    "a tied head, fsdp+pp": (4, "pp=2", "glm4_moe", TIED, {}),
    "interleaved": (2, "pp=2 pp_schedule=interleaved", "glm5", {}, DEEPER),
    "zero-bubble": (2, "pp=2 pp_schedule=zero-bubble", "glm5", {}, DEEPER),
    "dualpipev": (4, "pp=2 ep=2 pp_schedule=dualpipev", "deepseek_v3", {}, DEEPER),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_equals_one_process(ranks, published, chats, tmp_path, layout):
    size, words, name, changes, own = LAYOUTS[layout]
    if torch.__version__ < (2, 13) and ("zero-bubble" in words or "dualpipev" in words):
        pytest.skip("needs torch 2.13")
    model, options = published(name, **changes), STEPS | extras(name) | {"data__validation": 2} | own
    harness.train(model, chats, tmp_path / "one", **{key: x for key, x in options.items() if "memory" not in key})
    ranks.run(size, harness.train, model, chats, tmp_path / "many", **options, **harness.parallel(words))
    harness.assert_same_run(tmp_path / "many", tmp_path / "one", 3e-4 if "optim__name" in own else 1e-4)


@pytest.mark.slow
def test_a_pipeline_can_be_evaluated_exported_and_resumed_on_one_process(ranks, cli, family, chats, tmp_path):
    sums = tiny.write_rows(tmp_path / "sums.jsonl", [{"question": "one", "answer": "#### 1"}])
    tasks = [f"perplexity={tiny.write_rows(tmp_path / 'text.jsonl', [{'text': 'nine quiet hills'}])}"]
    options = STEPS | extras("glm5") | {"optim__schedule": "constant", "eval_every": 1}
    options["eval_tasks"] = [*tasks, f"gsm8k={sums}?shots=0,max-new-tokens=2"]
    harness.train(family("glm5"), chats, tmp_path / "one", **options)
    ranks.run(2, harness.train, family("glm5"), chats, tmp_path / "many", **options | {"steps": 1}, parallel__pp=2)
    (checkpoint,) = (tmp_path / "many" / "checkpoints").glob("step-*")
    assert cli("convert", "--model", checkpoint, "--output", tmp_path / "model")[0] == 0
    torch.testing.assert_close(harness.weights(tmp_path), harness.weights(tmp_path / "many"))
    harness.train(family("glm5"), chats, tmp_path / "many", **options)
    harness.assert_same_run(tmp_path / "many", tmp_path / "one")


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"mtp__layers": 1}, "--mtp.layers .* this is a llama"),
        ("deepseek_v3", {"indexer_weight": 1}, "--indexer-weight .* this is a deepseek_v3"),
        ("glm5", {"mtp__weight": 0.3}, "--mtp.weight .* needs --mtp.layers"),
        ("glm5", {"mtp__layers": 1, "method": "dpo"}, "needs --method sft or pretrain"),
        ("glm5", {"indexer_weight": 1, "lora__rank": 2}, "Leave out --lora.rank"),
        ("glm4_moe", {"mtp__layers": 1, "model_config": DYNAMIC}, "RoPE that changes"),
        (
            "glm4_moe",
            {"mtp__layers": 1, "model_config": TIED, **harness.parallel("pp=2 pp_schedule=dualpipev")},
            "tied",
        ),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(family, chats, tmp_path, name, options, message):
    with pytest.raises(SkyliftError, match=message):
        skylift.Trainer(harness.settings(family(name), chats, tmp_path, **options))


def test_half_a_stored_layer_is_refused(chats, tmp_path):
    tensors = load_file(file := write_published(tmp_path, "deepseek_v3", layers=1) / "model.safetensors")
    save_file({name: x.clone() for name, x in tensors.items() if "eh_proj" not in name}, file, {"format": "pt"})
    with pytest.raises(SkyliftError, match=r"lacks 1 of its model's tensors, such as model\.layers\.2\.eh_proj"):
        harness.train(tmp_path, chats, tmp_path / "run", mtp__layers=1)
