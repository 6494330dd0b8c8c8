"""train_fsdp2.py and LLaMA-Factory, whose options both descend from the Trainer of transformers."""

import json
from pathlib import Path
from typing import Any

from skylift.data.columns import MEDIA
from skylift.errors import SkyliftError
from skylift.mindspeed import rows, training
from skylift.mindspeed.flags import Flags
from skylift.mindspeed.translation import Setting, Translation
from skylift.models.source import read_json

_STAGES = {"pt": "pretrain", "sft": "sft", "dpo": "dpo", "kto": "dpo", "rm": "reward"}
_OPTIMIZERS = dict.fromkeys(("adamw", "fused_adamw", "adamw_torch", "adamw_torch_fused"), "adamw") | {"muon": "muon"}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_FSDP2 = {"lr": 1e-5, "optim.weight_decay": 0.01, "optim.beta2": 0.95, "checkpoint.keep": 3}
_FROZEN = {"vision-tower": "encoder", "multi-modal-projector": "projector", "language-model": "language"}


def fsdp2(flags: Flags, setting: Setting) -> list[Translation]:
    options = _FSDP2 | _common(flags, setting, "./configs/fsdp2/data", "cosine")
    options["precision"] = flags.choice("param-dtype", {name: name for name in ("bf16", "fp16", "fp32")}, "bf16")
    if flags.text("quant-recipe-name"):
        options["precision"] = flags.choice("quant-recipe-name", {"mxfp8": "fp8"}, "mxfp8")
    if options["optim.schedule"] == "cosine":
        options["optim.min_lr"] = flags.number("min-lr", 1e-6)
    else:
        flags.skip("only the cosine schedule has it", "min-lr")
    if not flags.on("calculate-per-token-loss") and options["method"] == "sft":
        flags.change("The loss is the mean over the step's tokens, as with calculate_per_token_loss.")
    options |= training.validation(flags, None)
    for name, key in (("indexer-loss-coeff", "indexer_weight"), ("router-aux-loss-coef", "moe.aux_weight")):
        options |= {key: weight} if (weight := flags.number(name)) else {}
    flags.skip("only inference reads it", "max-new-tokens do-sample")
    options.pop("rl.max_new_tokens", None)
    return [_job(flags, options, 0.03)]


def fsdp2_chat(flags: Flags, _: Setting) -> list[Translation]:
    given = flags.options()
    options = {"model": given.get("model", ""), "rl.max_new_tokens": given.get("rl.max_new_tokens", 512)}
    options["rl.temperature"] = float(flags.on("do-sample"))
    flags.change("The model is not divided: it must fit on one device.")
    used = ("model-name-or-path", "max-new-tokens", "do-sample")
    flags.skip("only training reads it", " ".join(x for x in flags.matching("*") if x not in used and flags.knows(x)))
    return [Translation("chat", options)]


def llama_factory(flags: Flags, setting: Setting) -> list[Translation]:
    options = {"lr": 5e-5, **_common(flags, setting, "data", "linear"), **_lora(flags)}
    options |= _media(flags, options["data.columns"])
    halves = {"fp8": "fp8", "pure-bf16": "bf16", "bf16": "bf16", "fp16": "fp16"}
    options["precision"] = [*(kind for name, kind in halves.items() if flags.on(name)), "fp32"][0]
    if adapter := flags.text("adapter-name-or-path"):
        options["model"] = adapter
    if workers := flags.count("ray-num-workers"):
        options["nproc"] = workers
    flags.choice("eval-strategy", {"steps": None, "no": None, "epoch": None}, "steps")
    if options.get("data.validation") or options.get("eval_data"):
        options["eval_every"] = flags.count("eval-steps", 100)
    else:
        flags.skip("no data is held out", "eval-steps eval-strategy")
    if flags.text("stage") == "kto":
        options |= {"dpo.loss": "kto", "dpo.beta": flags.number("pref-beta", 0.1)}
        options["dpo.desirable_weight"] = flags.number("kto-chosen-weight", 1.0)
        options["dpo.undesirable_weight"] = flags.number("kto-rejected-weight", 1.0)
    elif options["method"] == "dpo":
        loss = flags.choice("pref-loss", {x: x for x in ("sigmoid", "hinge", "ipo", "orpo", "simpo")}, "sigmoid")
        options |= {"dpo.loss": loss, "dpo.beta": flags.number("pref-beta", 0.1)}
        options["dpo.label_smoothing"] = flags.number("dpo-label-smoothing", 0.0)
        options["dpo.margin"] = flags.number("simpo-gamma", 0.5) if loss == "simpo" else 0.5
    return [_job(flags, options, 0.0)]


