"""Every layout against one process, which other tests compare with plain transformers."""

import json
import random
from itertools import product

import pytest
import torch

import harness
import tiny

# A large rate, so that a wrong update shows; an epsilon at which Adam does not blow rounding up into a whole step.
STEPS = {"steps": 3, "batch_size": 6, "lr": 1e-2, "optim__eps": 1e-4, "optim__weight_decay": 0.1, "micro_tokens": 260}
# Neither the heads, the key heads, the experts, the layers nor the vocabulary divide by 2 or 4.
ODD = {"num_hidden_layers": 5, "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 273}
MODELS = {
    "dense": ("qwen3", {**ODD, "tie_word_embeddings": True, "attention_bias": True}),
    "moe": ("qwen3_moe", {**ODD, "num_experts": 5, "mlp_only_layers": [0]}),
}
VARIANTS = {"grouped mamba2": ("mamba2", {"n_groups": 2}), "unpacked": ("qwen3_5", {"hidden_act": "gelu"})}
# With a layer for each of four stages.
VARIANTS |= {f"deep {name}": (name, {"num_hidden_layers": 4}) for name in ("mamba2", "glm5")}
VARIANTS |= {
    f"deep {name}": (name, {"num_hidden_layers": 4, "layer_types": [kind, "full_attention"] * 2})
    for name, kind in [("qwen3_5", "linear_attention"), ("kimi_linear", "linear_attention"), ("lfm2", "conv")]
}
# name: (ranks, options)
ALONE = {
    "fsdp": (2, ""),
    "replicas": (2, "replicas=2"),
    "hybrid": (4, "replicas=2"),
    "tp": (2, "tp=2"),
    "tp beyond the key heads": (4, "tp=4"),
    "ulysses": (2, "cp=2"),
    "ring": (3, "cp=3 cp_mode=ring"),
    "ring and ulysses": (4, "cp=4 cp_mode=hybrid"),
    "1f1b": (3, "pp=3"),
    "uneven stages": (2, "pp=2 pp_layers=1,4"),
    "interleaved": (2, "pp=2 pp_schedule=interleaved"),
    "zero-bubble": (2, "pp=2 pp_schedule=zero-bubble"),
    "dualpipev": (2, "pp=2 pp_schedule=dualpipev"),
    "ep": (2, "ep=2"),
}
TOGETHER = {
    "fsdp+tp": (4, "tp=2"),
    "fsdp+pp": (4, "pp=2"),
    "fsdp+zero-bubble": (4, "pp=2 pp_schedule=zero-bubble"),
    "fsdp+cp": (4, "cp=2 cp_mode=ring"),
    "fsdp+ep": (4, "ep=2"),
    "replicas+tp": (4, "replicas=2 tp=2"),
    "replicas+pp": (4, "replicas=2 pp=2 pp_schedule=interleaved"),
    "replicas+cp": (4, "replicas=2 cp=2"),
    "replicas+ep": (4, "replicas=2 ep=2"),
    "tp+pp": (4, "tp=2 pp=2 pp_schedule=dualpipev"),
    "tp+cp": (4, "tp=2 cp=2"),
    "tp+ep": (2, "tp=2 ep=2"),
    "pp+cp": (4, "pp=2 cp=2 cp_mode=ring pp_schedule=zero-bubble"),
    "pp+ep": (4, "pp=2 ep=2 pp_schedule=dualpipev"),
    "cp+ep": (2, "cp=2 ep=2"),
    "fsdp+tp+pp": (8, "tp=2 pp=2"),
    "tp+pp+cp+ep": (8, "tp=2 pp=2 cp=2 ep=4 cp_mode=ring"),
}
LAYOUTS = ALONE | TOGETHER
QUICK = {
    ("1f1b", "dense", "sft"),
    ("fsdp+ep", "moe", "dpo"),
    ("tp+pp", "dense", "sft"),
}


def rows(*axes, quick=()):
    """Every combination that can exist. Those not in `quick` are left to `make test-slow`."""
    return [
        pytest.param(*row, marks=() if row in quick else pytest.mark.slow, id="-".join(row))
        for row in product(*axes)
        if not ("dense" in row and "ep=" in LAYOUTS[row[0]][1])
    ]


def with_system_prompts(rows):
    generator = random.Random(0)
    prompts = [tiny.words(generator, 6, 9) for _ in range(2)]
    return [
        {**row, "prompt": [{"role": "system", "content": generator.choice(prompts)}, *row["prompt"]]} for row in rows
    ]


@pytest.fixture(scope="module")
def compare(ranks, family, tmp_path_factory):
    folder, models, singles = tmp_path_factory.mktemp("layouts"), {}, {}
    pairs = with_system_prompts(tiny.pair_rows(18))
    labelled = [{"prompt": x["prompt"], "completion": x["chosen"], "label": n % 3 > 0} for n, x in enumerate(pairs)]
    text = [{"text": tiny.words(random.Random(seed), 3, 40)} for seed in range(30)]
    kinds = {"pairs": pairs, "labelled": labelled, "text": text}
    files = {name: tiny.write_rows(folder / f"{name}.jsonl", rows) for name, rows in kinds.items()}

    def model_folder(model):
        if (recipe := (MODELS | VARIANTS).get(model)) and model not in models:
            models[model] = tiny.save(folder / model, recipe[0], **recipe[1])
        return models.get(model) or (family(model) if isinstance(model, str) else model)

    def call(layout, model, data="pairs", tolerance=1e-4, on_ranks=None, **options):
        size, words = LAYOUTS.get(layout, layout)
        if torch.__version__ < (2, 13):  # which these need
            words = words.replace("zero-bubble", "interleaved").replace("dualpipev", "interleaved")
        model, options, output = model_folder(model), STEPS | options, tmp_path_factory.mktemp("run")
        key = json.dumps([str(model), data, options], default=str)
        if key not in singles:
            harness.train(model, files[data], single := tmp_path_factory.mktemp("single"), **options)
            singles[key] = single
        ranks.run(
            size, harness.train, model, files[data], output, **options, **harness.parallel(words), **on_ranks or {}
        )
        harness.assert_same_run(output, singles[key], tolerance)
        return output

    call.files, call.model = files, model_folder
    return call


@pytest.mark.parametrize(("layout", "model", "method"), rows(LAYOUTS, MODELS, ["sft", "dpo"], quick=QUICK))
def test_a_layout_equals_one_process(compare, layout, model, method):
    lines = harness.metrics(compare(layout, model, method=method, data__validation=3, eval_every=2))
    assert sum(harness.column(lines, "computed_tokens")) <= sum(harness.column(lines, "tokens")) + 3 * 8 * 4
    if method == "dpo":
        assert all(line["computed_tokens"] < 0.8 * line["tokens"] for line in lines)  # prefixes stay shared


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "model"),
    rows(["fsdp", "tp", "ep", "tp+ep", "tp+pp", "fsdp+zero-bubble", "tp+pp+cp+ep"], MODELS),
)
def test_lora_composes(compare, layout, model):
    compare(layout, model, lora__rank=3, method="dpo")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"lora__targets": ["embed_tokens", "lm_head", "o_proj"]}, {"lora__full": ["lm_head", "embed_tokens"]}],
    ids=["adapted", "whole"],
)
@pytest.mark.parametrize("layout", ["tp+pp", "fsdp+tp"])
def test_lora_reaches_a_tied_embedding_and_head(compare, layout, options):
    compare(layout, "dense", lora__rank=2, **options)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2], ids=["merged", "continued"])
