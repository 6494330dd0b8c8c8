"""Translates MindSpeed-MM's training of video generators, its Diffusion-DPO and its DanceGRPO."""

import math
import re
from pathlib import Path
from typing import Any

from skylift.mindspeed.flags import Flags
from skylift.mindspeed.mm import common
from skylift.mindspeed.training import default_output
from skylift.mindspeed.translation import Rows, Translation
from skylift.models.source import read_json

_FAMILIES = {"wandit": "wan", "vace": "wan_vace", "hunyuanvideo15dit": "hunyuan_video_15"}
_WAN_LAYERS = {"proj_q": ["to_q"], "proj_k": ["to_k"], "proj_v": ["to_v"], "proj_out": ["to_out.0"]}
_WAN_LAYERS |= {"ffn.0": ["ffn.net.0.proj"], "ffn.2": ["ffn.net.2"]}
_PARTS = ("vae", "transformer", "transformer_2", "tokenizer", "mm_convert", "high_noise_model", "low_noise_model")
_SIZES = {"model.predictor.num-layers": "num_layers", "model.predictor.mm-double-blocks-depth": "num_layers"}
_SIZES |= {"model.predictor.num-heads": "num_attention_heads", "model.predictor.ffn-dim": "ffn_dim"}
_INDEX = "model_index.json"
_LTX2_SHIFTS = {"std": 1, "min-tokens": 1024, "max-tokens": 4096, "min-shift": 0.95, "max-shift": 2.05}
_DANCE_DEFAULTS = {"lr": 1e-4, "optim.weight_decay": 0.01, "optim.clip": 2.0, "optim.schedule": "constant"}
_DANCE_DEFAULTS |= {"optim.warmup": 10, "rl.group_size": 16}
_DANCE_DEFAULTS |= {"diffusion.timestep_fraction": 1, "diffusion.guidance": 3.5}


def sora(flags: Flags) -> list[Translation]:
    """pretrain_sora.py, and posttrain_sora_dpo.py."""
    own = flags.required("model.predictor.model-id")
    if own not in _FAMILIES:
        raise flags.error("model.predictor.model-id", f"is {own}. Skylift translates {', '.join(_FAMILIES)}")
    is_wan, is_dpo = own != "hunyuanvideo15dit", flags.invocation.program == "posttrain_sora_dpo.py"
    options = common.megatron_options(flags, "diffusion-dpo" if is_dpo else "diffusion")
    options |= common.megatron_lora(flags, _WAN_LAYERS if is_wan else {})
    options["model"] = _pipeline(flags, options)
    options |= _wan_noise(flags, options["model"]) if is_wan else _hunyuan_noise(flags)
    options |= _video_sizes(flags)
    if flags.text("model.task") != "t2v" and flags.text("model.ae.i2v-processor.processor-id") == "wan_ti2v_processor":
        options["diffusion.image_to_video"] = True
    if length := flags.integer("dataset.tokenizer-config.model-max-length"):
        options["diffusion.text_length"] = length
    if is_dpo:
        options["dpo.beta"] = flags.number("model.dpo.loss-beta", 5000)
        flags.note("The loss is the paper's. MindSpeed-MM also multiplies its logit by the timestep, so tune dpo.beta.")
    if flags.choice("dataset.dataset-type", ("t2v", "i2v", "feature"), "t2v") == "feature":
        flags.note("The features are pickles, and are not read. Skylift encodes the videos that their index names.")
    flags.accept("dataset.data-storage-mode")
    flags.skip("nothing is validated", "eval-interval eval-iters")
    rows = Rows("pictures", (flags.required("dataset.data-path"),), flags.text("dataset.data-folder"))
    return [Translation("train", options, model_type=_FAMILIES[own], rows={"data.files": rows})]


