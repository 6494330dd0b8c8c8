"""Translates a launch script or another trainer's config file into a Skylift config. Nothing in it is run."""

import os
import re
import shlex
import textwrap
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from skylift.config.changed import DEFAULTS
from skylift.config.values import build, flatten, nest
from skylift.console import printable
from skylift.dispatch import checked
from skylift.errors import SkyliftError
from skylift.mindspeed import launchers, shell
from skylift.mindspeed.counting import resolve_from_data
from skylift.mindspeed.entry_points import Result, translate_command, translate_config
from skylift.mindspeed.flags import Flags, Invocation
from skylift.mindspeed.programs import RUNNABLE, TRAINING, TRANSLATABLE, program_of
from skylift.mindspeed.translation import Translation

UNFINISHED = "This is yet to be put right:"
Words = list[shell.Word]
_BULLET = textwrap.TextWrapper(118, "  - ", "    ", break_long_words=False, break_on_hyphens=False)


def translate(path: Path) -> list[Result]:
    """One result for a config file, or one for each command of a script."""
    with _errors_at(path):
        results = [translate_config(path)] if path.suffix.lower() in (".yaml", ".yml", ".json") else _script(path)
    for flags, translations in results:
        translations[:] = [resolve_from_data(translation, flags, running=False) for translation in translations]
        for flag, status, _ in flags.translations():
            # An unexpanded $(...) matters in a value that is used, and as a word of its own, which may hold flags.
            is_said = flag in flags.left_open.values() or flag.name.startswith("torchrun.")
            if not is_said and re.search(r"\$[({]|`" if status == "mapped" else r"(^| )(\$[({]|`)", flag.text):
                flags.note(f"{flag} is followed by something that only running could tell: {flag.text}")
        for key, flag in flags.left_open.items():
            why = f"only running could tell {flag.text}" if flag.text else "it is blank"
            flags.note(f"Fill in {key}, for {flag}: {why}.")
        if translations and translations[0].command == "train" and "output" not in flags.left_open:
            try:
                checked(build(flatten(translations[0].options)))
            except SkyliftError as error:
                flags.note(f"{UNFINISHED} {error}")
    return results


def training_commands(path: Path) -> list[tuple[Words, shell.Word, Words]]:
    """For each command of a script that trains: the launcher's words, the program, and its arguments."""
    with _errors_at(path):
        return _commands(shell.read(path, os.environ), [x for x, kind in RUNNABLE.items() if kind in TRAINING])


def training_command(path: Path, extra: list[str], running: bool) -> Result:
    """The one command of MindSpeed-LLM in a script that trains, with `extra` after its own flags."""
    if len(commands := training_commands(path)) != 1:
        raise SkyliftError(f"{path} has {len(commands)} commands that train. Give a script with one.")
    ((torchrun, program, arguments),) = commands
    if RUNNABLE[program_of(program.text) or ""] not in ("training", "fsdp2"):
        raise SkyliftError(f"{program.location}: only MindSpeed-LLM's logs are read, and {program.text} is not of it.")
    return _launch(torchrun, program, [*arguments, *map(shell.Word, extra)], path, running)


@contextmanager
def _errors_at(location: Path | str) -> Iterator[None]:
    """Put `location` before the errors that name no line of their own."""
    try:
        yield
    except SkyliftError as error:
        if ", line " in str(error) or str(error).startswith(str(location)):
            raise
        raise SkyliftError(f"{location}: {error}") from None


def _commands(script: shell.Script, names: Container[str]) -> list[tuple[Words, shell.Word, Words]]:
    """For each command that runs one of these programs: the launcher's words, the program, and its arguments."""
    commands = []
    for first, *_ in script.commands:
        if first.text.startswith("--"):
            fix = "End the line before in a backslash."
            raise SkyliftError(f"{first.location}: {first.text} is cut off from its command. {fix}")
    for words in script.commands:
        programs = [at for at, word in enumerate(words) if program_of(word.text) in names]
        if programs and words[0].text not in ("echo", "cp", "ls", "cat", "grep", "pkill"):
            commands.append((words[: programs[0]], words[programs[0]], words[programs[0] + 1 :]))
    return commands