def _common(flags: Flags, setting: Setting, data_folder: str, schedule: str) -> dict[str, Any]:
    options = {"seed": 42, "method": flags.choice("stage", _STAGES, "sft"), **flags.options()}
    if flags.on("train-from-scratch"):
        flags.change("For random weights, the model's folder must have a config and a tokenizer, and no weights.")
        if any(Path(options.get("model", "")).expanduser().glob("*.safetensors")):
            flags.refuse("train-from-scratch", "give a folder that has the config and the tokenizer, and no weights")
    if flags.text("tokenizer-name-or-path", options.get("model", "")).rstrip("/") != options.get("model", "").rstrip(
        "/"
    ):
        flags.change("The tokenizer is the one in the model's folder.")
    options |= _data(flags, options["method"], flags.text("dataset-dir", data_folder), setting)
    options["batch_size"] = _batch_size(flags, options, setting)
    if (steps := flags.count("max-steps", -1, -1)) > 0:
        options["steps"] = steps
        flags.skip("the number of steps is given", "num-train-epochs")
    else:
        options["epochs"] = flags.number("num-train-epochs", 3)
    options["optim.schedule"] = flags.choice("lr-scheduler-type", _SCHEDULES, schedule)
    options["optim.name"] = "muon" if flags.on("use-muon") else flags.choice("optimizer", _OPTIMIZERS, "adamw")
    options["optim.warmup"] = flags.count("warmup-steps", 0, 0)
    options["shuffle"] = not flags.on("disable-shuffling")
    if flags.on("recompute"):
        options["memory.recompute"] = "full"
    modes = {"ulysses": "ulysses", "ring": "ring", "kvallgather": "ring"}
    mode = flags.choice("cp-type", modes, "ulysses")
    return options | ({"parallel.cp_mode": mode} if options.get("parallel.cp", 1) > 1 else {})


