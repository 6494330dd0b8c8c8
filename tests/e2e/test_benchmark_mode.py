"""The benchmark mode, against plain transformers with MindSpeed-LLM's rule for the routers written out by hand."""

import random

import pytest
import torch

import harness
import plain
import skylift
import tiny
from skylift import SkyliftError

TEXTS = [tiny.words(random.Random(seed), 3, 12) for seed in range(20)]
WINDOW, PIECE = 23, 9  # The pieces are uneven, and none ends where the experts' turns do.
RUN = {"method": "pretrain", "max_length": WINDOW, "steps": 2, "batch_size": 3, "lr": 1e-2, "optim__eps": 1e-8}
RUN |= {"optim__schedule": "constant", "data__fix_sub_seq_length": PIECE, "micro_tokens": 20}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("text") / "text.jsonl", [{"text": text} for text in TEXTS])


def in_turn(_, __, output):
    logits, weights, chosen = output
    turn, all_experts, all_weights = 0, [], []
    for own_experts, own_weights in zip(chosen.tolist(), weights, strict=True):
        given = dict(zip(own_experts, own_weights, strict=True))
        all_experts.append([(turn + slot) % logits.shape[-1] for slot in range(len(own_experts))])
        all_weights.append(torch.stack([given.get(expert, torch.zeros(())) for expert in all_experts[-1]]))
        turn += len(own_experts)
    return logits, torch.stack(all_weights), torch.tensor(all_experts)


def reference(folder, fix_router=True):
    model = plain.load(folder)
    for layer in (x for x in model.modules() if fix_router and hasattr(x, "experts")):
        (layer.gate if hasattr(layer, "gate") else layer.router).register_forward_hook(in_turn)
    return model


def assert_trains_like(model, lines):
    tokens = [token for ids in tiny.tokenizer()(TEXTS)["input_ids"] for token in [*ids, tiny.END_OF_TEXT]]
    windows = [tokens[start : start + WINDOW] for start in range(0, 6 * WINDOW, WINDOW)]
    pieces = [(ids, [False] + [True] * (len(ids) - 1)) for x in windows for ids in (x[:9], x[9:18], x[18:])]
    losses, norms = plain.fit(model, [pieces[:9], pieces[9:]], lr=1e-2)
    assert harness.column(lines, "loss") == pytest.approx(losses, rel=2e-5)
    assert harness.column(lines, "grad_norm") == pytest.approx(norms, rel=2e-4)


@pytest.mark.parametrize(
    "name", harness.mostly_slow(["qwen3_moe", "glm4_moe", "glm5", "qwen3_next", "gpt_oss"], ["glm5"])
)
def test_fixed_routers_give_the_gradients_of_plain_transformers(name, family, chats):
    balancing = {"moe__bias_rate": 0} if "glm" in name else {"moe__aux_weight": 0}
    engine, loader = harness.engine_for(family(name), chats, moe__fix_router=True, **balancing)
    samples, model = loader._order.samples(0, 3), reference(family(name))
    engine.accumulate(engine.plan(samples))
    plain.backward(model, [sequence for sample in samples for sequence in harness.listed(sample)])
    plain.assert_same_gradients(engine.decoder.model, model)


def test_every_expert_gets_the_same_load(family, text, tmp_path):
    loads = []

    def watch(run, _):
        for layer in (x for x in run.trainer.model.modules() if run.step == 1 and hasattr(x, "experts")):
            layer.experts.register_forward_pre_hook(lambda _, given: loads.append(given[1].flatten().bincount()))

    options = RUN | {"max_length": 16, "data__fix_sub_seq_length": 8, "moe__fix_router": True}
    skylift.train(harness.settings(family("qwen3_moe"), text, tmp_path, **options), callbacks=watch)
    assert loads
    assert all(len(load) == 4 and load.min() == load.max() for load in loads)


LAYOUTS = {
    "alone": (1, "", {}),
    "tp+ep": (2, "tp=2 ep=2", {"memory__recompute": "selective"}),
    "pp": (2, "pp=2", {"memory__recompute": "full"}),
    "pp, selective": (2, "pp=2", {"memory__recompute": "selective"}),
    "ring+ep": (2, "cp=2 cp_mode=ring ep=2", {}),
    "ulysses+tp": (4, "cp=2 tp=2", {}),
    "fsdp": (2, "", {"memory__batches_per_gather": 2, "memory__recompute": "full"}),
}


@pytest.mark.parametrize("layout", harness.mostly_slow(LAYOUTS, quick=["alone", "tp+ep", "pp"]))
def test_a_benchmark_trains_like_plain_transformers_on_any_layout(layout, family, text, ranks, tmp_path):
    size, words, options = LAYOUTS[layout]
    options = RUN | options | harness.parallel(words) | {"moe__fix_router": True, "moe__aux_weight": 0}
    if size == 1:
        harness.train(family("qwen3_moe"), text, tmp_path, **options)
    else:
        ranks.run(size, harness.train, family("qwen3_moe"), text, tmp_path, **options)
    assert_trains_like(reference(family("qwen3_moe")), harness.metrics(tmp_path))


def test_a_benchmark_says_so_saves_nothing_and_is_measured_anew(llama, text, tmp_path, capsys):
    for _ in range(2):
        config = harness.settings(llama, text, tmp_path, **RUN, checkpoint__every=1)
        assert skylift.train(config) == tmp_path
        assert "this is a benchmark" in capsys.readouterr().err
        assert_trains_like(reference(llama, fix_router=False), harness.metrics(tmp_path))
        assert [file.name for file in tmp_path.iterdir() if file.name in ("model", "checkpoints", "exports")] == []


def test_a_trainer_with_fixed_routers_exports_nothing(family, tmp_path):
    trainer = skylift.Trainer.from_pretrained(family("qwen3_moe"), precision="fp32", moe={"fix_router": True})
    with pytest.raises(SkyliftError, match="a benchmark exports nothing"):
        trainer.save_pretrained(tmp_path / "model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moe__fix_router": True}, "has no experts"),
        ({"moe__fix_router": True, "method": "grpo"}, "--moe.fix-router has no effect here: it needs --method"),
        ({"moe__fix_router": True, "checkpoint__export_every": 1}, "--checkpoint.export-every has no effect"),
        ({"moe__fix_router": True, "quant__export": "int8"}, "--quant.export has no effect"),
        ({"data__fix_sub_seq_length": 8}, "needs --method pretrain"),
        (RUN | {"data__cross_document_attention": True}, "is overruled"),
    ],
)
def test_what_a_benchmark_cannot_do_is_refused(options, message, llama, chats, tmp_path):
    with pytest.raises(SkyliftError, match=message):
        harness.train(llama, chats, tmp_path / "run", **options)
