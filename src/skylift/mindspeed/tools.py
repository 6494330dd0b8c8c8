"""The entry points that do not train: preprocessing, inference and evaluation."""

from pathlib import Path
from typing import Any

from skylift.errors import SkyliftError
from skylift.mindspeed import model, rows
from skylift.mindspeed.flags import Flags
from skylift.mindspeed.training import precision
from skylift.mindspeed.translation import Setting, Translation

_SAMPLING = {"rl.max_new_tokens": 128, "rl.temperature": 0.5, "rl.top_p": 0.9}  # MindSpeed's defaults
_TASKS = {name: name for name in ("mmlu", "ceval", "cmmlu", "boolq", "bbh", "gsm8k")}
_TASKS |= {"mmlu_ppl": "mmlu", "human_eval": "humaneval"}
_GENERATED = ("bbh", "gsm8k", "humaneval")
_PROMPTS = (
    "prompt-type hf-chat-template no-chat-template enable-thinking alternative-prompt eval-language origin-postprocess"
)


def preprocess(flags: Flags, _: Setting) -> list[Translation]:
    options, prefix = flags.options() | {"model": model.tokenizer_folder(flags)}, flags.required("output-prefix")
    if not (options["model"] and "data.files" in options):
        raise SkyliftError("--input and --tokenizer-name-or-path are required.")
    method, mapping = rows.handled(flags, "pretrain")
    ends, packs = flags.on("append-eod"), [flags.on("pack"), flags.on("neat-pack")]
    flags.skip("rows are stored whole, and are cut and packed when they are trained on", "seq-length pack neat-pack")
    if method == "pretrain":
        prefix += f"_{mapping.get('text', 'text')}_document"
        mapping = rows.text_alone(options["data.files"][0], mapping)
        flags.skip("plain text takes no template", "prompt-type enable-thinking")
        if not ends:
            flags.change("Each document ends with the end-of-text token, as with --append-eod.")
    else:
        options |= rows.template(flags, "prompt-type")
        flags.skip("an answer ends as its template says", "append-eod")
        if any(packs):
            flags.change(
                "The rows are not packed. Training with --neat-pack, --pack or --reset-attention-mask packs them."
            )
    return [
        Translation("preprocess", options | {"data.columns": mapping}, ("--format", "megatron", "--output", prefix))
    ]


def _loaded(flags: Flags, setting: Setting) -> tuple[dict[str, Any], model.Model]:
    found = model.resolve(flags, setting, None)
    if (setting.processes or 1) > 1:
        flags.change("The model is not divided: it must fit on one device.")
    return flags.options() | found.options() | {"precision": precision(flags)}, found


def inference(flags: Flags, setting: Setting) -> list[Translation]:
    options, found = _loaded(flags, setting)
    options = _SAMPLING | options | rows.template(flags, "prompt-type")
    flags.skip("only evaluation reads it", "no-chat-template")
    if not (flags.on("hf-chat-template") or "prompt-type" in flags):
        options["data.chat_template"] = "none"
    if stops := flags.words("add-eos-token"):
        options["rl.stop"] = stops
    greedy = options | {"rl.temperature": 0.0, "rl.top_k": 0, "rl.top_p": 1.0}
    ways = {"greedy": ("generate", greedy), "do_sample": ("generate", options), "chat": ("chat", options)}
    if not (tasks := flags.words("task")):
        flags.change("Of the five tasks, the two with beam search are left out.")
    if unknown := set(tasks) - set(ways):
        flags.refuse("task", f"Skylift has no {min(unknown)}. It has {', '.join(ways)}")
    return [Translation(*ways[task], (), found.type, found.described_by) for task in tasks or ways if task in ways]


def evaluation(flags: Flags, setting: Setting) -> list[Translation]:
    options, found = _loaded(flags, setting)
    tasks, paths = flags.words("task"), flags.words("task-data-path")
    if not tasks or len(paths) not in (1, len(tasks)):
        raise SkyliftError("give --task, and one --task-data-path for each task.")
    if unknown := set(tasks) - set(_TASKS):
        flags.refuse("task", f"skylift eval has no {min(unknown)}, though lm-eval may. It has {', '.join(_TASKS)}")
    flags.accept(_PROMPTS)
    flags.change("The prompts are those of `skylift eval`, and choices are scored by likelihood: scores will differ.")
    flags.skip("nothing is drawn at random", "seed")
    options.pop("seed", None)
    length, jobs = options.pop("max_length", None), []
    if not any(_TASKS.get(task) in _GENERATED for task in tasks):
        flags.skip("choices are scored, not generated", "max-new-tokens")
    for task, path in zip(tasks, paths * len(tasks), strict=False):
        name, output = _TASKS.get(task, task), flags.text("output")
        values = {"task": name, "data": path, "max-length": length, "limit": flags.count("max-eval-samples")}
        values |= {"shots": flags.count("shots", least=0), "output": Path(output, task) if output else None}
        values["max-new-tokens"] = flags.count("max-new-tokens") if name in _GENERATED else None
        values["allow-code"] = "true" if name == "humaneval" and flags.on("allow-code") else None
        words = [word for key, value in values.items() if value is not None for word in (f"--{key}", str(value))]
        jobs.append(Translation("eval", options, tuple(words), found.type, found.described_by))
    return jobs