def test_a_stored_adapter_is_a_valid_model(compare, rank):
    adapter = compare("fsdp", "moe", lora__rank=2, lora__full="lm_head") / "model"
    compare("tp+ep", adapter, lora__rank=rank)


@pytest.mark.parametrize(
    ("layout", "model"),
    rows(["fsdp", "hybrid", "fsdp+tp", "fsdp+ep", "fsdp+tp+pp"], MODELS),
)
def test_muon_on_shards_equals_muon_on_whole_matrices(compare, layout, model):
    compare(layout, model, optim__name="muon", tolerance=3e-4)


METHODS = {
    "reward": {"method": "reward"},
    "verdicts": {"method": "reward", "data": "labelled", "lora__rank": 2},
    "kto": {"method": "dpo", "data": "labelled"},
    "orpo": {"method": "dpo", "dpo__loss": "orpo"},
    "pretrain": {"method": "pretrain", "data": "text", "max_length": 61},
}


@pytest.mark.parametrize(
    ("layout", "method"),
    rows(["fsdp+pp", "tp+cp"], METHODS, quick={("fsdp+pp", "kto")}),
)
def test_every_method_scales_out(compare, layout, method):
    compare(layout, "dense", **METHODS[method])


MIXTURES = {"qwen3_moe", "qwen3_next", "glm4_moe", "glm5", "deepseek_v3", "gpt_oss", "mixtral"}
MIXTURES |= {"qwen3_5_moe", "kimi_linear", "minimax_m2", "lfm2_moe", "deepseek_v32"}


