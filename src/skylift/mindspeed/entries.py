"""The programs that Skylift stands in for, and how each one's command line is read."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from skylift.errors import SkyliftError
from skylift.mindspeed import configs, conversion, rl, tools, trainer, training
from skylift.mindspeed.flags import Flag, Flags, from_words
from skylift.mindspeed.translation import Setting, Translation, TranslationResult

Words = list[tuple[str, str]]  # each with its file and line

_MODEL = ("model", "megatron")
_IDLE = {"training": "only training reads it"}
# kind: (its rules, its sections of fates.yaml, the sections that it has no use for)
KINDS: dict[str, tuple[Callable[[Flags, Setting], list[Translation]], tuple[str, ...], dict[str, str]]] = {
    "training": (training.job, ("training", *_MODEL), {}),
    "inference": (tools.inference, ("inference", *_MODEL), _IDLE),
    "evaluation": (tools.evaluation, ("evaluation", *_MODEL), _IDLE),
    "preprocess": (tools.preprocess, ("preprocess",), {}),
    "convert": (conversion.job, ("convert",), {}),
    "fsdp2": (trainer.fsdp2, ("fsdp2", "trainer"), {}),
    "fsdp2 chat": (trainer.fsdp2_chat, ("fsdp2", "trainer"), {}),
    "llama-factory": (trainer.llama_factory, ("llama-factory", "trainer"), {}),
    "rl": (rl.mindspeed, ("rl", "training", *_MODEL), {}),
    "verl": (rl.verl, ("verl",), {}),
}
ENTRIES = {
    "preprocess_data.py": "preprocess",
    **dict.fromkeys(("convert_ckpt.py", "convert_ckpt_v2.py"), "convert"),
    **dict.fromkeys(("convert_ckpt_deepseek3.py", "convert_ckpt_deepseek3_mcore2hf.py"), "convert"),
    **dict.fromkeys(("pretrain_gpt.py", "posttrain_gpt.py", "pretrain_deepseek4.py"), "training"),
    **dict.fromkeys(("inference.py", "inference_deepseek4.py"), "inference"),
    "evaluation.py": "evaluation",
    "train_fsdp2.py": "fsdp2",
    "inference_fsdp2.py": "fsdp2 chat",
}
# These are only translated.
OTHERS = dict.fromkeys(("rlhf_gpt.py", "train_grpo.py", "train_dapo.py", "train_ppo.py", "train_dpo.py"), "rl")
OTHERS |= {"llamafactory-cli": "llama-factory", "verl.trainer.main_ppo": "verl", "recipe.dapo.main_dapo": "verl"}


def translated(kind: str, given: Sequence[Flag], setting: Setting) -> TranslationResult:
    rules, sections, idle = KINDS[kind]
    flags = Flags(given, sections, idle)
    own = flags.own_options()
    jobs = rules(flags, setting)
    if own and kind == "convert":
        raise SkyliftError(f"--{min(own)} has no effect on a conversion.")
    for index, job in enumerate(jobs):
        options = job.options | ({"steps": None, "epochs": None} if own.keys() & {"steps", "epochs"} else {}) | own
        if "model_config" in own:
            options["model_config"] = job.options.get("model_config", {}) | own["model_config"]
        jobs[index] = replace(job, options=options)
    return TranslationResult(flags, jobs)


def command(words: Words, setting: Setting, near: Sequence[Path] = ()) -> tuple[str, list[Flag]]:
    """(the kind, the flags) of the entry's arguments. Files are also looked for in the folders `near`."""
    kind = (ENTRIES | OTHERS)[setting.entry]
    if kind == "verl":
        return kind, configs.verl(configs.hydra(words))
    if kind == "rl":
        given = configs.hydra(words)
        names = [flag.text for flag in given if flag.name == "config-name"]
        if not names:
            raise SkyliftError(f"{setting.entry} needs --config-name.")
        name = f"{names[-1].removesuffix('.yaml')}.yaml"
        file = _found([f"configs/rlhf/{name}", f"configs/{name}"], near)
        return kind, configs.mindspeed_rl(configs.read(file) + given, file.parent)
    if kind == "llama-factory":
        if [word for word, _ in words[:1]] != ["train"]:
            raise SkyliftError("of llamafactory-cli, only `train` is translated.")
        words = words[1:]
    positional, flags = from_words(words)
    if positional and kind in ("fsdp2", "fsdp2 chat", "llama-factory"):
        flags = configs.read(_found([positional.pop(0)], near)) + flags
    if kind == "llama-factory":
        flags, positional = flags + configs.hydra(words[1 : len(positional) + 1]), []
    if positional:
        raise SkyliftError(f"{positional[0]!r} is not expected after {setting.entry}: it takes flags.")
    return kind, configs.fsdp2(flags) if kind.startswith("fsdp2") else flags


def _found(names: list[str], near: Sequence[Path]) -> Path:
    places = [folder / name for folder in (Path(), *near) for name in names]
    if not (file := next((path for path in places if path.is_file()), None)):
        raise SkyliftError(f"the config {names[0]} does not exist. Run this from where the script is run.")
    return file
