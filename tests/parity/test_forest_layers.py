"""Prefix trees through recurrent layers and sparse attention, against plain transformers on one sample at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import forests
import harness
import plain
import tiny
from skylift.data.batching.tree import PrefixSharing
from skylift.distributed import env
from skylift.distributed.join import process_group
from skylift.ops import sparse_attention

RECURRENT = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "kimi_linear", "mamba2", "lfm2", "lfm2_moe"]
SPARSE = ["glm5", "deepseek_v32", "glm5_shared"]


class ShareEverything(PrefixSharing):
    def pays(self, length, *_):
        return length > 0


def deep_tree():
    """Four levels. Inner segments of 1 and 2 tokens are shorter than a convolution, and others longer than a chunk."""
    generator = np.random.default_rng(0)

    def branch(path, first, length):
        return [*path, first, *generator.integers(2, 256, length - 1)]

    root = branch([], 2, 70)
    short, long = branch(root, 3, 1), branch(root, 4, 67)
    shorter = branch(short, 5, 2)
    paths = [branch(shorter, 6, 1), branch(shorter, 7, 40), branch(short, 8, 3), branch(long, 9, 2)]
    return [forests.marked(generator, x) for x in [*paths, branch(long, 10, 17), long, branch([], 11, 2)]]


def assert_a_step_on_the_tree_equals_transformers(engine, reference):
    engine.budget = replace(engine.budget, sharing=ShareEverything(0.0))
    step = engine.plan([(sequence,) for sequence in deep_tree()])
    (batch,) = step.batches
    assert [len(x) for x in batch.forest.lineage(3)] == [70, 1, 2, 1]
    expected = plain.backward(reference, harness.listed(deep_tree()))
    engine.decoder.model.zero_grad()
    assert engine.accumulate(step)["loss"].item() == pytest.approx(expected, rel=1e-5)
    plain.assert_same_gradients(engine.decoder.model, reference)


@pytest.mark.parametrize("name", RECURRENT + SPARSE)
def test_a_deep_tree_equals_one_sample_at_a_time(family, name):
    engine = harness.engine(family(name))
    if name in tiny.UNPACKED_HERE:
        assert engine.decoder.no_packing_reason
    else:
        assert_a_step_on_the_tree_equals_transformers(engine, plain.load(family(name)))


def step_on_a_rank(folders, options):
    """Each shard's gradient against its part of plain transformers'."""
    with process_group(env.current(), "gloo", 60) as world:
        for folder in folders:
            engine, reference = harness.engine(folder, world=world, **options), plain.load(folder)
            engine.budget = replace(engine.budget, sharing=ShareEverything(0.0))
            expected, tree = plain.backward(reference, harness.listed(deep_tree())), tuple(deep_tree())
            engine.reduce_gradients(metrics := engine.accumulate(engine.plan([tree], keep_together=True)))
            assert engine.all_reduce(metrics)["loss"] == pytest.approx(expected, rel=1e-5), folder
            wanted = {name: x.grad for name, x in reference.named_parameters() if x.grad is not None}
            floor = 1e-7 * torch.nn.utils.get_total_norm(wanted.values())
            for shard in (x for x in engine.shards.local.values() if x.key in wanted):
                error = shard.grad - shard.region.take(wanted[shard.key])
                assert error.norm() <= 1e-4 * wanted[shard.key].norm() + floor, (folder, shard.key)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["", "tp=2", "pp=2", "ep=2", "cp=2", "cp=2 cp_mode=ring"])
def test_the_same_holds_on_each_parallel_axis(ranks, family, words):
    names = [name for name in RECURRENT + SPARSE if name not in tiny.UNPACKED_HERE]
    names = [x for x in names if "ep" not in words or hasattr(tiny.config(x), "num_experts_per_tok")]
    names = [x for x in names if "pp" not in words or x != "glm5_shared"]  # whose two layers must stay together
    ranks.run(2, step_on_a_rank, list(map(family, names)), harness.parallel(words))


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "mamba2"])
def test_the_tiny_models_remember_long_enough_for_a_leak_to_show(tmp_path, name):
    no_attention = {} if name == "mamba2" else {"layer_types": ["linear_attention"] * 2}
    model = plain.load(tiny.save(tmp_path, name, **no_attention))
    ids = torch.from_numpy(deep_tree()[4].tokens).long().repeat(2, 1)
    ids[1, :5] += 1
    last = model(ids, use_cache=False).logits[:, -1]
    assert (last[0] - last[1]).norm() > 2e-3 * last[0].norm()


@pytest.mark.parametrize("top_k", [100, 154, 2048], ids=["some see all", "just all", "all"])
def test_an_indexer_that_picks_most_or_all_tokens(tmp_path, monkeypatch, top_k):
    calls, attend = [], sparse_attention.attend
    monkeypatch.setattr(sparse_attention, "attend", lambda *x: calls.append(1) or attend(*x))
    folder = tiny.save(tmp_path, "glm5_shared", index_topk=top_k)
    assert_a_step_on_the_tree_equals_transformers(harness.engine(folder), plain.load(folder))
    assert bool(calls) == (top_k == 100)


@pytest.mark.parametrize("name", harness.mostly_slow(["qwen3_5", "kimi_linear", "glm5_shared"], quick=["glm5_shared"]))
def test_an_adapter_on_every_layer_equals_pefts(family, chats, tmp_path, name):
    import peft

    harness.train(family(name), chats, tmp_path, lora__rank=2, steps=1, lr=0.1)
    reference = peft.PeftModel.from_pretrained(plain.load(family(name)), tmp_path / "model", is_trainable=True)
    engine = harness.engine(tmp_path / "model", lora__rank=2)
    assert_a_step_on_the_tree_equals_transformers(engine, reference.get_base_model().eval())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "glm5_shared"])
def test_compiled_blocks_take_any_forest_without_compiling_again(family, name):
    torch.compiler.reset()
    engine, counts = harness.engine(family(name), compile=True), torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for seed in range(2):
            engine.accumulate(engine.plan([(sequence,) for sequence in forests.related(seed)]))
        graphs = counts["unique_graphs"]
        assert_a_step_on_the_tree_equals_transformers(engine, plain.load(family(name)))
    assert graphs > before
    assert counts["unique_graphs"] == graphs or torch.__version__ < (2, 13)


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "mamba2", "glm5"])
def test_bf16_stays_close_to_fp32(family, name):
    engine, reference = harness.engine(family(name), precision="bf16"), plain.load(family(name))
    loss = engine.accumulate(engine.plan([(sequence,) for sequence in deep_tree()]))["loss"].item()
    assert loss == pytest.approx(plain.backward(reference, harness.listed(deep_tree())), rel=5e-3)
    pairs = zip(engine.decoder.model.parameters(), reference.parameters(), strict=True)
    ours, theirs = zip(*((x.grad.flatten(), y.grad.flatten()) for x, y in pairs if y.grad is not None), strict=True)
    assert torch.cosine_similarity(torch.cat(ours), torch.cat(theirs), dim=0) > 0.95
