"""Every layout that a model allows on some devices, best first."""

from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from skylift.config import Config, ParallelConfig
from skylift.config.values import updated
from skylift.distributed.layout import Layout
from skylift.distributed.limits import SIZES, LayoutRules, divisors
from skylift.engine.memory import ParameterCounts
from skylift.engine.planner.estimate import Cluster, Estimate, Work
from skylift.errors import SkyliftError
from skylift.models import support

_MOST_STAGES = 32


def ranked(config: Config, meta_model: Any, cluster: Cluster) -> list[Estimate]:
    """Those that fit by their step time, and then the others by their memory. What `config` sets is kept."""
    text, census = meta_model.config.get_text_config(), ParameterCounts.of(meta_model)
    choices = ["none", "selective", "full"] if config.memory.recompute == "auto" else [config.memory.recompute]
    works = [Work(updated(config, {"memory.recompute": choice}), text, census, cluster) for choice in choices]
    found = []
    for layout in _layouts(config, meta_model, cluster):
        estimates = [work.estimate(layout) for work in works]
        found.append(min((x for x in estimates if x.fits), key=lambda x: x.seconds, default=estimates[-1]))
    return sorted(found, key=lambda x: (not x.fits, x.seconds if x.fits else x.peak))


def _layouts(config: Config, meta_model: Any, cluster: Cluster) -> list[Layout]:
    traits = support.ModelTraits(support.packing_ruled_out(meta_model.config.get_text_config(), config.max_length or 0))
    limits, ranks, given = LayoutRules(meta_model, traits, config.method == "reward"), cluster.devices, config.parallel
    most = {"tp": cluster.sheet.per_machine, "pp": _MOST_STAGES, "cp": max(1, (config.max_length or 0) // 2048)}
    if config.precision == "fp8" or config.quant.base != "none" or config.quant.aware != "none":
        most["tp"] = 1

    @cache
    def allowed(axis: str, size: int) -> bool:
        try:
            return bool(limits.layout(replace(ParallelConfig(), **{axis: size}), size, suggest=False))  # type: ignore[arg-type]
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
        limits.layout(given, ranks)  # which says why
    return layouts


def options_of(estimate: Estimate) -> dict[str, Any]:
    layout = estimate.layout
    sizes = layout.tp, layout.pp, layout.ring * layout.ulysses, layout.ep, layout.replicas
    chosen = {f"parallel.{axis}": size for axis, size in zip(SIZES, sizes, strict=True)}
    return chosen | {"memory.recompute": estimate.recompute, "micro_tokens": estimate.micro_tokens}