def _pipeline(flags: Flags, options: dict[str, Any]) -> str:
    """The files name a pipeline's parts, each by its own path."""
    names = ("model.ae.from-pretrained", "load", "model.predictor.from-pretrained")
    paths = [flags.text(name) for name in (*names, "dataset.tokenizer-config.from-pretrained")]
    paths += re.findall(r'"from_pretrained": "(.*?)"', " ".join(flags.values("dataset.tokenizer-config")))
    folders = [_above_its_part(path) for path in paths if path]
    found = next((folder for folder in folders if Path(folder, _INDEX).expanduser().is_file()), next(iter(folders), ""))
    model = _diffusers_release(flags, common.starting_model(flags, found, options))
    if (file := Path(model, "transformer", "config.json").expanduser()).is_file():
        common.check_sizes(flags, _SIZES, read_json(file), file)
    else:
        common.check_sizes(flags, _SIZES, {}, file)
        flags.note("The transformer has the sizes in its config.json, which is not here to compare them with.")
    return model


def _above_its_part(path: str) -> str:
    parts = Path(path).parts
    at = max((index for index, part in enumerate(parts) if part in _PARTS), default=len(parts))
    return str(Path(*parts[:at]))


def _diffusers_release(flags: Flags, model: str) -> str:
    if not Path(model, _INDEX).expanduser().is_file():
        flags.note(f"model must be the whole pipeline as it is released for diffusers, with its {_INDEX}.")
    return model


def _wan_noise(flags: Flags, model: str) -> dict[str, Any]:
    flags.choice("model.diffusion.model-id", ("wan_flow_match_scheduler",), "wan_flow_match_scheduler")
    shift = flags.number("model.diffusion.shift", 3)
    options = {"diffusion.timesteps": "uniform", "diffusion.shift": shift, "diffusion.weighting": "bell"}
    # These are shares of the timesteps, counted from the highest noise.
    first, last = "model.diffusion.min-timestep-boundary", "model.diffusion.max-timestep-boundary"
    start, end = flags.number(first, 0), flags.number(last, 1)
    if (start, end) == (0, 1):
        return options
    name, level = (last, 1 - end) if start == 0 else (first, 1 - start)
    if not (0 < level < 1 and shift > 0 and (start == 0 or end == 1)):
        flags.refuse(name, "a denoiser is trained on all noise above the pipeline's boundary, or on all below it")
        return options
    boundary, index = shift * level / (1 + (shift - 1) * level), Path(model, _INDEX).expanduser()
    if not index.is_file():
        flags.note(f"The denoisers part at the pipeline's boundary_ratio. The script's is {boundary:.3f}.")
    elif abs((ratio := read_json(index).get("boundary_ratio") or 0) - boundary) > 0.005:
        flags.refuse(name, f"it parts the denoisers at {boundary:.3f}. Set that as boundary_ratio ({ratio}) in {index}")
    return options | {"diffusion.denoiser": "high" if start == 0 else "low"}


def _hunyuan_noise(flags: Flags) -> dict[str, Any]:
    flags.choice("model.diffusion.model-id", ("hunyuanvideo_15_diffusion",), "hunyuanvideo_15_diffusion")
    flags.skip("only sampling reads it", "model.diffusion.shift")
    levels = flags.choice("model.diffusion.snr", {"lognorm": "logit-normal", "uniform": "uniform"}, "lognorm")
    return {"diffusion.timesteps": levels, "diffusion.shift": flags.number("model.diffusion.train-timestep-shift", 3)}


def _video_sizes(flags: Flags) -> dict[str, Any]:
    height, width = flags.integer("preprocess.max-height", 480), flags.integer("preprocess.max-width", 640)
    options = {"diffusion.resolution": round(math.sqrt(flags.integer("preprocess.max-hxw", height * width)))}
    options["diffusion.frames"] = flags.integer("preprocess.num-frames", 16)
    options["diffusion.prompt_dropout"] = flags.number("preprocess.cfg", 0.0)
    flags.accept(" ".join(flags.matching("preprocess.train-pipeline.*")))
    flags.note("A video gives its first frames, resized and cropped to the nearest of nine aspect ratios.")
    rate, interval = flags.number("preprocess.train-fps", 24), flags.integer("preprocess.frame-interval", 1)
    if flags.on("preprocess.auto-interval", True):
        flags.note(f"A video keeps its own frame rate, and is not brought to {rate}. See diffusion.frame_interval.")
        return options
    return options | {"diffusion.frame_interval": interval}


