"""The programs and config files that Skylift stands in for, and which function translates each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from skylift.config.changed import DEFAULTS
from skylift.errors import SkyliftError
from skylift.mindspeed import configs, hf_trainer, rl, tools, training
from skylift.mindspeed.flags import Flag, Flags, Invocation, parse_flags
from skylift.mindspeed.mm import accelerate, generation, settings, understanding
from skylift.mindspeed.shell import Word
from skylift.mindspeed.translation import Translation

# For each kind of program: the function that translates it, and its sections of flag_table.yaml.
KINDS: dict[str, tuple[Callable[[Flags], list[Translation]], tuple[str, ...]]] = {
    "training": (training.translate, ("training", "model", "megatron")),
    "inference": (tools.inference, ("inference", "model", "megatron")),
    "evaluation": (tools.evaluation, ("evaluation", "model", "megatron")),
    "preprocess": (tools.preprocess, ("preprocess",)),
    "convert": (tools.convert, ("convert",)),
    "fsdp2": (hf_trainer.fsdp2, ("fsdp2", "trainer")),
    "fsdp2 chat": (hf_trainer.fsdp2_chat, ("fsdp2", "trainer")),
    "llama-factory": (hf_trainer.llama_factory, ("llama-factory", "trainer")),
    "rl": (rl.mindspeed_rl, ("rl", "training", "model", "megatron")),
    "verl": (rl.verl, ("verl",)),
    "mm": (understanding.megatron, ("mm understanding", "mm megatron", "mm", "training", "megatron")),
    "mm fsdp2": (understanding.fsdp2, ("mm fsdp2", "mm understanding", "mm")),
    "mm ocr": (understanding.deepseek_ocr, ("mm ocr", "mm")),
    "mm sora": (generation.sora, ("mm sora", "mm megatron", "mm", "training", "megatron")),
    "mm ltx2": (generation.ltx2, ("mm ltx2", "mm fsdp2", "mm")),
    "mm dance": (generation.dance_grpo, ("mm dance", "mm")),
    "diffusers": (accelerate.diffusers, ("diffusers",)),
    "diffsynth": (accelerate.diffsynth, ("diffsynth",)),
}
TRAINING = ("training", "fsdp2", "diffusers", "diffsynth", *(kind for kind in KINDS if kind.startswith("mm")))
# A program is known by how its path ends.
RUNNABLE = {
    "preprocess_data.py": "preprocess",
    **dict.fromkeys(("convert_ckpt.py", "convert_ckpt_v2.py"), "convert"),
    **dict.fromkeys(("convert_ckpt_deepseek3.py", "convert_ckpt_deepseek3_mcore2hf.py"), "convert"),
    **dict.fromkeys(("pretrain_gpt.py", "posttrain_gpt.py", "pretrain_deepseek4.py"), "training"),
    **dict.fromkeys(("inference.py", "inference_deepseek4.py"), "inference"),
    "evaluation.py": "evaluation",
    "train_fsdp2.py": "fsdp2",
    "inference_fsdp2.py": "fsdp2 chat",
    **dict.fromkeys((f"pretrain_{name}.py" for name in ("vlm", "transformers", "qwen3_5", "internvl", "omni")), "mm"),
    **dict.fromkeys(("fsdp/train/trainer.py", "funasr/trainer.py", "cosyvoice3/train.py"), "mm fsdp2"),
    "finetune_ocr2.py": "mm ocr",
    **dict.fromkeys(("pretrain_sora.py", "posttrain_sora_dpo.py"), "mm sora"),
    "posttrain_flux_dancegrpo.py": "mm dance",
    **dict.fromkeys(accelerate.PROGRAMS, "diffusers"),
    "qwen_image/model_training/train.py": "diffsynth",
}
TRANSLATABLE = RUNNABLE | {
    **dict.fromkeys(("rlhf_gpt.py", "train_grpo.py", "train_dapo.py", "train_ppo.py", "train_dpo.py"), "rl"),
    "llamafactory-cli": "llama-factory",
    **dict.fromkeys(("verl.trainer.main_ppo", "recipe.dapo.main_dapo"), "verl"),
}
Result = tuple[Flags, list[Translation]]  # one program may become several commands, such as one for each eval task


def program_of(path: str) -> str | None:
    return next((name for name in TRANSLATABLE if f"/{path}".endswith(f"/{name}")), None)


def translate_command(
    words: list[Word], invocation: Invocation, launcher: Sequence[Flag] = (), search: Sequence[Path] = ()
) -> Result:
    """`words` are the program's arguments. The config files that they name are also looked for in `search`."""
    kind = TRANSLATABLE[invocation.program]
    return _translate(kind, [*launcher, *_parse(kind, invocation.program, words, search)], invocation)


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
    if kind == "mm fsdp2" and any(flag.name == "model.model-id" and flag.text == "ltx2" for flag in given):
        kind = "mm ltx2"
    translate, sections = KINDS[kind]
    flags = Flags(given, sections, invocation)
    overrides, translations = flags.overrides(), translate(flags)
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


def _parse(kind: str, program: str, words: list[Word], search: Sequence[Path]) -> list[Flag]:
    if kind == "verl":
        return configs.verl(configs.parse_hydra(words))
    if kind == "rl":
        given = configs.parse_hydra(words)
        if not (names := [flag.text.removesuffix(".yaml") for flag in given if flag.name == "config-name"]):
            raise SkyliftError(f"{program} needs --config-name.")
        file = configs.find([f"configs/rlhf/{names[-1]}.yaml", f"configs/{names[-1]}.yaml"], search)
        return configs.mindspeed_rl(configs.read(file) + given, file.parent)
    if kind == "llama-factory" and not (words and words[0].text == "train"):
        raise SkyliftError("of llamafactory-cli, only `train` is translated.")
    positional, flags = parse_flags(words[1:] if kind == "llama-factory" else words)
    if positional and kind in ("fsdp2", "fsdp2 chat", "llama-factory", "mm", "mm fsdp2", "mm sora"):
        flags = configs.read(configs.find([positional.pop(0)], search)) + flags
    if kind == "llama-factory":  # train CONFIG NAME=VALUE ...
        return flags + configs.parse_hydra(words[2 : 2 + len(positional)])
    if positional:
        raise SkyliftError(f"{positional[0]!r} is not expected after {program}: it takes flags.")
    if kind.startswith("mm"):
        return settings.gather(flags, search)
    return configs.fsdp2(flags) if kind.startswith("fsdp2") else flags
