"""Translates MindSpeed-MM's training of models that read images, video or sound, and answer in text."""

from pathlib import Path
from typing import Any

import transformers

from skylift.mindspeed import data
from skylift.mindspeed.flags import Flags, same_value
from skylift.mindspeed.mm import common
from skylift.mindspeed.training import default_output
from skylift.mindspeed.translation import Rows, Translation
from skylift.models.source import read_json

_MODEL_TYPES = {"qwen2_5vl": "qwen2_5_vl", "qwen2vl": "qwen2_vl", "InternVL": "internvl", "funasr": "fun_asr_nano"}
# MindSpeed-MM runs these from the code in their makers' first releases, whose weights have other names.
_OTHER_RELEASE = ("internvl", "kimi_k25", "qwen3_asr", "fun_asr_nano", "deepseek_ocr2")
_LAYERS = {"linear_qkv": ["q_proj", "k_proj", "v_proj"], "linear_proj": ["o_proj"]}
_LAYERS |= {"linear_fc1": ["gate_proj", "up_proj"], "linear_fc2": ["down_proj"]}
_SIZES = {f"model.text-decoder.{name}": name.replace("-", "_") for name in ("hidden-size", "num-attention-heads")}
_SIZES["model.text-decoder.num-layers"] = "num_hidden_layers"
_FREEZES = {
    "encoder": "model.image-encoder.vision-encoder.freeze model.audio-encoder.audio-encoder.freeze",
    "projector": "model.image-encoder.vision-projector.freeze",
    "language": "model.text-decoder.freeze",
}
_TOWERS = ("visual", "vision", "audio")
_PROJECTORS = ("merger", "projector", "connector", "audio_tower.proj")
_TURN_TAGS = ("role-tag", "content-tag", "user-tag", "assistant-tag", "observation-tag", "function-tag", "system-tag")
_COLUMNS = {name: name for name in ("messages", "system", "tools", "history", "images", "videos", "audios")}
_COLUMNS |= {"prompt": "instruction", "query": "input", "response": "output"}


def megatron(flags: Flags) -> list[Translation]:
    """pretrain_vlm.py builds its model from model.json, and pretrain_transformers.py from the Hugging Face folder."""
    family = _family(flags)
    options = common.megatron_options(flags, "sft") | common.megatron_lora(flags, _LAYERS)
    from_folder = flags.text("model.init-from-hf-path")
    tokenizer = flags.text("preprocess.model-name-or-path", flags.text("dataset.tokenizer-config.from-pretrained"))
    options["model"] = _model(flags, family, from_folder or tokenizer, options)
    if from_folder:
        flags.skip("the model's config.json describes it", " ".join(_SIZES))
    else:
        _check_sizes(flags, options["model"])
    stages = flags.numbers("model.text-decoder.pipeline-num-layers")
    if len(stages) == options.get("parallel.pp", 1) > 1 and 0 not in stages:
        options["parallel.pp_layers"] = stages
    options["media.freeze"] = _frozen_by_switches(flags, default=flags.invocation.program == "pretrain_vlm.py")
    if not (flags.on("calculate-per-token-loss") or flags.text("model.loss-cfg.loss-type") == "per_token_loss"):
        flags.note("The loss is the mean over the step's tokens.")
    options |= _balancing(flags, family, "model.loss-cfg.router-aux-loss-coef", options)
    if flags.text("model.text-decoder.moe-router-load-balancing-type", "aux_loss") == "none":
        flags.skip("the experts are not balanced", "model.text-decoder.moe-aux-loss-coeff")
    elif weight := flags.number("model.text-decoder.moe-aux-loss-coeff"):
        options["moe.seq_aux_weight"] = weight
        flags.note("The balancing loss is taken for each sequence, so that it does not depend on the packing.")
    return _with_chats(flags, options, family, every=flags.peek().integer("eval-interval", 1000))


def fsdp2(flags: Flags) -> list[Translation]:
    family = _family(flags)
    options = {"max_length": 1024} | common.fsdp2_options(flags, "sft")
    released = flags.text("model.model-name-or-path", flags.text("preprocess.model-name-or-path"))
    flags.accept("preprocess.model-name-or-path")
    options["model"] = _model(flags, family, released, options)
    if family == "fun_asr_nano":
        return _funasr(flags, options)
    options["media.freeze"] = _frozen_by_name(flags)
    if flags.text("features.loss-cfg.loss-type") != "per_token_loss":
        flags.note("The loss is the mean over the step's tokens.")
    options |= _balancing(flags, family, "features.loss-cfg.router-aux-loss-coef", options)
    if options.get("mtp.layers"):
        options["mtp.weight"] = flags.number("model.mtp-loss-scaling-factor", 0.1)
    else:
        flags.skip("it needs mtp_num_layers", "model.mtp-loss-scaling-factor")
    return _with_chats(flags, options, family, every=flags.integer("training.val-interval", 0, least=0))


