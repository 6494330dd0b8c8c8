"""Translates the example programs of diffusers and DiffSynth-Studio that MindSpeed-MM starts with `accelerate`."""

import math
import re
from pathlib import Path
from typing import Any

from skylift.data.locate import HUB
from skylift.mindspeed.flags import Flags
from skylift.mindspeed.mm import common
from skylift.mindspeed.mm.diffusers_programs import PROGRAMS
from skylift.mindspeed.training import default_output
from skylift.mindspeed.translation import Rows, Translation

_DEFAULTS = {"method": "diffusion", "lr": 1e-4, "optim.weight_decay": 1e-4, "diffusion.prompt_dropout": 0.0}
_SDXL_DEFAULTS = {"optim.weight_decay": 0.01, "diffusion.resolution": 1024}
_SCHEDULES = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear", "cosine": "cosine"}


def diffusers(flags: Flags) -> list[Translation]:
    family, layers = PROGRAMS[flags.invocation.program]
    is_sdxl = family == "sdxl"
    options: dict[str, Any] = _DEFAULTS | (_SDXL_DEFAULTS if is_sdxl else {}) | flags.direct_options()
    default_output(flags, options)
    per_rank = flags.integer("train-batch-size", 16 if is_sdxl else 4) * flags.integer("gradient-accumulation-steps", 1)
    options["batch_size"] = per_rank * common.data_parallel_size(flags)
    if "steps" in options:
        flags.skip("the number of steps is given", "num-train-epochs repeats")
    else:
        options["epochs"] = flags.number("num-train-epochs", 100 if is_sdxl else 1) * flags.integer("repeats", 1)
    options["optim.schedule"] = flags.choice("lr-scheduler", _SCHEDULES, "constant")
    if flags.text("lr-scheduler", "constant") == "constant":
        flags.skip("this schedule has no warm-up", "lr-warmup-steps")
    else:
        options["optim.warmup"] = flags.integer("lr-warmup-steps", 500, least=0)
    options["precision"] = flags.choice("mixed-precision", {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}, "no")
    if flags.on("gradient-checkpointing"):
        options["memory.recompute"] = "full"
    if flags.on("use-8bit-adam"):
        options["optim.states"] = "int8"
    options["diffusion.buckets"] = flags.any_on("enable-bucket use-aspect-ratio-buckets")
    flags.accept("center-crop")
    flags.note("Pictures are cropped about their centre" + (", and never flipped." if flags.on("random-flip") else "."))
    if flags.number("guidance-scale", 3.5 if family.startswith("flux") else 1) != 1:
        flags.note("A model that takes a guidance scale is trained at 1.")
    if flags.text("pretrained-vae-model-name-or-path"):
        flags.note("The VAE is the pipeline's own. It runs in fp32, and so needs no fix for fp16.")
    options |= {} if is_sdxl else _noise(flags, family)
    return [_with_pictures(flags, options | _lora(flags, family, layers), family)]


def _noise(flags: Flags, family: str) -> dict[str, Any]:
    """These programs take their levels from the scheduler. Only SD3's shifts them without knowing a picture's size."""
    schemes = {"none": "uniform", "logit_normal": "logit-normal"}
    levels = flags.choice("weighting-scheme", schemes, "logit_normal" if family == "sd3" else "none")
    if family == "sd3" and flags.on("precondition-outputs", True):
        flags.note("The error is that of the velocity, as with --precondition_outputs 0.")
    return {"diffusion.timesteps": levels, "diffusion.scheduler_shift": family == "sd3"}


def _lora(flags: Flags, family: str, layers: tuple[str, ...]) -> dict[str, Any]:
    if not layers:
        return {}
    rank = flags.integer("rank", 4)
    options = {"lora.rank": rank, "lora.alpha": rank if family == "sd3" else flags.number("lora-alpha", 4)}
    return options | {"lora.targets": _comma_separated(flags, "lora-layers") or list(layers)}


def _comma_separated(flags: Flags, name: str, default: str = "") -> list[str]:
    return [part.strip() for part in flags.text(name, default).split(",") if part.strip()]


def _with_pictures(flags: Flags, options: dict[str, Any], family: str) -> Translation:
    source = flags.text("dataset-name")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not Path(source).exists():
        source = HUB + source
    source = source or flags.text("instance-data-dir") or flags.required("train-data-dir")
    caption = flags.text("caption-column", "text" if family == "sdxl" else "")
    columns = {"prompt": caption, "image": flags.text("image-column"), "source_image": flags.text("cond-image-column")}
    columns = {ours: own for ours, own in columns.items() if own not in ("", ours)}
    if caption:
        flags.skip("each picture has a caption", "instance-prompt")
    if caption and (source.startswith(HUB) or any(Path(source).expanduser().rglob("*.parquet"))):
        return Translation("train", options | {"data.files": [source], "data.columns": columns}, model_type=family)
    rows = Rows("pictures", (source,), "", columns, "" if caption else flags.required("instance-prompt"))
    return Translation("train", options, model_type=family, rows={"data.files": rows})


def diffsynth(flags: Flags) -> list[Translation]:
    """Its training of Qwen-Image and Qwen-Image-Edit."""
    options: dict[str, Any] = _DEFAULTS | {"optim.weight_decay": 0.01} | flags.direct_options()
    default_output(flags, options)
    options |= {"optim.schedule": "constant", "precision": "bf16", "diffusion.timesteps": "uniform"}
    options |= {"diffusion.shift": round(math.exp(0.8), 3), "diffusion.weighting": "bell"}
    options["batch_size"] = flags.integer("gradient-accumulation-steps", 1) * common.data_parallel_size(flags)
    options["epochs"] = flags.number("num-epochs", 1) * flags.integer("dataset-repeat", 1)
    options["diffusion.resolution"] = round(math.sqrt(flags.integer("max-pixels", 1024**2)))
    if match := re.search(r"([^\s\"']+)/transformer/", " ".join(flags.values("model-paths"))):
        options["model"] = match[1]
    if flags.on("use-gradient-checkpointing"):
        options["memory.recompute"] = "full"
    if flags.text("lora-base-model"):
        flags.choice("lora-base-model", ("dit",), "dit")
        options |= dict.fromkeys(("lora.rank", "lora.alpha"), flags.integer("lora-rank", 32))
        options["lora.targets"] = _comma_separated(flags, "lora-target-modules")
    flags.choice("trainable-models", ("dit",), "dit")
    flags.accept("data-file-keys")
    if edits := "extra-inputs" in flags:
        flags.choice("extra-inputs", ("edit_image",), "edit_image")
    flags.note("The first five steps have the full learning rate, where DiffSynth gives them a third of it.")
    rows = Rows("pictures", (flags.required("dataset-metadata-path"),), flags.text("dataset-base-path"))
    family = "qwen_image_edit" if edits else "qwen_image"
    return [Translation("train", options, model_type=family, rows={"data.files": rows})]
