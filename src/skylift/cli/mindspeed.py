"""`skylift mindspeed`."""

import importlib
import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import skylift
from skylift.config import DataConfig
from skylift.config.values import build, flatten
from skylift.console import muted, printable, say
from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints import as_hugging_face, is_megatron
from skylift.mindspeed.shell import Word
from skylift.mindspeed.translation import Translation

_HELP = """usage: skylift mindspeed ENTRY FLAGS...
       skylift mindspeed translate FILE

{summary}

ENTRY is the program that your script runs: preprocess_data.py, convert_ckpt.py, convert_ckpt_v2.py, pretrain_gpt.py,
posttrain_gpt.py, train_fsdp2.py, inference.py or evaluation.py. Its flags stay as they are, and those of
`skylift train` may be added. Under torchrun, put `-m skylift mindspeed` before it.

translate prints a Skylift config, with how each flag is translated. FILE is a launch script, or a YAML file of
MindSpeed RL, train_fsdp2.py, LLaMA-Factory or veRL. Nothing in it is run."""
_GREETING = "how are you?"  # what inference.py asks


def main(arguments: list[str], summary: str) -> None:
    if not arguments or {"-h", "--help"}.intersection(arguments):
        return print(_HELP.format(summary=summary))
    if arguments[0] != "translate":
        return _run_program(Path(arguments[0]).name.removesuffix(".py") + ".py", arguments[1:])
    if len(arguments) != 2:
        raise SkyliftError("translate takes one file. See `skylift mindspeed --help`.")

    from skylift.mindspeed.translate import render, translate

    results = translate(path := Path(arguments[1]).expanduser())
    for flags, _ in results:
        flags.check()
    print("---\n".join(render(flags, translations, path) for flags, translations in results), end="")
    if len(results) > 1:
        say(f"{path} has {len(results)} commands. Save each one's config, between the --- lines, to a file of its own.")


def _run_program(program: str, arguments: list[str]) -> None:
    from skylift.distributed import env
    from skylift.mindspeed.counting import resolve_from_data
    from skylift.mindspeed.entry_points import RUNNABLE, translate_command
    from skylift.mindspeed.flags import Invocation

    dist_env = env.current()
    if program not in RUNNABLE:
        raise SkyliftError(f"Skylift does not stand in for {program}. It does for {', '.join(RUNNABLE)}.")
    if dist_env.rank and RUNNABLE[program] not in ("training", "fsdp2", "evaluation"):
        return  # the other programs run on the first rank alone
    invocation = Invocation(program, dist_env.size * dist_env.devices, running=True)
    flags, translations = translate_command([Word(word) for word in arguments], invocation)
    flags.check()
    with muted(dist_env.rank > 0):
        translations = [_with_converted_model(translation) for translation in translations]
    translations = [resolve_from_data(translation, flags, running=True) for translation in translations]
    flags.check()  # counting the data may have refused another
    if dist_env.rank == 0:
        statuses = [status for _, status, _ in flags.translations()]
        counts = f"Flags: {statuses.count('mapped')} mapped, {statuses.count('not needed')} not needed"
        say(f"{counts}. `skylift mindspeed translate SCRIPT` lists them.")
        for note in flags.notes:
            say(f"note: {note}")
    for translation in translations:
        _run(translation)


def _with_converted_model(translation: Translation) -> Translation:
    from skylift.data.cache import cache_folder

    if not ((model := translation.options.get("model")) and is_megatron(model)):
        return translation
    cache = cache_folder(DataConfig(cache=translation.options.get("data.cache")), "models")
    folder = as_hugging_face(model, translation.config_folder, cache, translation.resumes)
    return replace(translation, options=translation.options | {"model": str(folder)})


def _run(translation: Translation) -> None:
    from skylift.mindspeed.translate import as_yaml

    if translation.command == "train":
        skylift.train(build(flatten(translation.options)))
        return
    with TemporaryDirectory(prefix="skylift-") as folder:
        config, prompt, answer = (Path(folder, name) for name in ("config.yaml", "prompt.jsonl", "answer.jsonl"))
        config.write_text(as_yaml(translation), encoding="utf-8")
        arguments = ([str(config)] if translation.options else []) + list(translation.arguments)
        if translation.command == "generate":
            prompt.write_text(json.dumps({"prompt": _GREETING}))
            arguments += ["--data", str(prompt), "--output", str(answer)]
        importlib.import_module(f"skylift.cli.{translation.command}").main(arguments, "")
        if translation.command == "generate":
            print(printable(f"> {_GREETING}\n{json.loads(answer.read_bytes())['completion']}"), flush=True)
