"""What MindSpeed-MM's programs share: the starting weights, and the settings of its two trainers.

One trainer is Megatron's, with its flags. The other is built on FSDP2, and has a YAML file with a `training` section.
"""

from pathlib import Path
from typing import Any

from skylift.mindspeed import model, parallel, training
from skylift.mindspeed.checkpoints import TRACKER
from skylift.mindspeed.flags import Flags, same_value

_FSDP2_DEFAULTS = {"seed": 42, "lr": 5e-5, "steps": 10_000}
_PRECISIONS = ("bf16", "fp16", "fp32")


def starting_model(flags: Flags, released: str, options: dict[str, Any]) -> str:
    """`load` mostly names MindSpeed-MM's conversion of the Hugging Face model `released`, which takes its place."""
    given = flags.overrides()
    if "model" in given:
        flags.skip("--model takes its place", "load")
        return str(given["model"])
    if flags.values("load") == [""] and released:
        flags.note(f"--load is blank. The run starts from the weights in {released}.")
        return released
    load = flags.text("load")
    if (weights := model.weights_path(flags, (options | given).get("output"))) != load:  # a Skylift run
        return weights
    folder = Path(load).expanduser()
    if load and (tracker := folder / TRACKER).is_file() and tracker.read_bytes().strip().isdigit():
        flags.refuse(
            "load", "MindSpeed-MM has trained these weights. Export them with its mm-convert, and give --model"
        )
    elif load and ((folder / "model_index.json").is_file() or _is_language_model(folder) or not released):
        return load
    elif load and Path(load) != Path(released):
        flags.note(f"The weights are those of {released}, from which {load} is taken to be converted.")
    elif released and not load:
        flags.note(f"The script has no `load`. The run starts from the weights in {released}, if that has any.")
    return released


def _is_language_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))


def data_parallel_size(flags: Flags, model_parallel: int = 1) -> int:
    if not flags.invocation.world_size:
        flags.note("batch_size is that of one rank. Multiply it by your data-parallel size.")
    return max(1, (flags.invocation.world_size or 1) // model_parallel)


def megatron_options(flags: Flags, method: str) -> dict[str, Any]:
    options = training.run_options(flags, method)
    parallel.add_parallelism(flags, options)
    parallel.add_activation_checkpointing(flags, options)
    if flags.values("sharding.recompute-modules"):
        options.setdefault("memory.recompute", "full")
    if flags.on("downcast-to-bf16"):
        options["precision"] = "bf16"
    if "sharding.param-dtype" in flags:
        options["precision"] = flags.choice("sharding.param-dtype", _PRECISIONS, "bf16")
    flags.accept("mm-model mm-data fsdp2-config-path")
    return options


def megatron_lora(flags: Flags, layers: dict[str, list[str]]) -> dict[str, Any]:
    """`layers` has the names in transformers or diffusers for those of MindSpeed-MM's own models. Others are kept."""
    if not (names := [name for value in flags.values("lora-target-modules") for name in value.split(",")]):
        flags.skip("LoRA needs --lora-target-modules", "lora-r lora-alpha lora-dropout")
        return {}
    options = {"lora.rank": flags.integer("lora-r", 8), "lora.alpha": flags.number("lora-alpha", 16)}
    options["lora.dropout"] = flags.number("lora-dropout", 0.0)
    return options | {"lora.targets": [layer for name in names for layer in layers.get(name, [name])]}


def fsdp2_options(flags: Flags, method: str) -> dict[str, Any]:
    options: dict[str, Any] = {"method": method, **_FSDP2_DEFAULTS, **flags.direct_options()}
    training.default_output(flags, options)
    ulysses, ring = (flags.integer(f"parallel.{name}-size", 1) for name in ("ulysses-parallel", "ring-attention"))
    if ulysses * ring > 1:
        options["parallel.cp"] = ulysses * ring
        options["parallel.cp_mode"] = "ulysses" if ring == 1 else "ring" if ulysses == 1 else "hybrid"
    per_rank = flags.integer("training.micro-batch-size", 1) * flags.integer("training.gradient-accumulation-steps", 1)
    options["batch_size"] = per_rank * data_parallel_size(flags, ulysses * ring * options.get("parallel.tp", 1))
    if epochs := flags.number("training.train-epochs"):
        options |= {"epochs": epochs, "steps": None}
        flags.skip("the number of epochs is given", "training.train-iters")
    options["precision"] = flags.choice("parallel.fsdp-plan.param-dtype", _PRECISIONS, "fp32")
    if flags.text("training.quantization-plan.recipe-name"):
        options["precision"] = flags.choice("training.quantization-plan.recipe-name", {"mxfp8": "fp8"}, "mxfp8")
        flags.note("The device picks the fp8 recipe. On Ascend the experts stay in bf16.")
    if flags.any_on("features.recompute parallel.recompute model.enable-gradient-checkpointing"):
        options["memory.recompute"] = "full"
    if flags.any_on("training.use-deter-comp training.enable-full-determinism"):
        options["deterministic"] = True
    training.keep_every_checkpoint(options)
    return options | _fsdp2_optimizer(flags) | _fsdp2_lora(flags)


def _fsdp2_optimizer(flags: Flags) -> dict[str, Any]:
    optimizer = flags.choice("training.optimizer", ("adamw", "adamw_swap", "muon"), "adamw")
    options = {"optim.schedule": flags.choice("training.lr-decay-style", ("constant", "linear", "cosine"), "constant")}
    if optimizer == "muon":
        options["optim.name"] = "muon"
        flags.note("Muon is Skylift's, which scales its updates in its own way. Check the learning rate.")
    if optimizer == "adamw_swap":
        options["memory.offload_optimizer"] = True
    if options["optim.schedule"] == "constant":
        flags.skip("the learning rate is constant", "training.lr-min")
    else:
        options["optim.min_lr"] = flags.number("training.lr-min", 0.0)
    if share := flags.number("training.lr-warmup-ratio"):
        options["optim.warmup_share"] = share
    start = flags.number("training.lr-start", 0)
    if start and share:
        flags.refuse("training.lr-start", "the warm-up starts from 0")
    return options


def _fsdp2_lora(flags: Flags) -> dict[str, Any]:
    if not flags.on("training.lora.enable"):
        flags.skip("LoRA is off", " ".join(set(flags.matching("training.lora.*")) - {"training.lora.enable"}))
        return {}
    patterns = flags.values("training.lora.target-modules") or ["q_proj", "k_proj", "v_proj"]
    if any("{" in pattern for pattern in patterns):
        flags.note("LoRA's targets are matched by how their names end, in every block.")
    options = {
        "lora.rank": flags.integer("training.lora.rank", 8),
        "lora.alpha": flags.number("training.lora.alpha", 16),
    }
    options["lora.dropout"] = flags.number("training.lora.dropout", 0.0)
    return options | {"lora.targets": [pattern.rpartition("}.")[2] for pattern in patterns]}


def check_sizes(flags: Flags, fields: dict[str, str], config: dict[str, Any], file: Path) -> None:
    """Refuse a setting whose value is not that of its field in `config`, which was read from `file`."""
    for name, field in fields.items():
        if (size := flags.integer(name)) and field in config and not same_value(str(size), str(config[field])):
            flags.refuse(name, f"the model is built from {file}, which has {field} {config[field]}")
