"""Translates train_fsdp2.py and LLaMA-Factory, whose options both descend from the Trainer of transformers."""

import json
from pathlib import Path
from typing import Any

from skylift.data.rows.columns import MEDIA
from skylift.errors import SkyliftError
from skylift.mindspeed import benchmark_mode, data
from skylift.mindspeed.flags import Flags
from skylift.mindspeed.translation import Translation
from skylift.models.source import read_json

_STAGES = {"pt": "pretrain", "sft": "sft", "dpo": "dpo", "kto": "dpo", "rm": "reward"}
_OPTIMIZERS = dict.fromkeys(("adamw", "fused_adamw", "adamw_torch", "adamw_torch_fused"), "adamw") | {"muon": "muon"}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_FSDP2_DEFAULTS = {"lr": 1e-5, "optim.weight_decay": 0.01, "optim.beta2": 0.95, "checkpoint.keep": 3}
_METRICS = dict.fromkeys(("loss", "eval_loss"), "eval_loss")
_METRICS |= dict.fromkeys(("accuracy", "eval_accuracy"), "eval_token_accuracy")
_METRICS |= dict.fromkeys(("rewards/accuracies", "eval_rewards/accuracies"), "eval_reward_accuracy")
_MODEL_PARTS = {"vision-tower": "encoder", "multi-modal-projector": "projector", "language-model": "language"}
Dataset = tuple[str, dict[str, str]]  # where it is, and the names of its columns


def fsdp2(flags: Flags) -> list[Translation]:
    options = _FSDP2_DEFAULTS | _common_options(flags, "./configs/fsdp2/data", "cosine")
    options["precision"] = flags.choice("param-dtype", ("bf16", "fp16", "fp32"), "bf16")
    if flags.text("quant-recipe-name"):
        options["precision"] = flags.choice("quant-recipe-name", {"mxfp8": "fp8"}, "mxfp8")
    if options["optim.schedule"] == "cosine":
        options["optim.min_lr"] = flags.number("min-lr", 1e-6)
    else:
        flags.skip("only the cosine schedule has it", "min-lr")
    if not flags.on("calculate-per-token-loss") and options["method"] == "sft":
        flags.note("The loss is the mean over the step's tokens, as with calculate_per_token_loss.")
    options |= data.validation(flags, None)
    for name, key in (("indexer-loss-coeff", "indexer_weight"), ("router-aux-loss-coef", "moe.aux_weight")):
        options |= {key: weight} if (weight := flags.number(name)) else {}
    flags.skip("only inference reads it", "max-new-tokens do-sample")
    options.pop("rl.max_new_tokens", None)
    benchmark_mode.add_fsdp2(flags, options)
    return _train(flags, options, default_warmup_ratio=0.03)


def fsdp2_chat(flags: Flags) -> list[Translation]:
    given = flags.direct_options()
    options = {"model": given.get("model", ""), "rl.max_new_tokens": given.get("rl.max_new_tokens", 512)}
    options["rl.temperature"] = float(flags.on("do-sample"))
    flags.note("The model is not divided: it must fit on one device.")
    others = set(flags.matching("*")) - {"model-name-or-path", "max-new-tokens", "do-sample"}
    flags.skip("only training reads it", " ".join(filter(flags.row, others)))
    return [Translation("chat", options)]


def llama_factory(flags: Flags) -> list[Translation]:
    options = {"lr": 5e-5, **_common_options(flags, "data", "linear"), **_lora(flags)}
    options |= _media(flags, options["data.columns"])
    precisions = [name.removeprefix("pure-") for name in ("fp8", "pure-bf16", "bf16", "fp16") if flags.on(name)]
    options["precision"] = precisions[0] if precisions else "fp32"
    if adapter := flags.text("adapter-name-or-path"):
        options["model"] = adapter
    if workers := flags.integer("ray-num-workers"):
        options["nproc"] = workers
    flags.choice("eval-strategy", ("steps", "no", "epoch"), "steps")
    if options.get("data.validation") or options.get("eval_data"):
        options["eval_every"] = flags.integer("eval-steps", 100)
        options |= _best_model(flags)
    else:
        flags.skip("no data is held out", "eval-steps eval-strategy")
    if options.get("overwrite"):
        flags.note("overwrite starts the run anew each time. Take it out to resume one.")
    if flags.text("stage") == "kto":
        options |= {"dpo.loss": "kto", "dpo.beta": flags.number("pref-beta", 0.1)}
        options["dpo.desirable_weight"] = flags.number("kto-chosen-weight", 1.0)
        options["dpo.undesirable_weight"] = flags.number("kto-rejected-weight", 1.0)
    elif options["method"] == "dpo":
        loss = flags.choice("pref-loss", ("sigmoid", "hinge", "ipo", "orpo", "simpo"), "sigmoid")
        options |= {"dpo.loss": loss, "dpo.beta": flags.number("pref-beta", 0.1)}
        options["dpo.label_smoothing"] = flags.number("dpo-label-smoothing", 0.0)
        options["dpo.margin"] = flags.number("simpo-gamma", 0.5) if loss == "simpo" else 0.5
    if weight := flags.number("pref-ftx"):
        options["dpo.sft_weight"] = weight
        if options.get("dpo.loss") in (None, "kto", "orpo"):
            flags.refuse("pref-ftx", "it is added only to a loss on pairs that has no such term of its own")
    return _train(flags, options, default_warmup_ratio=0.0)


