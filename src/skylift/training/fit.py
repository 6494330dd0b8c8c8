"""Making a run fit in memory: how much to compute again, and how many tokens a micro-batch may have."""

import copy
from dataclasses import replace
from typing import Any

from skylift.config import RL_METHODS, Config, MemoryConfig
from skylift.config.rules import SPLIT_BACKWARD
from skylift.config.values import updated
from skylift.console import say
from skylift.devices import Device
from skylift.devices.catalogue import DeviceSpec
from skylift.distributed.layout import PEERS, Layout
from skylift.distributed.limits import SIZES
from skylift.distributed.mesh import Mesh
from skylift.distributed.world import World
from skylift.engine import memory
from skylift.engine.planner import search
from skylift.engine.planner.estimate import Cluster, Work
from skylift.errors import SkyliftError
from skylift.models import replacements
from skylift.models.model_with_adapter import DTYPES

_MLP_CHUNK = 4096


def laid_out(config: Config, meta_model: Any, longest: int, device: Device, world: World) -> Config:
    """With the planner's best layout, if the user has given none and plain FSDP would not fit."""
    if world.size == 1 or config.memory.batches_per_gather > 1 or any(getattr(config.parallel, x) > 1 for x in SIZES):
        return config
    # Every rank must come to the same answer, so nothing here is measured but the size of the memory.
    size = device.total_bytes() / device.sharers(world.local_size)
    sheet = DeviceSpec(device.name(), 300e12, size, 200e9, world.local_size, "", device.enough_tokens)
    asked, cluster = updated(config, {"max_length": max(longest, 2)}), Cluster(sheet, world.size, 25e9)
    tightest = updated(asked, {"memory.recompute": config.memory.recompute.replace("auto", "full")})
    work = Work(tightest, meta_model.config.get_text_config(), memory.ParameterCounts.of(meta_model), cluster)
    if work.estimate(Layout(shards=world.size)).fits or not (best := search.ranked(asked, meta_model, cluster)[0]).fits:
        return config
    say(f"FSDP alone would not fit. Using the layout that `skylift plan` ranks first: {best.layout.describe()}.")
    return updated(config, {key: x for key, x in search.options_of(best).items() if key.startswith("parallel.")})


def room(config: Config, device: Device, world: World) -> tuple[int, int]:
    """The bytes that every rank has free, and those to plan on."""
    sharers = device.sharers(world.local_size)
    free = min(world.all_gather_object(device.free_bytes() // sharers))
    # What is free differs from run to run, and the size of a micro-batch decides the order of sums.
    return free, min(
        world.all_gather_object(int(0.8 * device.total_bytes()) // sharers)
    ) if config.deterministic else free


def fitted(config: Config, meta_model: Any, longest: int, device: Device, mesh: Mesh) -> Config:
    """`config` with its memory options decided, by the least free memory of any rank. Fails if the run cannot fit.

    On a CPU the kernel kills a process that outgrows memory, without a word, so this is the only chance to say so.
    """
    dtype, text, peers = DTYPES[config.precision], meta_model.config.get_text_config(), mesh.layout.size(PEERS)
    if config.mtp.layers:
        text = copy.copy(text)
        text.num_hidden_layers += config.mtp.layers
    fixed = memory.fixed_bytes(config, meta_model, mesh.layout)
    if config.method in RL_METHODS:  # a critic as large again, and perhaps a replica to generate with
        replica = sum(x.numel() for x in meta_model.parameters()) * dtype.itemsize
        own = generates_in_place(config, device, mesh.world.size)
        fixed = fixed * (1 + (config.method == "ppo")) + (0 if own or config.rl.engine == "vllm" else replica)
    free, planned = room(config, device, mesh.world)
    wanted = max(memory.sample_tokens(config, longest), config.micro_tokens or 0)
    for options in _choices(config, meta_model, wanted):
        tokens = memory.micro_tokens(text, dtype, options, planned - fixed) * peers
        if tokens >= wanted:
            break
    least = fixed + (longest * memory.bytes_per_token(text, dtype, options) // peers if device.overcommits else 0)
    if least > free:
        fix = "Lower --max-length" if fixed < free else "Use a smaller model"
        fix += "" if config.lora.rank else ", or train an adapter with --lora.rank 16"
        each = " for each rank" * (mesh.world.size > 1)
        raise SkyliftError(
            f"out of memory: this run needs about {least / 2**30:,.2f} GiB{each}, and {device.name()} has "
            f"{free / 2**30:,.2f} GiB free. {fix}. `skylift plan` finds a layout for more devices."
        )
    if options.recompute not in ("none", config.memory.recompute):
        say(f"Using --memory.recompute {options.recompute}, to fit in {free / 2**30:,.1f} GiB.")
    tokens = min(tokens, memory.MOST_TOKENS * peers)
    return updated(config, {"micro_tokens": config.micro_tokens or tokens, "memory": options})


def generates_in_place(config: Config, device: Device, ranks: int) -> bool:
    """Whether RL samples from the model under training, and so needs no replica."""
    # In half precision, casting fp32 weights for every token would cost more than the token.
    as_they_are = config.precision == "fp32" or config.lora.rank or device.is_host
    alone = ranks == 1 and config.rl.engine == "builtin" and not config.rl.staleness
    return bool(alone and as_they_are and config.precision != "fp8")


def _choices(config: Config, meta_model: Any, tokens: int) -> list[MemoryConfig]:
    """Fastest first."""
    given = config.memory
    if given.recompute != "auto":
        return [given]
    if config.parallel.pp_schedule in SPLIT_BACKWARD:
        return [replace(given, recompute="none")]
    full = replace(given, recompute="full")
    if given.recompute_layers or given.batches_per_gather > 1:
        return [full]
    chunks = not given.mlp_chunk and tokens > 2 * _MLP_CHUNK and replacements.has_gated_mlp(meta_model)
    last = [replace(full, mlp_chunk=_MLP_CHUNK)] if chunks else []
    return [replace(given, recompute="none"), replace(given, recompute="selective"), full, *last]
