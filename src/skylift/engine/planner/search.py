"""Every layout that a model allows on some devices, best first."""

from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from skylift.config import MemoryConfig, ParallelConfig
from skylift.distributed.layout import Layout
from skylift.distributed.layout_rules import SIZES, LayoutRules, divisors
from skylift.engine.memory import Workload
from skylift.engine.peak_memory import PeakMemory
from skylift.engine.planner.estimate import Cluster, Estimate, Estimator
from skylift.errors import SkyliftError
from skylift.models import support

_MOST_STAGES = 32


def ranked(peak: PeakMemory, cluster: Cluster) -> list[Estimate]:
    """Those that fit by their step time, and then the others by their memory. What the workload sets is kept."""
    workload, meta_model = peak.workload, peak.meta_model
    choices = ["none", "selective", "full"] if workload.memory.recompute == "auto" else [workload.memory.recompute]
    estimators = [Estimator(peak, with_recompute(workload.memory, choice), cluster) for choice in choices]
    found = []
    for layout in _layouts(workload, meta_model, cluster):
        estimates = [estimator.estimate(layout) for estimator in estimators]
        found.append(min((x for x in estimates if x.fits), key=lambda x: x.seconds, default=estimates[-1]))
    return sorted(found, key=lambda x: (not x.fits, x.seconds if x.fits else x.peak))


def with_recompute(options: MemoryConfig, recompute: Any) -> MemoryConfig:
    return replace(options, recompute=recompute)


def _layouts(workload: Workload, meta_model: Any, cluster: Cluster) -> list[Layout]:
    capabilities = support.ModelCapabilities(
        support.no_packing_reason_from_config(meta_model.config.get_text_config(), workload.length)
    )
    rules, ranks, given = (
        LayoutRules(meta_model, capabilities, workload.model.is_reward),
        cluster.devices,
        workload.parallel,
    )
    most = {"tp": cluster.spec.per_machine, "pp": _MOST_STAGES, "cp": max(1, workload.length // 2048)}
    if workload.model.precision == "fp8" or workload.model.quant.base != "none" or workload.model.quant.aware != "none":
        most["tp"] = 1

    @cache
    def allowed(axis: str, size: int) -> bool:
        try:
            return bool(rules.layout(replace(ParallelConfig(), **{axis: size}), size, suggest=False))  # type: ignore[arg-type]
        except SkyliftError:
            return False

    def sizes(axis: str) -> list[int]:
        if (size := getattr(given, axis)) > 1:
            return [size]
        return [size for size in divisors(ranks) if size <= most.get(axis, ranks) and allowed(axis, size)]

    layouts = []
    for tp, pp, cp, ep, replicas in product(*map(sizes, SIZES)):
        shards, rest = divmod(ranks, tp * pp * cp * replicas)
        if not rest and shards * tp * cp % ep == 0:
            ring = cp if given.cp_mode == "ring" else 1
            layouts.append(Layout(pp, replicas, shards, ring, cp // ring, tp, ep))
    if any(getattr(given, axis) > 1 and not allowed(axis, getattr(given, axis)) for axis in SIZES) or not layouts:
        rules.layout(given, ranks)  # which says why
    return layouts


def options_of(estimate: Estimate) -> dict[str, Any]:
    layout = estimate.layout
    sizes = layout.tp, layout.pp, layout.ring * layout.ulysses, layout.ep, layout.replicas
    chosen = {f"parallel.{axis}": size for axis, size in zip(SIZES, sizes, strict=True)}
    return chosen | {"memory.recompute": estimate.recompute, "micro_tokens": estimate.micro_tokens}
