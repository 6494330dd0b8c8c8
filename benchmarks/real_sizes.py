"""One rank of a recipe's job, at the model's real size and the recipe's layout, takes a step on fake tensors.

python benchmarks/real_sizes.py [RECIPE ...]

The process group is fake too, and the experts are evenly loaded. The step has enough micro-batches to fill a pipeline,
each one sample of full length. Its peak is the most bytes that live tensors had, with no allocator's waste.

An RL recipe's generator takes the trainer's weights, prefills prompts of text that leave it `rl.max_new_tokens`, and
decodes with its KV cache at full length. It runs beside the trainer, so the two peaks are added.
"""

import argparse
import re
import tempfile
import time
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.pipelining import PipelineStage
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import skylift
from skylift import devices
from skylift.config import yaml_file
from skylift.config.values import build
from skylift.devices.cpu import Cpu
from skylift.distributed import inference
from skylift.distributed.collectives import Axis
from skylift.distributed.expert_parallel import TokenDispatcher
from skylift.distributed.mesh import Mesh
from skylift.distributed.tensor_parallel import VocabParallelEmbedding
from skylift.distributed.world import World
from skylift.engine import fit, resolve
from skylift.engine.base import Objective
from skylift.engine.build import build_engine
from skylift.engine.model_loader import ModelLoader
from skylift.engine.peak_memory import PeakMemory
from skylift.models import load, low_precision, structure
from skylift.models.model_with_adapter import ModelWithAdapter, cast_weights
from skylift.models.options import ModelOptions
from skylift.models.source import ModelSource
from skylift.ops import linear_attention, sparse_attention
from skylift.ops.packed import IntegerFormat
from skylift.ops.sparse_attention import chunks
from skylift.sampling import gumbel
from skylift.sampling.base import Request, SamplingParams
from skylift.sampling.sharded import ShardedSampler
from skylift.types import Sequence

FOLDER = Path(__file__).resolve().parents[1] / "examples" / "recipes"
_KIMI = {"vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64, "n_routed_experts": 384}
_KIMI |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "model_type": "deepseek_v3"}
_KIMI |= {"quantization_config": {"quant_method": "compressed-tensors"}}
_QWEN_VL = {
    "text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
}
_QWEN_VL |= {"vision_config": {"hidden_size": 1280, "intermediate_size": 3456, "out_hidden_size": 8192}}
# recipe: (model type, how its config differs from transformers' defaults, which are of those sizes)
MODELS = {
    "sft-qwen3.5-35b-a3b-16k": ("qwen3_5_moe", {}),
    "pretrain-glm5-744b-4k": ("glm_moe_dsa", {}),
    "sft-kimi-k2.5-lora-1000b-8k": ("kimi_k25", {"text_config": _KIMI, "tie_word_embeddings": False}),
    "dapo-qwen2.5-vl-72b-4k": ("qwen2_5_vl", _QWEN_VL),
}