def deepseek_ocr(flags: Flags) -> list[Translation]:
    options = {"method": "sft", "seed": 1234, "optim.weight_decay": 0.01, "precision": "bf16"} | flags.direct_options()
    default_output(flags, options)
    options["model"] = _model(flags, "deepseek_ocr2", "", options)
    options |= {"optim.warmup_share": flags.number("warmup-ratio", 0.1), "shuffle": not flags.on("no-shuffle")}
    if (vision := flags.on("freeze-vis-encoder")) != flags.on("freeze-tokenizer"):
        flags.refuse("freeze-vis-encoder" if vision else "freeze-tokenizer", "the two encoders are frozen together")
    options["media.freeze"] = ["encoder", "projector"] * vision + ["language"] * flags.on("freeze-decoder")
    rows = Rows("chats", (flags.required("data-path"),), flags.text("data-dir"))
    return [Translation("train", options, model_type="deepseek_ocr2", rows={"data.files": rows})]


def _family(flags: Flags) -> str:
    """The model's type in transformers."""
    name = "model.model-id" if "model.model-id" in flags else "model.text-decoder.model-id"
    own = flags.required(name)
    flags.accept("model.text-decoder.model-id")
    if (family := _MODEL_TYPES.get(own, own)) not in transformers.CONFIG_MAPPING:
        raise flags.error(name, f"is {own}, a model that neither transformers nor diffusers has")
    return "qwen2_5_omni" if family == "qwen2_5_vl" and flags.matching("model.audio-encoder.*") else family


def _model(flags: Flags, family: str, released: str, options: dict[str, Any]) -> str:
    model = common.starting_model(flags, released, options)
    if family in _OTHER_RELEASE and _config(model).get("model_type") != family:
        flags.note(f"model must be a release for transformers' own {family}, and not one that brings its own code.")
    return model


def _config(model: str) -> dict[str, Any]:
    file = Path(model, "config.json").expanduser()
    return read_json(file) if file.is_file() else {}


def _text_config(model: str) -> dict[str, Any]:
    config = _config(model)
    config = config.get("thinker_config") or config
    return dict(config.get("text_config") or config)


def _check_sizes(flags: Flags, model: str) -> None:
    if not (config := _text_config(model)):
        flags.note("The model has the sizes in its config.json, which is not here to compare them with.")
    common.check_sizes(flags, _SIZES, config, Path(model, "config.json"))


def _frozen_by_switches(flags: Flags, default: bool) -> list[str]:
    """`default` is whether an encoder is frozen if the file does not say."""
    frozen = []
    for part, names in _FREEZES.items():
        given = {name: flags.on(name) for name in names.split() if name in flags}
        if len(set(given.values())) > 1:
            flags.refuse(max(given, key=given.__getitem__), "the encoders of images and of sound are frozen together")
        frozen += [part] * (any(given.values()) if given else default and part == "encoder")
    return frozen


def _frozen_by_name(flags: Flags) -> list[str]:
    """From a list of modules, such as model.visual. A tower holds its projector in the Qwen and GLM families."""
    frozen: set[str] = set()
    for module in flags.values("model.freeze"):
        last = module.rpartition(".")[2]
        if any(word in module for word in _PROJECTORS):
            frozen.add("projector")
        elif any(word in module for word in _TOWERS) and not any(map(str.isdecimal, module.split("."))):
            frozen |= {"encoder", "projector"} if last in ("visual", "audio_tower") else {"encoder"}
        elif last in ("language_model", "lm_head"):
            frozen.add("language")
        else:
            flags.refuse("model.freeze", f"Skylift freezes a whole encoder, projector or language model, not {module}")
    if frozen:
        flags.note(f"These parts are frozen whole: {', '.join(sorted(frozen))}.")
    return sorted(frozen)


def _balancing(flags: Flags, family: str, name: str, options: dict[str, Any]) -> dict[str, Any]:
    """MindSpeed-MM adds no balancing loss unless it is asked to, and never moves a router's bias."""
    weight = flags.number(name, 0.0)
    if family in ("kimi_k25", "glm4v_moe"):
        return {"moe.bias_rate": 0.0} | ({"moe.seq_aux_weight": weight} if weight else {})
    has_experts = family.endswith("_moe") or "router_aux_loss_coef" in _text_config(options["model"])
    return {"moe.aux_weight": weight} if weight or has_experts else {}


