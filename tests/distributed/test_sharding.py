"""What each rank reads and holds, which layouts are refused, and models far too large for this machine."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.pipelining import PipelineStage
from torch.testing._internal.distributed.fake_pg import FakeStore

import forests
import harness
import plain
import tiny
from parity.test_export import edit, tensors
from skylift import SkyliftError, devices
from skylift.distributed import env, stage_plan
from skylift.distributed.expert_parallel import TokenDispatcher
from skylift.distributed.join import process_group
from skylift.distributed.mesh import Mesh
from skylift.distributed.world import World
from skylift.engine.build import build_engine
from skylift.engine.model_loader import ModelLoader
from skylift.models.options import ModelOptions
from skylift.models.source import ModelSource
from skylift.models.weights import StoredWeights
from skylift.region import Region


def inspect_rank(model, **options):
    """(numbers read from disk, numbers held, buffers, the gradient norm of a step)."""
    sizes, read = [], StoredWeights.read

    def counted(*arguments):
        sizes.append((tensor := read(*arguments)).numel())
        return tensor

    with pytest.MonkeyPatch.context() as patch, process_group(env.current(), "gloo", 60) as world:
        patch.setattr(StoredWeights, "read", counted)
        engine = harness.engine(model, world=world, **options)
        held = sum(shard.tensor.numel() for shard in engine.shards.local.values())
        buffers = {name: buffer.tolist() for name, buffer in engine.decoder.model.named_buffers()}
        terms = engine.all_reduce(engine.train(engine.plan([(sequence,) for sequence in forests.related(0)]), 0.0))
        return sum(sizes), held, buffers, terms["grad_norm"]


@pytest.mark.parametrize(("name", "words"), [("qwen3_moe", "ep=2"), ("llama", "tp=2"), ("gpt_oss", "pp=2 ep=2")])
def test_a_rank_reads_only_its_own_shards(ranks, tmp_path, name, words):
    model = tiny.save(tmp_path, name, intermediate_size=64)  # which halves into multiples of 16
    whole = sum(x.numel() for x in plain.load(model).parameters())
    for read, held, *_ in ranks.run(4, inspect_rank, model, **harness.parallel(words)):
        assert read == held and held == pytest.approx(whole / 4, rel=0.03)


@pytest.mark.parametrize(("name", "words"), [("qwen2", "tp=2 pp=2"), ("gemma3", "replicas=2 tp=2"), ("gpt2", "pp=2")])
def test_buffers_survive_the_meta_device_and_the_norm_counts_each_weight_once(ranks, family, name, words):
    reference = plain.load(family(name))  # each has a tied head
    plain.backward(reference, harness.listed(forests.related(0)))
    expected = torch.nn.utils.get_total_norm([x.grad for x in reference.parameters()]).item()
    for *_, buffers, norm in ranks.run(4, inspect_rank, family(name), **harness.parallel(words)):
        assert buffers == {key: buffer.tolist() for key, buffer in reference.named_buffers()}
        assert norm == pytest.approx(expected, rel=1e-5)


def in_fp8(weights):
    stored = dict(weights)
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        stored[key] = (weights[key] * 64).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = (1 + torch.rand(*(size // 16 for size in weights[key].shape))) / 96
    return stored


def in_mxfp4(weights):
    stored = dict(weights)
    for key in [key for key in weights if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(key).shape
        stored[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{key}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return stored


SOURCES = {
    "fp8": ("qwen3_moe", in_fp8, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}),
    "mxfp4": ("gpt_oss", in_mxfp4, {"quantization_config": {"quant_method": "mxfp4"}}),
    "a tie that does not hold": ("llama", None, {"tie_word_embeddings": True}),
    "a tie stored twice": ("qwen2", lambda x: x | {"lm_head.weight": x["model.embed_tokens.weight"].clone()}, {}),
    "no prefix": ("gpt2", lambda x: {key.removeprefix("transformer."): value for key, value in x.items()}, {}),
    "an extra layer": ("glm4_moe", lambda x: x | {"model.layers.2.eh_proj.weight": torch.ones(3)}, {}),
}


@pytest.mark.parametrize("case", SOURCES)
@pytest.mark.slow
def test_sharded_loading_and_export_equal_those_of_one_process(ranks, chats, tmp_path, case):
    name, change, fields = SOURCES[case]
    wide = {"intermediate_size": 64} if case == "mxfp4" else {}
    source = edit(tiny.save(tmp_path / "plain", name, **wide), tmp_path / "source", change, **fields)
    harness.train(source, chats, tmp_path / "single", steps=1, lr=0)
    ranks.run(4, harness.train, source, chats, tmp_path / "out", steps=1, lr=0, parallel__tp=2, parallel__pp=2)
    harness.assert_same_run(tmp_path / "out", tmp_path / "single")
    assert len({(tmp_path / run / "model" / "config.json").read_text() for run in ("single", "out")}) == 1


def test_a_multimodal_checkpoint_and_added_layers_load_sharded(ranks, family, chats, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=tiny.config("qwen3_5").to_dict(), vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "source")
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    ranks.run(2, harness.train, tmp_path / "source", chats, tmp_path / "out", steps=1, lr=0)
    torch.testing.assert_close(harness.weights(tmp_path / "out"), tensors(tmp_path / "source"), rtol=0, atol=0)
    options = {"steps": 1, "lr": 0, "model_config": {"num_hidden_layers": 3}}
    harness.train(family("qwen3"), chats, tmp_path / "single", **options)
    ranks.run(2, harness.train, family("qwen3"), chats, tmp_path / "deep", **options)
    harness.assert_same_run(tmp_path / "deep", tmp_path / "single")
    with pytest.raises(SkyliftError, match="but the config asks for"):
        ranks.run(2, harness.train, family("qwen3_moe"), chats, tmp_path / "no", model_config={"num_experts": 6})


def placement(model_config, size, **options):
    config = harness.settings("unused", "unused", micro_tokens=4096, **options)
    with TemporaryDirectory() as empty:
        source = ModelSource(empty, Path(empty), None, model_config, {}, None)
        loader = ModelLoader(ModelOptions.of(config), source, 256, devices.select("cpu"))
    return config, loader.meta_model, (loader, loader.layout(config.parallel, config.memory, size))


@pytest.mark.parametrize(
    ("name", "size", "words", "message"),
    [
        ("llama", 1, "tp=2", "does not divide the 1 process of this job. The nearest possible layouts: --nproc 2;"),
        ("llama", 8, "tp=8", "only 4 attention heads. The nearest possible layouts: --parallel.tp 4; --parallel.tp 2"),
        ("llama", 8, "pp=4 tp=2", "at most 2 stages.*layouts: --parallel.tp 2 --parallel.pp 2;"),
        ("llama", 2, "pp=2 pp_schedule=dualpipev", "at most 2 stages, and this needs 4"),
        ("llama", 2, "pp=2 pp_layers=1,2", "2 numbers that add up to its 2 layers"),
        ("llama", 2, "ep=2", "--parallel.ep 2 cannot be used with this llama model: it has no stack of experts"),
        ("llama", 2, "cp=2 cp_mode=hybrid", "product of two sizes.*--parallel.cp 2 --parallel.cp-mode ulysses"),
        ("qwen3_moe", 6, "ep=4", "--parallel.ep 4 does not divide 6.*--nproc 4; --parallel.ep 3"),
        ("qwen3_moe", 8, "ep=8", "only 4 experts"),
        ("mamba", 2, "cp=2", "--parallel.cp 2 cannot .* layers that carry state"),
        ("bloom", 2, "tp=2", "--parallel.tp 2 cannot .* no tensor-parallel plan"),
        ("mamba", 2, "tp=2", "no tensor-parallel plan"),
        ("bloom", 2, "pp=2", "--parallel.pp 2 cannot .* no pipeline plan"),
        ("llama", 2, "cp_mode=ring", "no effect here: it needs --parallel.cp"),
        ("llama", 2, "pp=2 pp_chunks=3", "no effect here: it needs --parallel.pp-schedule"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest_ones(name, size, words, message):
    if "pp=" in words and not harness.HAS_PIPELINES:
        pytest.skip("pipelines need torch 2.9")
    with pytest.raises(SkyliftError, match=message):
        placement(tiny.config(name), size, **harness.parallel(words))


def test_stages_make_room_for_the_head_and_keep_a_shared_indexer_together():
    def specs(model_config, **options):
        config, meta_model, _ = placement(model_config, 2, parallel__pp=2, **options)
        return [len(layers) for layers in stage_plan.layers(meta_model, config.parallel, False)]

    assert specs(tiny.config("llama", num_hidden_layers=8, vocab_size=1000)) == [6, 2]  # the head is 4 layers' work
    kinds = ["full", "shared", "shared", "full"]
    assert specs(tiny.config("glm5", num_hidden_layers=4, indexer_types=kinds)) == [3, 1]


def test_regions_that_are_narrowed_twice_tile_the_whole():
    whole, rebuilt = torch.arange(60).view(12, 5), torch.zeros(12, 5, dtype=torch.long)
    for fused in ([range(2), range(6, 8)], [range(2, 6), range(8, 12)]):
        part = Region.whole(whole.shape).narrowed(0, fused)
        assert part.take(whole).tolist() == [whole[row].tolist() for span in fused for row in span]
        for shard in (part.narrowed(0, [range(start, start + 3)]) for start in (0, 3, 6)):
            shard.put(rebuilt, shard.take(rebuilt) + shard.take(whole))
    assert torch.equal(rebuilt, whole)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, (0, 1, 0, "127.0.0.1", True)),  # a batch script, without srun
        (
            {"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "11", "SLURM_LOCALID": "3"}
            | {"SLURM_STEP_NODELIST": "rack[2,4]-gpu[07-09],login"},
            (11, 16, 3, "rack2-gpu07", False),
        ),
        ({"VC_WORKER_HOSTS": "w0.job,w1.job", "MA_NUM_HOSTS": "2", "VC_TASK_INDEX": "1"}, (1, 2, 0, "w0.job", True)),
        ({"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "head"}, (5, 8, 1, "head", False)),
    ],
)
def test_a_place_is_read_from_each_schedulers_variables(variables, expected):
    here = env.current(variables)
    assert (here.rank, here.size, here.local_rank, here.address, here.whole_machine) == expected


_QWEN = {"vocab_size": 151936, "head_dim": 128, "tie_word_embeddings": False}
QWEN3_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, **_QWEN}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
QWEN3_30B = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48, "num_experts": 128, **_QWEN}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts_per_tok": 8}
_MLA = 7168 * 1536 + 1536 + 7168 * 576 + 512  # the narrow projections of latent attention, and their norms
_V3_WIDE = 1536 * 128 * 192 + 512 * 128 * 256 + 128 * 128 * 7168 + 3 * 7168 * 2048  # its heads, and the shared expert
LARGE = {
    # name: (type, config, weights, ranks, rank, layout, weights on that rank)
    "Qwen3-32B": (
        *("qwen3", QWEN3_32B, 32_762_123_264, 64, 37, "tp=8"),
        (32_762_123_264 - (norms := 64 * (2 * 5120 + 256) + 5120)) // 64 + norms // 8,
    ),
    "Qwen3-30B-A3B": ("qwen3_moe", QWEN3_30B, 30_532_122_624, 32, 9, "ep=8", 30_532_122_624 // 32),
    "DeepSeek-V3": (
        *("deepseek_v3", {}, 671_026_404_352, 512, 200, "pp=8 tp=2 ep=32 pp_layers=8,8,8,8,8,8,8,5"),
        8 * (256 * 3 * 7168 * 2048 // 64 + _V3_WIDE // 64 + (_MLA + 2 * 7168 + 256 * 7168) // 32),
    ),
}


def run_faked(name):
    """(weights, those stored on the rank, those with a gradient, the sum over all ranks by the layout's arithmetic)."""
    kind, fields, _, size, rank, words, _ = LARGE[name]
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    config, meta_model, (loader, layout) = placement(
        transformers.AutoConfig.for_model(kind, **fields), size, precision="bf16", **harness.parallel(words)
    )
    weights, mesh = (
        sum(x.numel() for x in meta_model.parameters()),
        Mesh(World(rank, size), layout, torch.device("cpu")),
    )

    def even_loads(dispatch, owners):
        experts = dispatch._shares[-1].stop
        return np.full((mesh.ep.size, 1, experts), len(owners[0]) // experts)

    faking = FakeTensorMode(allow_non_fake_inputs=True)
    with faking:
        decoder, sharded = loader.parallelized(
            type(meta_model)(meta_model.config), mesh, config.parallel, config.memory
        )
        engine = harness.next_token(build_engine(config, decoder, sharded, devices.select("cpu")))
    step = engine.plan([(x,) for x in forests.unrelated(0, [256] * mesh.layout.shards * mesh.layout.pp)])
    with pytest.MonkeyPatch.context() as patch, faking:
        patch.setattr(TokenDispatcher, "loads", even_loads)
        # torch's stages vote on how to learn their shapes, and nobody answers in a fake group.
        patch.setattr(PipelineStage, "_warmup_backward_result", lambda *_, **__: torch.tensor([1]), raising=False)
        engine.accumulate(step)
    held = engine.shards.local.values()
    assert all(shard.tensor.shape == shard.region.size for shard in held)
    specs = Counter(engine.shards.specs.values())
    stored = sum(n * mesh.layout.region(spec, x).numel() for spec, n in specs.items() for x in mesh.layout.owners(spec))
    return weights, sum(x.tensor.numel() for x in held), sum(x.grad.numel() for x in held), stored


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="this torch has no collectives on fake tensors")
@pytest.mark.parametrize("name", harness.mostly_slow(LARGE, quick=[]))
def test_large_models_shard_and_run_on_fake_ranks(ranks, name):
    weights, own = LARGE[name][2], LARGE[name][-1]
    assert ranks.run(1, run_faked, name) == [(weights, own, own, weights)]