def _script(path: Path) -> list[Result]:
    script = shell.read(path, os.environ)
    if not (results := [_launch(*command, path) for command in _commands(script, TRANSLATABLE)]):
        raise SkyliftError(f"{path} runs none of the programs that Skylift stands in for. See `skylift mindspeed -h`.")
    flags, _ = results[0]
    for name, location in script.unset.items():
        flags.note(f"{location}: ${name} is not set, and was taken as empty.")
    for name, location in script.unused().items():
        flags.note(f"{location}: the flags in ${name} are given to no command.")
    for word in script.skipped_flags:
        flags.note(f"{word.location}: {word.text} is in a branch that is not taken.")
    return results


def _launch(torchrun: Words, program: shell.Word, arguments: Words, script: Path, running: bool = False) -> Result:
    """Translate one command. On a single machine, the launcher's number of processes becomes `nproc`."""
    search = script.absolute().parents
    with _errors_at(program.location):
        launcher = launchers.read(torchrun, search)
        invocation = Invocation(program_of(program.text) or "", launcher.world_size, running)
        flags, translations = translate_command(arguments, invocation, launcher.flags, search)
        if translations and translations[0].command == "train" and launcher.machines == "1" and launcher.world_size:
            translations[0].options.setdefault("nproc", launcher.world_size)
            flags.accept(launchers.COUNTS)
        else:
            flags.skip("it is the launcher's, and stays with it", launchers.COUNTS)
    if launcher.machines != "1":
        flags.note(f"Start it by torchrun on {launcher.machines} machines, with `-m skylift` as the program.")
    return flags, translations


def as_yaml(translation: Translation) -> str:
    """The options that differ from their defaults."""
    values = {key: value for key, value in flatten(translation.options).items() if value != DEFAULTS[key]}
    ordered = nest({key: values[key] for key in DEFAULTS if key in values})
    text = yaml.safe_dump(ordered, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
    return text if values else ""


def render(flags: Flags, translations: list[Translation], path: Path) -> str:
    """The last command's config, between comments that give the commands, the notes and what became of each flag."""
    last, header, footer = translations[-1], [f"Translated from {path}. To run it:"], []
    if last.config_folder and last.command != "train":
        convert = shlex.join(["--model", last.options["model"], "--config", last.config_folder])
        header.append(f"  skylift convert {convert} --output FOLDER, and give FOLDER as the model")
    for key, rows in last.rows.items():
        header.append(
            "  " + shlex.join(["skylift", "mindspeed", "rows", *rows.arguments(), "--output", *last.options[key]])
        )
    for translation in translations:
        words = ["skylift", translation.command, *(["THIS_FILE"] if translation.options else [])]
        for key, value in translation.options.items():
            if value != last.options.get(key):
                words += [f"--{key.replace('_', '-')}", str(value)]
        if translation.command == "generate":
            words += ["--data", "PROMPTS"]
        if translation.command == "train" and translation.config_folder:
            words += ["--config", translation.config_folder]
        header.append("  " + shlex.join([*words, *translation.arguments]))
    if flags.notes:
        header += ["", "What changes:", *map(_BULLET.fill, flags.notes)]
    by_reason: dict[str, dict[str, list[str]]] = {"mapped": {}, "not needed": {}, "refused": {}}
    for flag, status, reason in flags.translations():
        by_reason[status].setdefault(reason, []).append(flag.spelling)
    for status, title in (("mapped", "Mapped to"), ("not needed", "Not needed, because")):
        footer += ["", title, *(_BULLET.fill(f"{why}: {' '.join(names)}") for why, names in by_reason[status].items())]
    blanks = "".join(
        f"{key}: FILL_IN\n" for key, flag in flags.left_open.items() if flag.text and key not in last.options
    )
    return f"{_comment(header)}\n{blanks}{as_yaml(last)}{_comment(footer)}"


def _comment(lines: list[str]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in printable("\n".join(lines)).splitlines())
