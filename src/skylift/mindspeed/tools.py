"""Translates the programs that do not train: preprocessing, inference, evaluation and checkpoint conversion."""

from pathlib import Path
from typing import Any

from skylift.errors import SkyliftError
from skylift.mindspeed import data, model, parallel, training
from skylift.mindspeed.checkpoints import HF_SUBFOLDER, is_megatron
from skylift.mindspeed.flags import Flags, flag_table
from skylift.mindspeed.translation import Translation
from skylift.models.source import read_json

_SAMPLING_DEFAULTS = {"rl.max_new_tokens": 128, "rl.temperature": 0.5, "rl.top_p": 0.9}
_EVAL_TASKS = {name: name for name in ("mmlu", "ceval", "cmmlu", "boolq", "bbh", "gsm8k")}
_EVAL_TASKS |= {"mmlu_ppl": "mmlu", "human_eval": "humaneval"}
_GENERATIVE_TASKS = ("bbh", "gsm8k", "humaneval")
_LAYOUT_SWITCHES = ("moe-grouped-gemm", "moe-tp-extend-ep", "mla-mm-split")


def preprocess(flags: Flags) -> list[Translation]:
    options, prefix = flags.direct_options(), flags.required("output-prefix")
    options["model"] = model.tokenizer_folder(flags)
    if not (options["model"] and "data.files" in options):
        raise SkyliftError("--input and --tokenizer-name-or-path are required.")
    method, columns = data.handler(flags, "pretrain")
    options |= data.raw_options(flags, method, options["data.files"], columns)
    packs, _ = flags.any_on("pack neat-pack"), flags.on("append-eod")  # its value is checked even if it is not needed
    flags.skip("rows are stored whole, and are cut and packed when they are trained on", "seq-length pack neat-pack")
    if method == "pretrain":
        prefix += f"_{columns.get('text', 'text')}_document"
    else:
        flags.skip("an answer ends as its template says", "append-eod")
    if packs and method != "pretrain":
        flags.note("The rows are not packed. Training with --neat-pack, --pack or --reset-attention-mask packs them.")
    return [Translation("preprocess", options, ("--format", "megatron", "--output", prefix))]


def _model_options(flags: Flags) -> tuple[dict[str, Any], model.Model]:
    resolved = model.resolve(flags, None)
    if (flags.invocation.world_size or 1) > 1:
        flags.note("The model is not divided: it must fit on one device.")
    return flags.direct_options() | resolved.options() | {"precision": training.precision(flags)}, resolved


def inference(flags: Flags) -> list[Translation]:
    options, resolved = _model_options(flags)
    options = _SAMPLING_DEFAULTS | options | data.chat_template(flags, "prompt-type")
    flags.skip("only evaluation reads it", "no-chat-template")
    if not (flags.on("hf-chat-template") or "prompt-type" in flags):
        options["data.chat_template"] = "none"
    if stops := flags.values("add-eos-token"):
        options["rl.stop"] = stops
    greedy = options | {"rl.temperature": 0.0, "rl.top_k": 0, "rl.top_p": 1.0}
    commands = {"greedy": ("generate", greedy), "do_sample": ("generate", options), "chat": ("chat", options)}
    if not (tasks := flags.values("task")):
        flags.note("Of the five tasks, the two with beam search are left out.")
    if unknown := set(tasks) - set(commands):
        flags.refuse("task", f"Skylift has no {min(unknown)}. It has {', '.join(commands)}")
    chosen = [commands[task] for task in tasks or commands if task in commands]
    return [Translation(*command, (), resolved.type, resolved.config_folder) for command in chosen]


def evaluation(flags: Flags) -> list[Translation]:
    options, resolved = _model_options(flags)
    tasks, paths = flags.values("task"), flags.values("task-data-path")
    if not tasks or len(paths) not in (1, len(tasks)):
        raise SkyliftError("give --task, and one --task-data-path for each task.")
    if unknown := set(tasks) - set(_EVAL_TASKS):
        flags.refuse("task", f"skylift eval has no {min(unknown)}, though lm-eval may. It has {', '.join(_EVAL_TASKS)}")
    flags.accept(flag_table()["evaluation"]["derived"]["the prompts"])
    flags.note("The prompts are those of `skylift eval`, and choices are scored by likelihood: scores will differ.")
    flags.skip("nothing is drawn at random", "seed")
    options.pop("seed", None)
    max_length, translations = options.pop("max_length", None), []
    if not any(_EVAL_TASKS.get(task) in _GENERATIVE_TASKS for task in tasks):
        flags.skip("choices are scored, not generated", "max-new-tokens")
    for task, path in zip(tasks, paths * len(tasks), strict=False):
        name, output = _EVAL_TASKS.get(task, task), flags.text("output")
        values = {"task": name, "data": path, "max-length": max_length, "limit": flags.integer("max-eval-samples")}
        values |= {"shots": flags.integer("shots", least=0), "output": Path(output, task) if output else None}
        values["max-new-tokens"] = flags.integer("max-new-tokens") if name in _GENERATIVE_TASKS else None
        values["allow-code"] = "true" if name == "humaneval" and flags.on("allow-code") else None
        translations.append(Translation("eval", options, _arguments(values), resolved.type, resolved.config_folder))
    return translations