def _with_chats(flags: Flags, options: dict[str, Any], family: str, every: int) -> list[Translation]:
    """Add the data. `every` is the number of steps between validations, or 0 for none."""
    if flags.choice("dataset.dataset-type", ("huggingface", "qwen3_asr", "multimodal"), "huggingface") == "multimodal":
        training = Rows("chats", (flags.required("dataset.data-path"),), flags.text("dataset.data-folder"))
        options |= _internvl_tiles(flags)
    else:
        training = _chats(flags, "", "dataset.dataset")
        options |= data.pixel_limits(flags, "preprocess.")
        options = {"media.video_frames": 128} | options
    rows = {"data.files": training}
    own_section = flags.matching("val.*")
    if every and (own_section or "dataset.val-dataset" in flags):
        rows["eval_data"] = _chats(
            flags, *(("val.", "val.dataset.dataset") if own_section else ("", "dataset.val-dataset"))
        )
        _check_read_alike(flags)
    elif every and (share := flags.number("dataset.val-rate")):
        options["data.validation"] = share
    if "eval_data" in rows or "data.validation" in options:
        options["eval_every"] = every
        flags.accept("eval-interval eval-iters")
    else:
        held_out = [*own_section, "dataset.val-dataset", "dataset.val-rate", "eval-interval", "eval-iters"]
        flags.skip("nothing is validated", " ".join(held_out))
    options |= data.chat_template(flags, "dataset.template", "dataset.enable-thinking")
    if packed := flags.any_on("dataset.packing dataset.neat-packing attr.packing"):
        flags.note("A sample never sees another of its pack.")
    return [Translation("train", options, model_type=family, packed=packed, rows=rows)]


def _chats(flags: Flags, section: str, name: str) -> Rows:
    if not (sources := [file.strip() for value in flags.values(name) for file in value.split(",") if file.strip()]):
        flags.required(name)
    for tag in _TURN_TAGS:
        if flags.text(f"{section}attr.{tag}", "role") not in data.KNOWN_TAGS:
            flags.refuse(f"{section}attr.{tag}", "turns are read only by the names of ShareGPT and OpenAI")
    columns = {ours: flags.text(f"{section}attr.{theirs}") for theirs, ours in _COLUMNS.items()}
    columns = {ours: own for ours, own in columns.items() if own not in ("", ours, "conversations", ours.rstrip("s"))}
    return Rows("chats", tuple(sources), flags.text(f"{section}dataset.dataset-dir", "data"), columns)


def _check_read_alike(flags: Flags) -> None:
    """The validation set's section repeats the training set's, and one run has one way to read rows."""
    for name in flags.matching("val.*"):
        twin = name.removeprefix("val.")
        row = flags.row(twin)
        if twin.startswith("attr.") or twin in ("dataset.dataset", "dataset.dataset-dir"):
            flags.accept(name)
        elif (row and row.kind == "unneeded") or (twin in flags and same_value(flags[name].text, flags[twin].text)):
            flags.skip("the validation data is read as the training data is", name)
        else:
            flags.refuse(name, "the validation data is read as the training data is, so it must be the same")


def _internvl_tiles(flags: Flags) -> dict[str, Any]:
    tiles = {"crop_to_patches": flags.on("dataset.dynamic-image-size")}
    tiles |= {"min_patches": flags.integer("dataset.min-dynamic-patch", 1)}
    tiles |= {"max_patches": flags.integer("dataset.max-dynamic-patch", 6)}
    if flags.values("preprocess.train-pipeline.image"):
        flags.note("Images are prepared by the model's processor, in place of train_pipeline.")
    return {"media.processor": tiles, "media.video_frames": flags.integer("dataset.max-num-frame", 12)}


def _funasr(flags: Flags, options: dict[str, Any]) -> list[Translation]:
    """Its model comes from the release's own config, and of the `model` section only what is frozen is read."""
    parts = {"audio-encoder": "encoder", "audio-adaptor": "projector", "llm": "language"}
    options["media.freeze"] = [part for name, part in parts.items() if flags.on(f"model.{name}-conf.freeze")]
    samples = flags.integer("dataset.dataset-conf.batch-size-sample-max", 10)
    options["batch_size"] *= samples
    options["max_length"] = flags.integer("dataset.dataset-conf.max-token-length", 2048)
    flags.note(f"A rank's batch was cut by tokens, with at most {samples} samples. Here it always has {samples}.")
    flags.note("Only the answer's cross-entropy is trained: the model in transformers has no CTC decoder.")
    flags.choice("training.scheduler", ("warmuplr",), "warmuplr")
    options["optim.warmup"] = flags.integer("training.scheduler-conf.warmup-steps", 0, least=0)
    flags.note("After the warm-up the rate follows lr_decay_style, and not FunASR's inverse square root.")
    flags.accept("dataset.dataset-type")
    rows = {"data.files": Rows("chats", (flags.required("data.train-data-set-list"),))}
    if held_out := flags.text("data.valid-data-set-list"):
        rows["eval_data"] = Rows("chats", (held_out,))
        options["eval_every"] = flags.integer("training.validate-interval", 2000)
    return [Translation("train", options, model_type="fun_asr_nano", rows=rows)]
