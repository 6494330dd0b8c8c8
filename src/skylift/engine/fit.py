"""Making a run fit in memory: its layout, its activation checkpointing, and the size of its micro-batches."""

from dataclasses import dataclass, replace

from skylift.config import MemoryConfig, ParallelConfig
from skylift.config.rules import SPLIT_BACKWARD
from skylift.console import say
from skylift.devices import Device
from skylift.devices.catalogue import DeviceSpec, published_spec
from skylift.distributed.layout import CP_TP, FSDP, Layout
from skylift.distributed.layout_rules import SIZES
from skylift.distributed.mesh import Mesh
from skylift.distributed.world import World
from skylift.engine import memory
from skylift.engine.peak_memory import USABLE, PeakMemory
from skylift.engine.planner import search
from skylift.engine.planner.estimate import Cluster, Estimator
from skylift.engine.tower_memory import KEPT_SHARE
from skylift.errors import SkyliftError
from skylift.models import replacements

_MLP_CHUNK = 4096
_LEAST_TOKENS = 64
_HOST_MARGIN = 0.85  # A CPU plans on less, since there a wrong estimate ends the process and cannot be retried.


@dataclass(frozen=True)
class MemoryPlan:
    options: MemoryConfig
    tokens: int  # the most in one micro-batch
    spare_bytes: float  # what is left for activations, beside the weights, their gradients and the optimizer


def _cluster(device: Device, world: World, size: float) -> Cluster:
    """Every rank must come to the same answer, so nothing here is measured but `size`, a rank's bytes of memory."""
    known = published_spec(device.name())
    flops, link = (known.flops, known.link) if known else (300e12, 200e9)
    spec = DeviceSpec(device.name(), flops, size, link, world.local_size, "", device.saturation_tokens)
    return Cluster(replace(spec, is_host=device.is_host), world.size, 25e9)


def choose_layout(peak: PeakMemory, device: Device, world: World) -> ParallelConfig:
    """The planner's best layout, if the user has given none and plain FSDP would not fit."""
    given, options = peak.workload.parallel, peak.workload.memory
    size = device.total_bytes() / device.ranks_sharing_memory(world.local_size)
    decided = options.batches_per_gather > 1 or any(getattr(given, x) > 1 for x in SIZES)
    if world.size == 1 or decided or peak.is_plenty(size):
        return given
    cluster, tightest = _cluster(device, world, size), options.recompute.replace("auto", "full")
    fsdp = Estimator(peak, search.with_recompute(options, tightest), cluster).estimate(Layout(shards=world.size))
    if fsdp.fits or not (best := search.ranked(peak, cluster)[0]).fits:
        return given
    say(f"FSDP alone would not fit. Using the layout that `skylift plan` ranks first: {best.layout.describe()}.")
    return replace(given, **{axis: search.options_of(best)[f"parallel.{axis}"] for axis in SIZES})


def available_bytes(device: Device, world: World, deterministic: bool) -> tuple[int, int]:
    """The bytes that every rank has free, and those to plan on."""
    sharers = device.ranks_sharing_memory(world.local_size)
    free = min(world.all_gather_object(device.free_bytes() // sharers))
    # What is free differs from run to run, and the size of a micro-batch decides the order of sums.
    return free, min(world.all_gather_object(int(0.8 * device.total_bytes()) // sharers)) if deterministic else free


def choose_memory(peak: PeakMemory, device: Device, mesh: Mesh, reserved: int, deterministic: bool) -> MemoryPlan:
    """The memory options and the token budget, by the least free memory of any rank. Fails if the run cannot fit.

    `reserved` bytes are left for other models. On a CPU the kernel kills a process that outgrows memory without any
    message, so this is the only chance to give one.
    """
    workload, layout = peak.workload, mesh.layout
    free, planned = available_bytes(device, mesh.world, deterministic)
    room = USABLE * planned * (_HOST_MARGIN if device.overcommits else 1) - reserved
    fixed, most, candidates = peak.fixed(layout), memory.MAX_MICRO_TOKENS * layout.size(CP_TP), _candidates(peak)
    spare = max(room - fixed, 0)
    room -= KEPT_SHARE * spare * workload.trains_towers
    if peak.is_plenty(room):
        return MemoryPlan(candidates[0], workload.micro_tokens or most, spare)
    with mesh.world.propagate_errors():
        cluster = _cluster(device, mesh.world, room / USABLE)
        options = _fastest(peak, candidates, layout, cluster)
        tokens, step = peak.most_tokens(layout, options, room), Estimator(peak, options, cluster).estimate(layout)
        if step.fits and not device.overcommits:  # A step of one micro-batch has no gradients yet at its peak.
            tokens = max(tokens, step.micro_tokens)
        one_sample = sum(peak.parts(layout, options, workload.length).values())
    if (least := reserved + (one_sample if device.overcommits else fixed)) > free:
        fix = "Lower --max-length" if fixed + reserved < free else "Use a smaller model"
        fix += "" if workload.model.lora.rank else ", or train an adapter with --lora.rank 16"
        each = " for each rank" * (mesh.world.size > 1)
        raise SkyliftError(
            f"out of memory: this run needs about {least / 2**30:,.2f} GiB{each}, and {device.name()} has "
            f"{free / 2**30:,.2f} GiB free. {fix}. `skylift plan` finds a layout for more devices."
        )
    if options.recompute not in ("none", workload.memory.recompute):
        say(f"Using --memory.recompute {options.recompute}, to fit in {free / 2**30:,.1f} GiB.")
    return MemoryPlan(options, workload.micro_tokens or max(_LEAST_TOKENS, min(tokens, most)), spare)


def _fastest(peak: PeakMemory, candidates: list[MemoryConfig], layout: Layout, cluster: Cluster) -> MemoryConfig:
    """The first with which a sample fits, or else the last.

    FSDP gathers the weights again for each micro-batch. So there, more recomputation in larger ones may be faster.
    """
    wanted, room = peak.workload.required_tokens, USABLE * cluster.spec.memory
    fitting = (x for x in candidates if sum(peak.parts(layout, x, wanted).values()) <= room)
    if cluster.spec.is_host or layout.size(FSDP) == 1:
        return next(fitting, candidates[-1])
    return min(fitting, key=lambda x: Estimator(peak, x, cluster).estimate(layout).seconds, default=candidates[-1])


def _candidates(peak: PeakMemory) -> list[MemoryConfig]:
    """The choices that the user has left open, with the least recomputation first."""
    workload, given = peak.workload, peak.workload.memory
    if given.recompute != "auto":
        return [given]
    if workload.parallel.pp_schedule in SPLIT_BACKWARD:
        return [replace(given, recompute="none")]
    full = replace(given, recompute="full")
    if given.recompute_layers or given.batches_per_gather > 1:
        return [full]
    long = workload.required_tokens > 2 * _MLP_CHUNK
    chunks = not given.mlp_chunk and long and replacements.has_gated_mlp(peak.meta_model)
    last = [replace(full, mlp_chunk=_MLP_CHUNK)] if chunks else []
    return [replace(given, recompute="none"), replace(given, recompute="selective"), full, *last]
