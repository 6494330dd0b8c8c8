"""One rank of a recipe's job, at the model's real size and the recipe's layout, takes a step on fake tensors.

python benchmarks/real_sizes.py [RECIPE ...]

The process group is fake too, and the experts are evenly loaded. The step has enough micro-batches to fill a pipeline,
each one sample of full length. Its peak is the most bytes that live tensors had, with no allocator's waste.
"""

import argparse
import re
import tempfile
import time
import weakref
from dataclasses import replace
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
from skylift.distributed.expert_parallel import TokenDispatcher
from skylift.distributed.mesh import Mesh
from skylift.distributed.world import World
from skylift.engine import fit, resolve
from skylift.engine.base import Objective
from skylift.engine.build import build_engine
from skylift.engine.model_loader import ModelLoader
from skylift.engine.peak_memory import PeakMemory
from skylift.models import load, low_precision
from skylift.models.model_with_adapter import ModelWithAdapter
from skylift.models.options import ModelOptions
from skylift.models.source import ModelSource
from skylift.ops import linear_attention, sparse_attention
from skylift.ops.packed import IntegerFormat
from skylift.ops.sparse_attention import chunks
from skylift.types import Sequence

FOLDER = Path(__file__).resolve().parents[1] / "examples" / "recipes"
_KIMI = {"vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64, "n_routed_experts": 384}
_KIMI |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "model_type": "deepseek_v3"}
_KIMI |= {"quantization_config": {"quant_method": "compressed-tensors"}}
# recipe: (model type, how its config differs from transformers' defaults, which are those of the other two)
MODELS = {
    "sft-qwen3.5-35b-a3b-16k": ("qwen3_5_moe", {}),
    "pretrain-glm5-744b-4k": ("glm_moe_dsa", {}),
    "sft-kimi-k2.5-lora-1000b-8k": ("kimi_k25", {"text_config": _KIMI, "tie_word_embeddings": False}),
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
    peak = PeakMemory(
        resolve.workload_of(config, False, config.max_length, False, False, False), loader.meta_model, False, False
    )
    with (
        mock.patch.object(fit, "available_bytes", lambda *_: [gigabytes * 2**30] * 2),
        mock.patch.multiple(Cpu, overcommits=False, is_host=False, saturation_tokens=8192),
        mock.patch.object(World, "propagate_errors", mock.MagicMock()),
    ):
        plan = fit.choose_memory(peak, device, mesh, 0, False)
    config = replace(config, memory=plan.options, micro_tokens=plan.tokens)
    model = load.build_meta_model(type(loader.meta_model), source.config, options.base_dtype)
    model = ModelWithAdapter(options, source, loader.stored, model).model
    low_precision.shrink_base(model, options, kimis_format)
    faking = FakeTensorMode(allow_non_fake_inputs=True)
    made = {}
    for module in model.modules():
        for name, x in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            with faking:
                fake = torch.empty(x.shape, dtype=x.dtype)
            is_weight = isinstance(x, torch.nn.Parameter)
            setattr(module, name, made.setdefault(x, torch.nn.Parameter(fake, x.requires_grad) if is_weight else fake))
    with faking:
        decoder, sharded = loader.parallelized(model, mesh, config.parallel, config.memory)
        engine = build_engine(config, decoder, sharded, device)
    engine.budget = replace(engine.budget, tokens=config.max_length, sharing=None)
    generator, count = np.random.default_rng(0), mesh.layout.shards * max(2, mesh.layout.pp)
    rows = generator.integers(2, 1000, (count, config.max_length), dtype=np.int32)
    work = engine.plan([(Sequence(row, np.arange(len(row)) > 0),) for row in rows])
    planned = sum(peak.parts(mesh.layout, plan.options, work.batches[0].forest.tokens).values())

    def even_loads(dispatch, expert_ids):
        experts = dispatch._shares[-1].stop
        each = [np.bincount(np.arange(len(ids)) * 31 % experts, minlength=experts) for ids in expert_ids]
        return np.stack([each] * mesh.ep.size)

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
        metrics = engine.accumulate(work, Objective(skylift.losses.cross_entropy, work.tokens))
        live.peak += sum(2 * x.tensor.nbytes for x in engine.shards.trainable.values())  # Adam's, from the step before
        engine.update(metrics, 1e-5)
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