def _batch_size(flags: Flags, options: dict[str, Any], setting: Setting) -> int:
    each = flags.count("per-device-train-batch-size", 8) * flags.count("gradient-accumulation-steps", 1)
    shared = options.get("parallel.tp", 1) * options.get("parallel.cp", 1) * options.get("parallel.pp", 1)
    sharded = flags.count("fsdp-size", 1)
    processes = setting.processes or flags.trial().count("ray-num-workers")
    if not processes:
        flags.change(f"batch_size assumes a data-parallel size of {max(1, sharded // shared)}. Scale it to yours.")
    return int(each * max(1, (processes or sharded) // shared))


def _job(flags: Flags, options: dict[str, Any], warmup: float) -> Translation:
    packed = any([flags.on("packing"), flags.on("neat-packing")]) and options["method"] != "pretrain"
    if packed:
        flags.change("A sample never sees another of its pack.")
    share = flags.number("warmup-ratio", warmup) * (not options["optim.warmup"])
    limit = flags.count("max-samples")
    return Translation("train", options, packed=packed, warmup_share=share, row_limit=limit)


def _data(flags: Flags, method: str, folder: str, setting: Setting) -> dict[str, Any]:
    entries = _entries(flags, "dataset", folder, setting)
    options: dict[str, Any] = {"data.files": [path for path, _ in entries]}
    if held_out := _entries(flags, "eval-dataset", folder, setting):
        options["eval_data"] = [path for path, _ in held_out]
    mapping: dict[str, str] = {}
    for _, own in entries + held_out:
        if any(mapping.setdefault(standard, name) != name for standard, name in own.items()):
            flags.refuse("dataset", "its data sets name a column differently, and one run has one set of names")
    apart = [flags.on("reset-attention-mask"), flags.trial().on("neat-packing")]
    if method == "pretrain":
        mapping = {"text": mapping["instruction"]} if mapping.get("instruction", "text") != "text" else {}
        mapping = rows.text_alone(entries[0][0], mapping) if entries else mapping
        options["data.cross_document_attention"] = not any(apart)
        flags.skip("plain text takes no template", "template enable-thinking")
    else:
        options |= rows.template(flags, "template")
    flags.skip("every document and answer gets its end token", "append-eod")
    if flags.text("mix-strategy", "concat") != "concat":
        options["data.weights"] = flags.numbers("interleave-probs") or [1] * len(entries)
    return options | {"data.columns": mapping}


def _entries(flags: Flags, name: str, folder: str, setting: Setting) -> list[tuple[str, dict[str, str]]]:
    """(where it is, its columns) for each data set. They are described in place, or named from dataset_info.json."""
    text, index = " ".join(flags.words(name)), Path(folder, "dataset_info.json")
    if text.startswith("{"):
        return [_entry(flags, name, flags.mapping(name), "")]
    names = [part.strip() for word in flags.words(name) for part in word.split(",")]
    if names and not index.is_file():
        if setting.running:
            raise flags.error(name, f"names data sets of {index}, which does not exist. Set dataset_dir")
        flags.change(f"{index} cannot be read here, so the data sets' names stand where their files should.")
        return [(each, {}) for each in names]
    known = read_json(index) if names else {}
    if missing := [each for each in names if not isinstance(known.get(each), dict)]:
        raise flags.error(name, f"names {missing[0]}, which {index} does not describe")
    return [_entry(flags, name, known[each], folder) for each in names]


def _entry(flags: Flags, name: str, facts: dict[str, Any], folder: str) -> tuple[str, dict[str, str]]:
    if odd := facts.keys() & {"script_url", "cloud_file_name", "num_samples", "folder"}:
        flags.refuse(name, f"Skylift reads no {min(odd)}. Save those rows to a file")
    if not isinstance(mapping := facts.get("columns") or {}, dict):
        raise flags.error(name, f"has columns that are not an object: {json.dumps(mapping)}")
    own = rows.columns(flags, name, mapping | {"tags": facts.get("tags")})
    if "file_name" in facts:
        return str(Path(folder, str(facts["file_name"]))), own
    if "hf_hub_url" not in facts:
        raise SkyliftError(f"{flags[name]}: a data set needs a file_name or a hf_hub_url.")
    query = "&".join(f"{key}={facts[x]}" for key, x in (("config", "subset"), ("split", "split")) if x in facts)
    return f"hf://{facts['hf_hub_url']}?{query}".rstrip("?"), own


def _lora(flags: Flags) -> dict[str, Any]:
    if not flags.choice("finetuning-type", {"lora": True, "full": False}, "lora"):
        flags.skip("every weight is trained", "lora-rank lora-alpha lora-dropout lora-target additional-target")
        return {}
    rank = flags.count("lora-rank", 8)
    options = {"lora.rank": rank, "lora.alpha": flags.number("lora-alpha", 2 * rank)}
    options["lora.dropout"] = flags.number("lora-dropout", 0.0)
    for name, key in (("lora-target", "lora.targets"), ("additional-target", "lora.full")):
        options[key] = [part.strip() for word in flags.words(name) for part in word.split(",") if part != "all"]
    if "quantization-bit" in flags:
        for name, only in (("bit", "4"), ("method", "bnb"), ("type", "nf4")):
            flags.choice(f"quantization-{name}", {only: None}, only)
        options["quant.base"] = "nf4"
    return options


def _media(flags: Flags, columns: dict[str, str]) -> dict[str, Any]:
    limits = {name: flags.count(name) for name in flags.matching("*-pixels")}
    if not (limits or columns.keys() & set(MEDIA) or any(f"freeze-{part}" in flags for part in _FROZEN)):
        return {}
    frozen = [ours for part, ours in _FROZEN.items() if flags.on(f"freeze-{part}", ours != "language")]
    if limits:
        flags.change("Images keep the size limits of the model's processor. Set them with media.processor.")
    return {"media.freeze": frozen}
