"""Translates Megatron's flags for parallelism and activation checkpointing. None of them changes the maths here."""

from itertools import accumulate, pairwise
from typing import Any

from skylift.mindspeed.flags import Flags

_CP_MODES = {"ulysses_cp_algo": "ulysses", "hybrid_cp_algo": "hybrid"}
_CP_MODES |= dict.fromkeys(("megatron_cp_algo", "kvallgather_cp_algo", "adaptive_cp_algo"), "ring")
_SELECTIVE = "recompute-activation-function recompute-norm recompute-activations"
VPP_LAYERS = "num-layers-per-virtual-pipeline-stage"


def add_parallelism(flags: Flags, options: dict[str, Any]) -> None:
    if options.get("parallel.cp", 1) == 1:
        flags.skip("there is no context parallelism", "context-parallel-algo")
    else:
        options["parallel.cp_mode"] = flags.choice("context-parallel-algo", _CP_MODES, "ulysses_cp_algo")
    if flags.on("moe-tp-extend-ep"):
        options["parallel.ep"] = options.get("parallel.ep", 1) * options.get("parallel.tp", 1)
    if minutes := flags.integer("distributed-timeout-minutes"):
        options["parallel.timeout"] = 60.0 * minutes
    if (pp := options.get("parallel.pp", 1)) == 1:
        return flags.skip("there is no pipeline", f"num-layer-list {VPP_LAYERS} schedules-method")
    layers = flags.integer("num-layers", 0)
    chunks = virtual_stages(flags, layers, pp)
    if flags.choice("schedules-method", ("1f1b", "dualpipev"), "1f1b") == "dualpipev":
        options["parallel.pp_schedule"], chunks = "dualpipev", 2
    elif chunks > 1:
        options |= {"parallel.pp_schedule": "interleaved", "parallel.pp_chunks": chunks}
    if 0 in (sizes := _layers_per_stage(flags, layers, pp * chunks)):
        flags.note("A stage would have no layers, so Skylift divides them by their work.")
    elif sizes:
        options["parallel.pp_layers"] = sizes


def virtual_stages(flags: Flags, layers: int, pp: int) -> int:
    if not (size := flags.integer(VPP_LAYERS)):
        return 1
    if not layers or layers % (size * pp):
        raise flags.error(VPP_LAYERS, f"times the {pp} pipeline ranks must divide --num-layers")
    return int(layers // (size * pp))


def _layers_per_stage(flags: Flags, layers: int, stages: int) -> list[int]:
    """`layers` counts the no-op layers and the result does not. It is empty if the flags leave the division open."""
    sizes, noop = flags.numbers("num-layer-list"), set(flags.numbers("noop-layers"))
    if not sizes and noop and not layers % stages:
        sizes = [layers // stages] * stages
    if sizes and not (len(sizes) == stages and layers in (0, sum(sizes)) and all(isinstance(x, int) for x in sizes)):
        raise flags.error("num-layer-list", f"must be {stages} whole numbers that add up to the layers")
    return [end - start - sum(start <= x < end for x in noop) for start, end in pairwise(accumulate(sizes, initial=0))]


def add_activation_checkpointing(flags: Flags, options: dict[str, Any]) -> None:
    mode = flags.choice("recompute-granularity", ("auto", "full", "selective"), "auto")
    if flags.any_on(_SELECTIVE) and mode == "auto":
        mode = "selective"
    method, layers = flags.text("recompute-method"), flags.integer("recompute-num-layers", least=0)
    if mode == "auto":
        return
    if options.get("parallel.pp_schedule") == "dualpipev":
        return flags.skip("Skylift's DualPipeV cannot recompute", f"recompute-granularity {_SELECTIVE}")
    options["memory.recompute"] = mode
    if mode == "full" and method == "block" and options.get("parallel.pp", 1) == 1 and layers:
        options["memory.recompute_layers"] = min(layers, flags.integer("num-layers", layers))
    elif mode == "full" and method == "block":
        flags.note("Every layer is recomputed, not only the first ones of each stage.")