def _best_model(flags: Flags) -> dict[str, Any]:
    patience = flags.integer("early-stopping-steps")
    if not (flags.on("load-best-model-at-end") or patience):
        flags.skip("the last model is kept", "metric-for-best-model greater-is-better")
        return {}
    metric = flags.choice("metric-for-best-model", _METRICS, "loss")
    if metric == "eval_token_accuracy" and flags.text("stage") == "rm":
        metric = "eval_reward_accuracy"
    if flags.on("greater-is-better", metric != "eval_loss") != (metric != "eval_loss"):
        flags.refuse("greater-is-better", "the best loss is the lowest, and the best accuracy the highest")
    return {"checkpoint.best": metric} | ({"early_stop": patience} if patience else {})


def _common_options(flags: Flags, default_dataset_dir: str, default_schedule: str) -> dict[str, Any]:
    options = {"seed": 42, "method": flags.choice("stage", _STAGES, "sft"), **flags.direct_options()}
    model = options.get("model", "")
    if flags.on("train-from-scratch"):
        flags.note("For random weights, the model's folder must have a config and a tokenizer, and no weights.")
        if any(Path(model).expanduser().glob("*.safetensors")):
            flags.refuse("train-from-scratch", "give a folder that has the config and the tokenizer, and no weights")
    if flags.text("tokenizer-name-or-path", model).rstrip("/") != model.rstrip("/"):
        flags.note("The tokenizer is the one in the model's folder.")
    options |= _data(flags, options["method"], flags.text("dataset-dir", default_dataset_dir))
    options["batch_size"] = _global_batch_size(flags, options)
    if (steps := flags.integer("max-steps", -1, least=-1)) > 0:
        options["steps"] = steps
        flags.skip("the number of steps is given", "num-train-epochs")
    else:
        options["epochs"] = flags.number("num-train-epochs", 3)
    options["optim.schedule"] = flags.choice("lr-scheduler-type", _SCHEDULES, default_schedule)
    options["optim.name"] = "muon" if flags.on("use-muon") else flags.choice("optimizer", _OPTIMIZERS, "adamw")
    options["shuffle"] = not flags.on("disable-shuffling")
    if flags.on("recompute"):
        options["memory.recompute"] = "full"
    cp_mode = flags.choice("cp-type", {"ulysses": "ulysses", "ring": "ring", "kvallgather": "ring"}, "ulysses")
    return options | ({"parallel.cp_mode": cp_mode} if options.get("parallel.cp", 1) > 1 else {})