@pytest.mark.parametrize(
    "name",
    harness.mostly_slow(
        [*tiny.FAMILIES, "mistral", "cohere", "granite", "phi", "mixtral"],
        quick=["gpt_oss"],
    ),
)
def test_every_family_has_a_tensor_and_a_pipeline_plan(compare, name):
    compare((4, "tp=2 pp=2" + " ep=2" * (name in MIXTURES)), name, method="dpo", steps=2, batch_size=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_context_parallelism_keeps_windows_caps_sinks_latent_heads_and_states(compare, name):
    compare("ring and ulysses", name, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "model", "options"),
    [
        ("ring", "qwen3_5", {}),  # Neither its heads nor its key heads divide by 3.
        ("ring", "lfm2", {}),
        ("tp+cp", "kimi_linear", {"lora__rank": 2}),
        ("tp+cp", "glm5_shared", {"lora__rank": 2, "memory__recompute": "full"}),
        ("fsdp+zero-bubble", "deep qwen3_5", {}),
        ("zero-bubble", "deep kimi_linear", {}),
        ("dualpipev", "deep mamba2", {}),
        ("zero-bubble", "deep lfm2", {}),
        ("zero-bubble", "deep glm5", {}),  # The gradient of its kv_b_proj comes out transposed.
        ("dualpipev", "deep glm5", {"lora__rank": 2}),
        ("tp", "grouped mamba2", {}),
        ("tp beyond the key heads", "minimax_m2", {}),
        ((4, "tp=2 pp=2"), "unpacked", {}),
        ("fsdp", "qwen3_5", {"micro_tokens": 100}),
        ("fsdp", "glm5_shared", {"micro_tokens": 100}),
    ],
)
def test_states_and_indexers_compose(compare, layout, model, options):
    together = {"memory__batches_per_gather": 2} if "micro_tokens" in options else {}
    compare(layout, model, method="dpo", steps=2, on_ranks=together, **options)


@pytest.mark.parametrize("name", harness.mostly_slow(tiny.STRANGERS, quick=["bloom", "dynamic_rope"]))
def test_any_family_can_be_sharded(compare, name):
    compare("fsdp", name, steps=2, batch_size=3, max_length=256)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "model"), [((4, "ep=4"), "deepseek_v3"), ((4, "pp=2 ep=2"), "moe"), ((3, ""), "qwen3_5")]
)
def test_a_rank_or_an_expert_without_tokens_hangs_nobody(compare, tmp_path, layout, model):
    lines = harness.metrics(compare(layout, model, batch_size=1))
    assert all(line["computed_tokens"] - line["tokens"] <= 3 for line in lines)  # an idle rank computes one token


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "moe", "dense"])
def test_random_weights_do_not_depend_on_the_layout(compare, tmp_path, name):
    kind, changes = MODELS.get(name, (name, {}))
    tiny.config(kind, **changes).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    compare("tp+pp" if name != "gpt2" else "fsdp+tp", tmp_path, **METHODS["pretrain"], seed=5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora__rank": 2}, {"method": "reward"}])
def test_bf16_stays_near_one_process(compare, options):
    compare((4, "tp=2 ep=2"), "moe", precision="bf16", tolerance=5e-2, lr=1e-3, **options)
