"""Making a run fit in memory: its layout, its activation checkpointing, and the size of its micro-batches."""

import copy
from dataclasses import replace
from typing import Any

from skylift.config import MemoryConfig, ParallelConfig
from skylift.config.rules import SPLIT_BACKWARD
from skylift.console import say
from skylift.devices import Device
from skylift.devices.catalogue import DeviceSpec
from skylift.distributed.layout import CP_TP, Layout
from skylift.distributed.layout_rules import SIZES
from skylift.distributed.mesh import Mesh
from skylift.distributed.world import World
from skylift.engine import memory
from skylift.engine.memory import ParameterCounts, Workload
from skylift.engine.planner import search
from skylift.engine.planner.estimate import Cluster, Estimator
from skylift.errors import SkyliftError
from skylift.models import replacements

_MLP_CHUNK = 4096


def choose_layout(workload: Workload, meta_model: Any, device: Device, world: World) -> ParallelConfig:
    """The planner's best layout, if the user has given none and plain FSDP would not fit."""
    given = workload.parallel
    if world.size == 1 or workload.memory.batches_per_gather > 1 or any(getattr(given, x) > 1 for x in SIZES):
        return given
    # Every rank must come to the same answer, so nothing here is measured but the size of the memory.
    size = device.total_bytes() / device.ranks_sharing_memory(world.local_size)
    spec = DeviceSpec(device.name(), 300e12, size, 200e9, world.local_size, "", device.saturation_tokens)
    cluster, counts = Cluster(spec, world.size, 25e9), ParameterCounts.of(meta_model)
    tightest = search.with_recompute(workload, workload.memory.recompute.replace("auto", "full"))
    fsdp = Estimator(tightest, meta_model.config.get_text_config(), counts, cluster).estimate(Layout(shards=world.size))
    if fsdp.fits or not (best := search.ranked(workload, meta_model, cluster)[0]).fits:
        return given
    say(f"FSDP alone would not fit. Using the layout that `skylift plan` ranks first: {best.layout.describe()}.")
    return replace(given, **{axis: search.options_of(best)[f"parallel.{axis}"] for axis in SIZES})


def available_bytes(device: Device, world: World, deterministic: bool) -> tuple[int, int]:
    """The bytes that every rank has free, and those to plan on."""
    sharers = device.ranks_sharing_memory(world.local_size)
    free = min(world.all_gather_object(device.free_bytes() // sharers))
    # What is free differs from run to run, and the size of a micro-batch decides the order of sums.
    return free, min(world.all_gather_object(int(0.8 * device.total_bytes()) // sharers)) if deterministic else free


def choose_memory(
    workload: Workload, meta_model: Any, device: Device, mesh: Mesh, reserved: int, deterministic: bool
) -> tuple[MemoryConfig, int]:
    """The memory options and the token budget, by the least free memory of any rank. Fails if the run cannot fit.

    `reserved` bytes are left for other models. On a CPU the kernel kills a process that outgrows memory without any
    message, so this is the only chance to give one.
    """
    dtype, text, cp_tp = workload.model.dtype, copy.copy(meta_model.config.get_text_config()), mesh.layout.size(CP_TP)
    if workload.model.mtp_layers:
        text.num_hidden_layers += workload.model.mtp_layers
    fixed = memory.fixed_bytes(workload, ParameterCounts.of(meta_model), mesh.layout) + reserved
    free, planned = available_bytes(device, mesh.world, deterministic)
    wanted = max(workload.sample_tokens, workload.micro_tokens or 0)
    for options in _candidates(workload, meta_model, wanted):
        tokens = memory.micro_tokens(text, dtype, options, planned - fixed) * cp_tp
        if tokens >= wanted:
            break
    activations = workload.length * memory.bytes_per_token(text, dtype, options) // cp_tp
    if (least := fixed + activations * device.overcommits) > free:
        fix = "Lower --max-length" if fixed < free else "Use a smaller model"
        fix += "" if workload.model.lora.rank else ", or train an adapter with --lora.rank 16"
        each = " for each rank" * (mesh.world.size > 1)
        raise SkyliftError(
            f"out of memory: this run needs about {least / 2**30:,.2f} GiB{each}, and {device.name()} has "
            f"{free / 2**30:,.2f} GiB free. {fix}. `skylift plan` finds a layout for more devices."
        )
    if options.recompute not in ("none", workload.memory.recompute):
        say(f"Using --memory.recompute {options.recompute}, to fit in {free / 2**30:,.1f} GiB.")
    return options, workload.micro_tokens or min(tokens, memory.MAX_MICRO_TOKENS * cp_tp)


def _candidates(workload: Workload, meta_model: Any, tokens: int) -> list[MemoryConfig]:
    """The choices that the user has left open, fastest first."""
    given = workload.memory
    if given.recompute != "auto":
        return [given]
    if workload.parallel.pp_schedule in SPLIT_BACKWARD:
        return [replace(given, recompute="none")]
    full = replace(given, recompute="full")
    if given.recompute_layers or given.batches_per_gather > 1:
        return [full]
    chunks = not given.mlp_chunk and tokens > 2 * _MLP_CHUNK and replacements.has_gated_mlp(meta_model)
    last = [replace(full, mlp_chunk=_MLP_CHUNK)] if chunks else []
    return [replace(given, recompute="none"), replace(given, recompute="selective"), full, *last]