class LiveBytes(TorchDispatchMode):
    """FSDP resizes storages behind the dispatcher's back, so the sum is taken anew whenever a large tensor is made."""

    def __init__(self, tensors):
        super().__init__()
        self.peak, self._storages = 0, weakref.WeakSet(x.untyped_storage() for x in tensors)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # A DTensor's op comes back on its local tensor.
        result = op(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage not in self._storages:
                self._storages.add(storage)
                if storage.nbytes() >= 2**26:
                    self.peak = max(self.peak, sum(x.nbytes() for x in self._storages))
        return result


def kimis_format(name):
    """Only its routed experts are in integers: 4 bits, in symmetric groups of 32."""
    return (
        IntegerFormat(4, (2048 if "down" in name else 7168) // 32, torch.bfloat16, False)
        if ".experts." in name
        else None
    )


def fake_model(loader, faking, frozen=False):
    options, made = loader.options, {}
    model = load.build_meta_model(type(loader.meta_model), loader.source.config, options.base_dtype)
    model = ModelWithAdapter(options, loader.source, loader.stored, model).model
    low_precision.shrink_base(model, options, kimis_format)
    if frozen:
        cast_weights(model, options.dtype)
    for module in model.modules():
        for name, x in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            with faking:
                fake = torch.empty(x.shape, dtype=x.dtype)
            is_weight = isinstance(x, torch.nn.Parameter)
            setattr(module, name, made.setdefault(x, torch.nn.Parameter(fake, x.requires_grad) if is_weight else fake))
    return model


def rollout_peak(config, loader, engine, reserved, faking):
    world, tp, options = engine.mesh.world, config.rl.tp, config.rl
    axis, model = Axis(world.group(world.runs_of(tp)), tp, world.rank % tp), fake_model(loader, faking, frozen=True)
    with faking:
        sharded = inference.shard_for_generation(loader._decoder(model, loader._capabilities, config.memory), axis)
    structure.language_model(model).set_input_embeddings(VocabParallelEmbedding(model.get_input_embeddings(), axis))
    group = mock.Mock(size=tp, rank=0, all_gather_object=lambda value: [value])
    sampler = ShardedSampler(sharded, group, None, None, engine.device, loader.options.dtype)
    sampler.reserved_bytes, sampler.max_batch_size = reserved, 256
    shape = config.batch_size * tp // world.size, config.max_length - options.max_new_tokens
    prompts = np.random.default_rng(0).integers(2, 1000, shape).tolist()

    def extend(completions, *_):
        """The first token stands for all but the last."""
        for x in completions:
            x.tokens += [1] * (1 if x.tokens else options.max_new_tokens - 1)

    with mock.patch.object(gumbel, "extend", extend), faking, LiveBytes(sharded.tensors.values()) as live:
        sampler.load((name, sampler.own_part(name, x)) for name, x in engine.unsharded_weights())
        sampler.generate([Request(x, list(range(8)), options.max_new_tokens) for x in prompts], SamplingParams())
    return live.peak


def step(recipe, stage, folder):
    text, (kind, fields) = (FOLDER / f"{recipe}.yaml").read_text(), MODELS[recipe]
    ranks, gigabytes = map(int, re.search(r"For (\d+) devices of (\d+) GB", text).groups())
    config = build(yaml_file.load(FOLDER / f"{recipe}.yaml") | {"precision": "bf16", "compile": False})
    config = config.updated({"lora.alpha": 2 * config.lora.rank} if config.lora.rank else {})
    rank = range(ranks)[stage]
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    source = ModelSource(folder, Path(folder), None, transformers.AutoConfig.for_model(kind, **fields), {}, None)
    device, options = devices.select("cpu"), ModelOptions.of(config)
    loader = ModelLoader(options, source, config.max_length, device)
    config = config.updated(resolve.for_meta_model(config, loader, device, True))
    mesh = Mesh(World(rank, ranks), loader.layout(config.parallel, config.memory, ranks), torch.device("cpu"))
    generates = bool(config.rl.reward)
    peak = PeakMemory(
        resolve.workload_of(config, False, config.max_length, False, generates, False), loader.meta_model, False, False
    )
    with (
        mock.patch.object(fit, "available_bytes", lambda *_: [gigabytes * 2**30] * 2),
        mock.patch.multiple(
            Cpu, overcommits=False, is_host=False, saturation_tokens=8192, total_bytes=lambda _: gigabytes * 2**30
        ),
        mock.patch.object(World, "propagate_errors", mock.MagicMock()),
    ):
        reserved = resolve.background_cache_bytes(config, device)
        plan = fit.choose_memory(peak, device, mesh, reserved, False)
    config = replace(config, memory=plan.options, micro_tokens=plan.tokens)
    faking = FakeTensorMode(allow_non_fake_inputs=True)
    model = fake_model(loader, faking)
    with faking:
        decoder, sharded = loader.parallelized(model, mesh, config.parallel, config.memory)
        engine = build_engine(config, decoder, sharded, device)
    engine.budget = replace(engine.budget, tokens=config.max_length, sharing=None)
    generator, count = np.random.default_rng(0), mesh.layout.shards * max(2, mesh.layout.pp)
    rows = generator.integers(2, 1000, (count, config.max_length), dtype=np.int32)
    work = engine.plan([(Sequence(row, np.arange(len(row)) > 0).with_inputs(advantage=1.0),) for row in rows])
    planned = sum(peak.parts(mesh.layout, plan.options, work.batches[0].forest.tokens).values()) + reserved

    def even_loads(dispatch, expert_ids):
        experts = dispatch._shares[-1].stop
        each = [np.bincount(np.arange(len(ids)) * 31 % experts, minlength=experts) for ids in expert_ids]
        return np.stack([each] * mesh.ep.size)

    loss = partial(skylift.losses.ppo_clip, correction_cap=2.0) if generates else skylift.losses.cross_entropy
    live = LiveBytes(shard.tensor for shard in engine.shards.local.values())
    with (
        mock.patch.object(TokenDispatcher, "loads", even_loads),
        # Fake ops are slow. Sparse attention's chunks all take the same memory, so it runs only the first of them.
        mock.patch.object(sparse_attention, "CPU_CHUNK", sparse_attention.DEVICE_CHUNK),
        mock.patch.object(sparse_attention, "chunks", lambda *args, **kwargs: [next(chunks(*args, **kwargs))]),
        mock.patch.object(linear_attention, "CPU_CHUNKS", (512,)),  # That takes more memory than a device's 64.
        # torch's stages vote on how to learn their shapes, and nobody answers in a fake group.
        mock.patch.object(PipelineStage, "_warmup_backward_result", lambda *_, **__: torch.tensor([1]), create=True),
        faking,
        live,
    ):
        metrics = engine.accumulate(work, Objective(loss, work.tokens))
        live.peak += sum(2 * x.tensor.nbytes for x in engine.shards.trainable.values())  # Adam's, from the step before
        engine.update(metrics, 1e-5)
    live.peak += rollout_peak(config, loader, engine, reserved, faking) if generates else 0
    dist.destroy_process_group()
    return (
        f"| {recipe} | {peak.counts.total / 1e9:,.0f}B | {rank} of {ranks} | {plan.options.recompute} "
        f"| {len(work.batches)} x {work.batches[0].forest.tokens:,} "
        f"| {planned / 2**30:.1f} | {live.peak / 2**30:.1f} | {gigabytes} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(MODELS))
    print("| recipe | weights | rank | recompute | micro-batches | planned GiB | peak GiB | of |", flush=True)
    for recipe in parser.parse_args().recipes:
        has_stages = "pp:" in (FOLDER / f"{recipe}.yaml").read_text()
        for stage in (0, -1) if has_stages else (0,):
            began = time.perf_counter()
            with tempfile.TemporaryDirectory() as folder:
                print(step(recipe, stage, folder), f"({time.perf_counter() - began:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
