"""The programs that Skylift stands in for, and how to read their arguments. Importing this does not import torch."""

from collections.abc import Sequence
from pathlib import Path

from skylift.errors import SkyliftError
from skylift.mindspeed import configs
from skylift.mindspeed.flags import Flag, Flags, Invocation, parse_flags
from skylift.mindspeed.mm import diffusers_programs, settings
from skylift.mindspeed.shell import Word

# For each kind of program, its sections of the flag tables.
SECTIONS = {
    "training": ("training", "model", "megatron"),
    "inference": ("inference", "model", "megatron"),
    "evaluation": ("evaluation", "model", "megatron"),
    "preprocess": ("preprocess",),
    "convert": ("convert",),
    "fsdp2": ("fsdp2", "trainer"),
    "fsdp2 chat": ("fsdp2", "trainer"),
    "llama-factory": ("llama-factory", "trainer"),
    "rl": ("rl", "training", "model", "megatron"),
    "verl": ("verl",),
    "mm": ("mm understanding", "mm megatron", "mm", "training", "megatron"),
    "mm fsdp2": ("mm fsdp2", "mm understanding", "mm"),
    "mm ocr": ("mm ocr", "mm"),
    "mm sora": ("mm sora", "mm megatron", "mm", "training", "megatron"),
    "mm ltx2": ("mm ltx2", "mm fsdp2", "mm"),
    "mm dance": ("mm dance", "mm"),
    "diffusers": ("diffusers",),
    "diffsynth": ("diffsynth",),
}
TRAINING = ("training", "fsdp2", "diffusers", "diffsynth", *(kind for kind in SECTIONS if kind.startswith("mm")))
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
    **dict.fromkeys(diffusers_programs.PROGRAMS, "diffusers"),
    "qwen_image/model_training/train.py": "diffsynth",
}
TRANSLATABLE = RUNNABLE | {
    **dict.fromkeys(("rlhf_gpt.py", "train_grpo.py", "train_dapo.py", "train_ppo.py", "train_dpo.py"), "rl"),
    "llamafactory-cli": "llama-factory",
    **dict.fromkeys(("verl.trainer.main_ppo", "recipe.dapo.main_dapo"), "verl"),
}


def program_of(path: str) -> str | None:
    return next((name for name in TRANSLATABLE if f"/{path}".endswith(f"/{name}")), None)


def flags_of(kind: str, given: list[Flag], invocation: Invocation) -> tuple[str, Flags]:
    """The flags, and the kind: MindSpeed-MM's FSDP2 trainer is one program for language models and for LTX-2."""
    if kind == "mm fsdp2" and any(flag.name == "model.model-id" and flag.text == "ltx2" for flag in given):
        kind = "mm ltx2"
    return kind, Flags(given, SECTIONS[kind], invocation)


def parse(program: str, words: list[Word], search: Sequence[Path] = ()) -> list[Flag]:
    """The settings in a program's arguments, and in the config files that they name."""
    kind = TRANSLATABLE[program]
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
