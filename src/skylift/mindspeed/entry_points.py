"""Translates a command or a config file, by the function for its kind of program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from skylift.config.changed import DEFAULTS
from skylift.errors import SkyliftError
from skylift.mindspeed import configs, hf_trainer, programs, rl, tools, training
from skylift.mindspeed.flags import Flag, Flags, Invocation
from skylift.mindspeed.mm import accelerate, generation, settings, understanding
from skylift.mindspeed.shell import Word
from skylift.mindspeed.translation import Translation

TRANSLATORS: dict[str, Callable[[Flags], list[Translation]]] = {
    "training": training.translate,
    "inference": tools.inference,
    "evaluation": tools.evaluation,
    "preprocess": tools.preprocess,
    "convert": tools.convert,
    "fsdp2": hf_trainer.fsdp2,
    "fsdp2 chat": hf_trainer.fsdp2_chat,
    "llama-factory": hf_trainer.llama_factory,
    "rl": rl.mindspeed_rl,
    "verl": rl.verl,
    "mm": understanding.megatron,
    "mm fsdp2": understanding.fsdp2,
    "mm ocr": understanding.deepseek_ocr,
    "mm sora": generation.sora,
    "mm ltx2": generation.ltx2,
    "mm dance": generation.dance_grpo,
    "diffusers": accelerate.diffusers,
    "diffsynth": accelerate.diffsynth,
}
Result = tuple[Flags, list[Translation]]  # one program may become several commands, such as one for each eval task


def translate_command(
    words: list[Word], invocation: Invocation, launcher: Sequence[Flag] = (), search: Sequence[Path] = ()
) -> Result:
    """`words` are the program's arguments. The config files that they name are also looked for in `search`."""
    given = [*launcher, *programs.parse(invocation.program, words, search)]
    return _translate(programs.TRANSLATABLE[invocation.program], given, invocation)


def translate_config(path: Path) -> Result:
    given = configs.read(path)
    if not (kind := configs.kind_of(given)):
        trainers = ", ".join(sorted(set(configs.TRAINERS.values())))
        raise SkyliftError(f"{path}, line 1: this is no training config of any of {trainers}.")
    if kind == "rl":
        given = configs.mindspeed_rl(given, path.parent)
    elif kind == "verl":
        given = configs.verl(given)
    elif kind == "fsdp2":
        given = configs.fsdp2(given)
    elif kind.startswith("mm"):
        given = settings.gather(given, path.absolute().parents)
    return _translate(kind, given, Invocation(path.name))


def _translate(kind: str, given: list[Flag], invocation: Invocation) -> Result:
    kind, flags = programs.flags_of(kind, given, invocation)
    overrides, translations = flags.overrides(), TRANSLATORS[kind](flags)
    if overrides and kind == "convert":
        raise SkyliftError(f"--{min(overrides)} has no effect on a conversion.")
    if overrides.keys() & {"steps", "epochs"}:  # either one replaces the script's length
        overrides = {"steps": None, "epochs": None} | overrides
    if overrides.keys() & {"optim.warmup", "optim.warmup_share"}:
        overrides = {key: DEFAULTS[key] for key in ("optim.warmup", "optim.warmup_share")} | overrides
    for index, translation in enumerate(translations):
        rows = {key: x for key, x in translation.rows.items() if key not in overrides}
        files = {key: [("held-out-" if key == "eval_data" else "") + x.file_name] for key, x in rows.items()}
        options = translation.options | files | overrides
        if "model_config" in overrides:
            options["model_config"] = translation.options.get("model_config", {}) | overrides["model_config"]
        translations[index] = replace(translation, options=options, rows=rows)
    return flags, translations