def _global_batch_size(flags: Flags, options: dict[str, Any]) -> int:
    """Gradient accumulation is automatic in Skylift, so its batch_size is that of the whole optimizer step."""
    per_rank = flags.integer("per-device-train-batch-size", 8) * flags.integer("gradient-accumulation-steps", 1)
    model_parallel = options.get("parallel.tp", 1) * options.get("parallel.cp", 1) * options.get("parallel.pp", 1)
    fsdp_size = flags.integer("fsdp-size", 1)
    world_size = flags.invocation.world_size or flags.peek().integer("ray-num-workers")
    data_parallel = max(1, (world_size or fsdp_size) // model_parallel)
    if not world_size:
        flags.note(f"batch_size assumes a data-parallel size of {data_parallel}. Scale it to yours.")
    return int(per_rank * data_parallel)


def _train(flags: Flags, options: dict[str, Any], default_warmup_ratio: float) -> list[Translation]:
    if packed := flags.any_on("packing neat-packing") and options["method"] != "pretrain":
        flags.note("A sample never sees another of its pack.")
    ratio = flags.number("warmup-ratio", default_warmup_ratio)
    if 0 < flags.number("warmup-steps", 0) < 1:  # as transformers 5 takes it
        options["optim.warmup_share"] = flags.number("warmup-steps")
    elif steps := flags.integer("warmup-steps", 0, least=0):
        options["optim.warmup"] = steps
    elif ratio:
        options["optim.warmup_share"] = ratio
    return [Translation("train", options, packed=packed)]


def _data(flags: Flags, method: str, folder: str) -> dict[str, Any]:
    train, held_out = _datasets(flags, "dataset", folder), _datasets(flags, "eval-dataset", folder)
    options: dict[str, Any] = {"data.files": [path for path, _ in train], "eval_data": [path for path, _ in held_out]}
    columns: dict[str, str] = {}
    for _, names in train + held_out:
        if any(columns.setdefault(standard, name) != name for standard, name in names.items()):
            flags.refuse("dataset", "its data sets name a column differently, and one run has one set of names")
    documents_apart = flags.on("reset-attention-mask") or flags.peek().on("neat-packing")
    if method == "pretrain":
        text = columns.get("instruction", "text")
        columns = data.text_columns(options["data.files"], {"text": text} if text != "text" else {})
        options["data.cross_document_attention"] = not documents_apart
        flags.skip("plain text takes no template", "template enable-thinking")
    else:
        options |= data.chat_template(flags, "template")
    flags.skip("every document and answer gets its end token", "append-eod")
    if flags.text("mix-strategy", "concat") != "concat":
        options["data.weights"] = flags.numbers("interleave-probs") or [1] * len(train)
    return options | {"data.columns": columns}


def _datasets(flags: Flags, flag: str, folder: str) -> list[Dataset]:
    """The flag either describes one data set as JSON, or names some entries of dataset_info.json."""
    if " ".join(flags.values(flag)).startswith("{"):
        return [_dataset(flags, flag, flags.mapping(flag), "")]
    names, index = _comma_separated(flags, flag), Path(folder, "dataset_info.json")
    if names and not index.is_file():
        if flags.invocation.running:
            raise flags.error(flag, f"names data sets of {index}, which does not exist. Set dataset_dir")
        flags.note(f"{index} cannot be read here, so the data sets' names stand where their files should.")
        return [(name, {}) for name in names]
    infos = read_json(index) if names else {}
    if missing := [name for name in names if not isinstance(infos.get(name), dict)]:
        raise flags.error(flag, f"names {missing[0]}, which {index} does not describe")
    return [_dataset(flags, flag, infos[name], folder) for name in names]


def _dataset(flags: Flags, flag: str, info: dict[str, Any], folder: str) -> Dataset:
    if unsupported := info.keys() & {"script_url", "cloud_file_name", "num_samples", "folder"}:
        flags.refuse(flag, f"Skylift reads no {min(unsupported)}. Save those rows to a file")
    if not isinstance(mapping := info.get("columns") or {}, dict):
        raise flags.error(flag, f"has columns that are not an object: {json.dumps(mapping)}")
    columns = data.column_names(flags, flag, mapping | {"tags": info.get("tags")})
    if "file_name" in info:
        return str(Path(folder, str(info["file_name"]))), columns
    if "hf_hub_url" not in info:
        raise SkyliftError(f"{flags[flag]}: a data set needs a file_name or a hf_hub_url.")
    query = "&".join(f"{ours}={info[key]}" for ours, key in (("config", "subset"), ("split", "split")) if key in info)
    return f"hf://{info['hf_hub_url']}?{query}".rstrip("?"), columns


def _comma_separated(flags: Flags, name: str) -> list[str]:
    return [part.strip() for value in flags.values(name) for part in value.split(",")]


def _lora(flags: Flags) -> dict[str, Any]:
    if flags.choice("finetuning-type", ("lora", "full"), "lora") == "full":
        settings = "lora-rank lora-alpha lora-dropout lora-target additional-target use-rslora use-dora"
        flags.skip("every weight is trained", settings)
        return {}
    rank = flags.integer("lora-rank", 8)
    options = {"lora.rank": rank, "lora.alpha": flags.number("lora-alpha", 2 * rank)}
    options["lora.dropout"] = flags.number("lora-dropout", 0.0)
    options |= {"lora.rslora": flags.on("use-rslora"), "lora.dora": flags.on("use-dora")}
    for name, key in (("lora-target", "lora.targets"), ("additional-target", "lora.full")):
        options[key] = [module for module in _comma_separated(flags, name) if module != "all"]
    if "quantization-bit" in flags:
        for name, only in (("bit", "4"), ("method", "bnb"), ("type", "nf4")):
            flags.choice(f"quantization-{name}", (only,), only)
        options["quant.base"] = "nf4"
    return options


def _media(flags: Flags, columns: dict[str, str]) -> dict[str, Any]:
    pixel_limits = flags.matching("*-pixels")
    if not (pixel_limits or columns.keys() & set(MEDIA) or any(f"freeze-{name}" in flags for name in _MODEL_PARTS)):
        return {}
    frozen = [part for name, part in _MODEL_PARTS.items() if flags.on(f"freeze-{name}", default=part != "language")]
    return {"media.freeze": frozen} | data.pixel_limits(flags)