def ltx2(flags: Flags) -> list[Translation]:
    flags.accept("model.model-id dataset.dataset-type dataset.dataset model.checkpoint-path")
    options = common.fsdp2_options(flags, "diffusion") | {"diffusion.prompt_dropout": 0.0}
    weights = Path(flags.required("model.model-name-or-path"))
    released = str(weights.parent if weights.suffix == ".safetensors" else weights)
    options["model"] = _diffusers_release(flags, common.starting_model(flags, released, options))
    own = "dataset.ltx2-dataset-custom"
    options["diffusion.audio"] = flags.on(f"{own}.with-audio")
    if (chance := flags.number(f"{own}.first-frame-conditioning-p", 0)) not in (0, 1):
        flags.refuse(f"{own}.first-frame-conditioning-p", "the first frame is given always or never")
    options["diffusion.image_to_video"] = chance == 1
    modes = {"shifted_logit_normal": "logit-normal", "uniform": "uniform"}
    options["diffusion.timesteps"] = flags.choice(f"{own}.timestep-sampling-mode", modes, "shifted_logit_normal")
    options["diffusion.scheduler_shift"] = options["diffusion.timesteps"] != "uniform"
    for name, value in _LTX2_SHIFTS.items():
        if flags.number(setting := f"{own}.timestep-sampling-params.{name}", value) != value:
            flags.refuse(setting, f"the shift is that of the pipeline's scheduler, which is released with {value}")
    flags.choice("features.loss-cfg.loss-type", ("raw",), "raw")
    flags.note("The latents are pickles, and are not read. Skylift encodes the videos of the dataset.json beside them.")
    flags.note("Set diffusion.resolution and diffusion.frames to the sizes that the latents were made at.")
    listing = Path(flags.required("dataset.dataset-dir"))
    listing = (listing.parent if listing.name == ".precomputed" else listing) / "dataset.json"
    return [Translation("train", options, model_type="ltx2", rows={"data.files": Rows("pictures", (str(listing),))})]


def dance_grpo(flags: Flags) -> list[Translation]:
    flags.accept("mm-model mm-data")
    flags.choice("model.diffusion.model-id", ("FLUX",), "FLUX")
    options: dict[str, Any] = {"method": "flow-grpo", **_DANCE_DEFAULTS, **flags.direct_options()}
    default_output(flags, options)
    options["model"] = common.starting_model(flags, "", options)
    options["data.files"] = [flags.required("dataset.data-path")]
    options["precision"] = flags.choice("mixed-precision", {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}, "no")
    flags.choice("lr-scheduler", ("constant_with_warmup",), "constant_with_warmup")
    prompts = flags.integer("train-batch-size", 1)
    options["batch_size"] = prompts * common.data_parallel_size(flags)
    pictures = prompts * options["rl.group_size"]
    options["rl.mini_batches"] = max(1, pictures // flags.integer("gradient-accumulation-steps", 1))
    height, width = flags.integer("h", 720), flags.integer("w", 720)
    options["diffusion.resolution"] = round(math.sqrt(height * width))
    if height != width:
        flags.note(f"Pictures are drawn square, with the area of {height} x {width}.")
    options["diffusion.same_noise"] = flags.on("init-same-noise")
    if flags.on("gradient-checkpointing"):
        options["memory.recompute"] = "full"
    if not flags.on("use-group"):
        flags.note("Advantages are taken within each prompt's group, as with --use_group.")
    flags.accept("use-hpsv2")
    options["rl.reward"] = [f"model:{flags.required('model.reward.ckpt-dir')}"]
    flags.note("The reward's folder must hold HPSv2 as a CLIP model of transformers. open_clip's pickles are not read.")
    return [Translation("train", options, model_type="flux")]
