"""`skylift plan`."""

import gc
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from skylift.cli.flags import Parser, at_least
from skylift.config import Config, yaml_file
from skylift.config.values import FIELDS
from skylift.console import say
from skylift.devices.catalogue import DEVICE_SPECS
from skylift.engine import preflight
from skylift.errors import SkyliftError

_KEYS = ["model", "model_config", "method", "batch_size", "max_length", "precision", "micro_tokens", "lora.rank"]
_KEYS += ["optim.states", "optim.gradients", "quant.base", "rl.group_size"]
_KEYS += ["memory.recompute", "memory.offload_optimizer"]
_KEYS += [key for key in FIELDS if key in {f"parallel.{x}" for x in ("tp", "pp", "cp", "ep", "replicas")}]


def main(arguments: list[str], summary: str) -> None:
    parser = Parser("plan", summary, _KEYS)
    parser.usage = "%(prog)s [CONFIG.yaml] --model M --device D --count N [options]"
    targets = ["here", *DEVICE_SPECS]
    parser.add_argument("--device", dest="target", choices=targets, default="here", help="Default: here, measured.")
    parser.add_argument("--count", type=at_least(1, 10**6), default=1, metavar="N", help="Devices in all. Default: 1.")
    speed = "Gbit/s between machines, for each device. Default: 200."
    parser.add_argument("--network", type=at_least(1), default=200, metavar="N", help=speed)
    parser.add_argument("--top", type=at_least(1), default=5, metavar="N", help="Layouts to show. Default: 5.")
    parser.add_argument("--json", action="store_true", help="Print them as JSON, in bytes and seconds.")
    parser.add_argument("--output", dest="file", type=Path, help="Write the best one to this new YAML file.")
    config, parsed = parser.read(arguments)
    if not config.model:
        raise SkyliftError("--model is required.")
    if parsed.file and parsed.file.exists():
        raise SkyliftError(f"--output {parsed.file} already exists. Remove it, or choose another.")
    if parsed.file:
        preflight.check_output(parsed.file, is_file=True)
    preflight.check_model(config.model)
    gc.disable()  # most of the time goes to imports, whose objects all stay
    try:
        _plan(config, parsed)
    finally:
        gc.enable()


def _plan(config: Config, parsed: Any) -> None:
    from skylift import devices, recipes
    from skylift.devices.measure import local_device_spec
    from skylift.engine.peak_memory import PeakMemory
    from skylift.engine.planner import search
    from skylift.engine.planner.estimate import EFFICIENCY, Cluster
    from skylift.engine.resolve import workload_of
    from skylift.models import load
    from skylift.models.source import config_alone

    if (recipe := recipes.pick(config)).VIEW is None:
        raise SkyliftError(
            "skylift plan is for language models. A generator takes FSDP, and --parallel.cp if one sample does not fit."
        )
    source = config_alone(config.model, config.model_config)
    spec = DEVICE_SPECS.get(parsed.target) or local_device_spec(devices.select("auto"), parsed.count, source.width)
    length = source.max_length(config.max_length, config.rl.max_new_tokens * (recipe.VIEW == "prompts"))
    decided = recipe.configure(config.updated({"precision": spec.precision} if config.precision == "auto" else {}))
    paired = recipe.VIEW in ("all", "scored")
    workload = workload_of(decided, recipe.VIEW == "scored", length, paired, recipe.VIEW == "prompts", spec.is_host)
    meta_model = load.build_meta_model(
        load.model_class(source, workload.model.is_reward, config.mtp.layers), source.config
    )
    cluster = Cluster(spec, parsed.count, parsed.network * 1e9 / 8)
    found = search.ranked(PeakMemory(workload, meta_model, spec.compiles, spec.is_host), cluster)
    if parsed.json:
        print(json.dumps([asdict(x) | {"peak": x.peak, "seconds": x.seconds} for x in found[: parsed.top]]))
    else:
        step = f"{config.batch_size:,} samples of {length:,} tokens a step"
        print(f"Estimates for {meta_model.num_parameters():,} weights, {step}.")
        print(
            f"{parsed.count} x {spec.name}: {spec.flops / 1e12:.3g} TFLOP/s, of which {EFFICIENCY:.0%} is counted on,"
        )
        print(f"{spec.memory / 2**30:.0f} GiB, links of {spec.link / 1e9:.0f} GB/s. Source: {spec.source}.")
        _show(found[: parsed.top])
    if not found[0].fits:
        raise SkyliftError(
            f"no layout fits: the smallest needs about {found[0].peak / 2**30:,.1f} GiB on a device. "
            "Raise --count, lower --max-length, or try --lora.rank 16 or --optim.states int8."
        )
    if parsed.file:
        processes = {"nproc": min(parsed.count, spec.per_machine)} if parsed.count > 1 else {}
        best = config.updated({"max_length": length, **search.options_of(found[0]), **processes})
        parsed.file.write_text(yaml_file.dump(best, changed_only=True), encoding="utf-8")
        say(f"Train with: skylift train {parsed.file} --data FILES --output FOLDER")


def _show(estimates: list[Any]) -> None:
    for number, x in enumerate(estimates, 1):
        parts = ", ".join(f"{name} {size / 2**30:.2f}" for name, size in x.memory.items() if size)
        times = f"compute {x.compute:.3g}, communication {x.communication:.3g}, bubble {x.bubble:.3g}"
        layout = x.layout.describe() or "one device"
        print(f"\n{number}. {layout}; recompute {x.recompute}; {x.micro_tokens:,} tokens a pass")
        print(f"   {x.peak / 2**30:,.2f} GiB{'' if x.fits else ', too much'}: {parts}")
        print(f"   {x.seconds:.3g} s a step: {times}")
