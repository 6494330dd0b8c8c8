"""A launch script or another trainer's config, as a Skylift config. Nothing in it is run."""

import os
import re
import shlex
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import yaml

from skylift.config.changed import DEFAULTS
from skylift.config.rules import checked
from skylift.config.values import build, flatten, nest
from skylift.console import printable
from skylift.errors import SkyliftError
from skylift.mindspeed import configs, entries, shell
from skylift.mindspeed.counting import counted
from skylift.mindspeed.flags import Flags, from_words
from skylift.mindspeed.translation import Setting, Translation, TranslationResult

UNFINISHED = "This is yet to be put right:"
_WIDTH = 120


def translate(path: Path) -> list[TranslationResult]:
    """One for each command of a script."""
    with _at(path):
        found = [_config(path)] if path.suffix.lower() in (".yaml", ".yml", ".json") else _script(path)
    for each in found:
        each.jobs[:] = [counted(job, each.flags, running=False) for job in each.jobs]
        for fate in each.flags.fates():
            if re.search(r"\$[({]|`" if fate.verdict == "mapped" else r"(^| )(\$[({]|`)", fate.flag.text):
                each.flags.change(
                    f"{fate.flag} is followed by something that only running could tell: {fate.flag.text}"
                )
        for job in (job for job in each.jobs if job.command == "train"):
            try:
                checked(build(flatten(job.options)))
            except SkyliftError as error:
                each.flags.change(f"{UNFINISHED} {error}")
    return found


def _config(path: Path) -> TranslationResult:
    flags, setting = configs.read(path), Setting(path.name)
    names = configs.sections(flags)
    if names & {"megatron_training", "actor_config"}:
        return entries.translated("rl", configs.mindspeed_rl(flags, path.parent), setting)
    if "actor_rollout_ref" in names:
        return entries.translated("verl", configs.verl(flags), setting)
    if "model_name_or_path" in names and not names & {"export_dir", "infer_backend"}:
        return entries.translated("llama-factory", flags, setting)
    if "output_prefix" in names:
        return entries.translated("preprocess", flags, setting)
    if {"model", "training"} <= names:
        return entries.translated("fsdp2", configs.fsdp2(flags), setting)
    raise SkyliftError(
        f"{path}, line 1: this is no training config of MindSpeed RL, train_fsdp2.py, LLaMA-Factory or veRL."
    )


@contextmanager
def _at(place: Path | str) -> Iterator[None]:
    """For the errors that name no line of their own."""
    try:
        yield
    except SkyliftError as error:
        raise SkyliftError(
            str(error) if ", line " in str(error) or str(error).startswith(str(place)) else f"{place}: {error}"
        ) from None


def _script(path: Path) -> list[TranslationResult]:
    script, known, found = shell.read(path, os.environ), entries.ENTRIES | entries.OTHERS, []
    for first in (command[0] for command in script.commands if command[0].text.startswith("--")):
        raise SkyliftError(
            f"{first.place}: {first.text} is cut off from its command. End the line before in a backslash."
        )
    for command in script.commands:
        words = [(word.text, word.place) for word in command]
        at = next((index for index, (word, _) in enumerate(words) if word.rpartition("/")[2] in known), None)
        if at is None or words[0][0] in ("echo", "cp", "ls", "cat", "grep", "pkill"):
            continue
        launcher = from_words(words[:at], "torchrun.")[1]
        launcher = [replace(flag, words=flag.words[:1]) for flag in launcher]
        sizes = Flags(launcher, ())
        each = sizes.text("torchrun.nproc-per-node", "1")
        machines = "".join(flag.text for flag in launcher if flag.name == "torchrun.nnodes") or "1"
        processes = int(each) * int(machines) if launcher and each.isdecimal() and machines.isdecimal() else None
        setting = Setting(words[at][0].rpartition("/")[2], processes)
        with _at(words[at][1]):
            kind, flags = entries.command(words[at + 1 :], setting, path.absolute().parents)
            found.append(_launched(entries.translated(kind, launcher + flags, setting), each, machines))
    if not found:
        raise SkyliftError(f"{path} runs none of the programs that Skylift stands in for: {', '.join(known)}.")
    for name, place in script.unset.items():
        found[0].flags.change(f"{place}: ${name} is not set, and was taken as empty.")
    for name, place in script.unused().items():
        found[0].flags.change(f"{place}: the flags in ${name} are given to no command.")
    for word in script.passed_over:
        found[0].flags.change(f"{word.place}: {word.text} is in a branch that is not taken.")
    return found


def _launched(translation: TranslationResult, each: str, machines: str) -> TranslationResult:
    flags, name = translation.flags, "torchrun.nproc-per-node"
    if translation.jobs and translation.jobs[0].command == "train" and machines == "1" and each.isdecimal():
        translation.jobs[0].options.setdefault("nproc", flags.count(name))
        return translation
    flags.skip("it is the launcher's, and stays with it", name)
    if machines != "1":
        flags.change(f"Start it by torchrun on {machines} machines, with `-m skylift` as the program.")
    return translation


def as_yaml(job: Translation) -> str:
    """Only what differs from the defaults."""
    values = {key: value for key, value in flatten(job.options).items() if value != DEFAULTS[key]}
    ordered = nest({key: values[key] for key in DEFAULTS if key in values})
    text = yaml.safe_dump(ordered, sort_keys=False, allow_unicode=True, default_flow_style=None, width=_WIDTH)
    return text if values else ""


def rendered(translation: TranslationResult, path: Path) -> str:
    """The config of the last job, and as comments the commands, what changes, and the fate of every flag."""
    last, flags = translation.jobs[-1], translation.flags
    lines = [f"Translated from {path}. To run it:"]
    if last.described_by and last.command != "train":
        lines += [f"  skylift convert --model {shlex.quote(last.options['model'])} --config "
                  f"{shlex.quote(last.described_by)} --output FOLDER, and give FOLDER as the model"]  # fmt: skip
    for job in translation.jobs:
        own = {key: value for key, value in job.options.items() if value != last.options.get(key)}
        words = [word for key, value in own.items() for word in (f"--{key.replace('_', '-')}", str(value))]
        words += ["--data", "PROMPTS"] * (job.command == "generate")
        if job.command == "train":
            words += ["--config", job.described_by] if job.described_by else []
        lines += [
            "  " + shlex.join(["skylift", job.command, *["THIS_FILE"] * bool(job.options), *words, *job.arguments])
        ]
    lines += ["", "What changes:"] * bool(flags.changes) + [_item(change) for change in flags.changes]
    groups: dict[tuple[str, str], list[str]] = {}
    for fate in flags.fates():
        groups.setdefault((fate.verdict, fate.reason), []).append(fate.flag.spelling)
    fates = []
    for verdict, title in (("mapped", "Mapped to"), ("not needed", "Not needed, because")):
        fates += ["", title] + [
            _item(f"{x}: {' '.join(names)}") for (kind, x), names in groups.items() if kind == verdict
        ]
    return f"{_comment(lines)}\n{as_yaml(last)}{_comment(fates)}"


def _item(text: str) -> str:
    indents = {"initial_indent": "  - ", "subsequent_indent": "    "}
    return textwrap.fill(text, _WIDTH - 2, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _comment(lines: list[str]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in printable("\n".join(lines)).splitlines())