def _arguments(values: dict[str, Any]) -> tuple[str, ...]:
    """A command line. True is a bare flag, a list gives several values, and None, False and [] give nothing."""
    words = []
    for name, value in values.items():
        if value is not None and value is not False and value != []:
            words += [f"--{name}", *([] if value is True else value if isinstance(value, list) else [value])]
    return tuple(map(str, words))


def convert(flags: Flags) -> list[Translation]:
    source, target, program = flags.required("load-dir"), flags.required("save-dir"), flags.invocation.program
    default_from, default_to = ("mg", "hf") if "mcore2hf" in program else ("hf", "mg")
    to = flags.choice("save-model-type", {"hf": "hf", "mg": "megatron"}, default_to)
    from_megatron = flags.choice("load-model-type", ("hf", "mg"), default_from) == "mg"
    config_folders = [flags.text("hf-cfg-dir"), flags.text("hf-dir"), model.tokenizer_folder(flags)]
    if (adapter := flags.text("lora-load")) and Path(adapter, "run.json").expanduser().exists():
        source, adapter = adapter, ""  # a Skylift run knows its own base model
    if Path(source).expanduser().exists():
        from_megatron = is_megatron(source)
    if to == "hf" and (program == "convert_ckpt.py" or _config_file(target).exists()):
        config_folders.append(target)
        target = str(Path(target, "mg2hf"))
        if program != "convert_ckpt.py":
            flags.note(f"--save-dir holds a model, which is kept. The new one goes to {target}.")
    values: dict[str, Any] = {"model": source, "output": target, "to": to, "lora": adapter or None}
    config_folders = [x for x in config_folders if x and (_config_file(x).exists() or not flags.invocation.running)]
    if from_megatron and config_folders:
        values["config"] = config_folders[0]
    else:
        flags.skip("the source has its own config", "hf-cfg-dir hf-dir tokenizer-model")
    values["keep-adapter"] = flags.on("save-lora-to-hf")
    if values["keep-adapter"] and from_megatron:
        flags.refuse("save-lora-to-hf", "an adapter of Megatron can only be merged")
    if to == "megatron":
        values |= _layout(flags, config_folders + [str(Path(source, name)) for name in ("", HF_SUBFOLDER, "model")])
    else:
        if from_megatron:  # MindSpeed's converter does not record these two
            values["etp"] = flags.integer("expert-tensor-parallel-size")
            values["tp-extend-ep"] = flags.on("moe-tp-extend-ep")
        flags.skip_unread("a Hugging Face model is whole, and a checkpoint's files say how it was divided", "convert")
    return [Translation("convert", {}, _arguments(values))]


def _config_file(folder: str) -> Path:
    return Path(folder, "config.json").expanduser()


def _layout(flags: Flags, config_folders: list[str]) -> dict[str, Any]:
    """The layout flags of `skylift convert`."""
    values = {f"{x[0]}p": flags.integer(f"target-{x}-parallel-size") for x in ("tensor", "pipeline", "expert")}
    values["etp"] = flags.integer("expert-tensor-parallel-size")
    values |= {name.removeprefix("moe-"): flags.on(name) for name in _LAYOUT_SWITCHES}
    values["transformer-engine"] = flags.choice("transformer-impl", ("local", "transformer_engine"), "local") != "local"
    values["dualpipev"] = flags.choice("schedules-method", ("1f1b", "dualpipev"), "1f1b") == "dualpipev"
    values["mtp-layers"] = flags.integer("mtp-num-layers", 0, least=0)
    values |= {"pp-layers": flags.numbers("num-layer-list"), "noop-layers": flags.numbers("noop-layers")}
    layers = flags.integer("num-layers")
    if parallel.VPP_LAYERS not in flags:
        flags.skip("the source's own files say it", "num-layers")
        return values
    if not layers and (files := [file for file in map(_config_file, config_folders) if file.is_file()]):
        layers = int(read_json(files[0]).get("num_hidden_layers", 0)) + len(values["noop-layers"])
    if layers:
        return values | {"vpp": parallel.virtual_stages(flags, layers, values["pp"] or 1)}
    if flags.invocation.running:
        raise SkyliftError("no config.json says how many layers the model has. Give --hf-cfg-dir.")
    size = flags.integer(parallel.VPP_LAYERS)
    flags.note(f"The model cannot be read here. For N, put its layers, the empty ones too, over {size} times --pp.")
    return values | {"vpp": "N"}
