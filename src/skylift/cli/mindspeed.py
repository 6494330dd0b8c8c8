"""`skylift mindspeed`."""

import importlib
import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import skylift
from skylift.config.values import build, flatten
from skylift.console import muted, printable, say
from skylift.errors import SkyliftError

_HELP = """usage: skylift mindspeed ENTRY FLAGS...
       skylift mindspeed translate FILE

{summary}

ENTRY is the program that your script runs: preprocess_data.py, convert_ckpt.py, convert_ckpt_v2.py, pretrain_gpt.py,
posttrain_gpt.py, train_fsdp2.py, inference.py or evaluation.py. Its flags stay as they are, and those of
`skylift train` may be added. Under torchrun, put `-m skylift mindspeed` before it.

translate prints a Skylift config, with the fate of every flag. FILE is a launch script, or a YAML file of MindSpeed RL,
train_fsdp2.py, LLaMA-Factory or veRL. Nothing in it is run."""
_GREETING = "how are you?"  # what inference.py asks


def main(arguments: list[str], summary: str) -> None:
    if not arguments or {"-h", "--help"}.intersection(arguments):
        return print(_HELP.format(summary=summary))
    if arguments[0] != "translate":
        return _stand_in(Path(arguments[0]).name, arguments[1:])
    if len(arguments) != 2:
        raise SkyliftError("translate takes one file. See `skylift mindspeed --help`.")

    from skylift.mindspeed.translate import rendered, translate

    found = translate(path := Path(arguments[1]).expanduser())
    for translation in found:
        translation.check()
    print("---\n".join(rendered(translation, path) for translation in found), end="")
    if found[1:]:
        say(f"{path} has {len(found)} commands. Save each one's config, between the --- lines, to a file of its own.")


def _stand_in(entry: str, arguments: list[str]) -> None:
    from skylift.distributed import env
    from skylift.mindspeed import entries
    from skylift.mindspeed.counting import counted
    from skylift.mindspeed.translation import Setting

    entry, here = f"{entry.removesuffix('.py')}.py", env.current()
    if entry not in entries.ENTRIES:
        raise SkyliftError(f"Skylift does not stand in for {entry}. It does for {', '.join(entries.ENTRIES)}.")
    if here.rank and entries.ENTRIES[entry] not in ("training", "fsdp2", "evaluation"):
        return
    setting = Setting(entry, here.size * here.devices, running=True)
    translation = entries.translated(*entries.command([(word, "") for word in arguments], setting), setting)
    translation.check()
    with muted(here.rank > 0):
        jobs = [_with_weights(job) for job in translation.jobs]
    jobs = [counted(job, translation.flags, running=True) for job in jobs]
    translation.check()
    with muted(here.rank > 0):
        verdicts = [fate.verdict for fate in translation.flags.fates()]
        counts = f"Flags: {verdicts.count('mapped')} mapped, {verdicts.count('not needed')} not needed"
        say(f"{counts}. `skylift mindspeed translate SCRIPT` lists them.")
        for change in translation.flags.changes:
            say(f"note: {change}")
    for job in jobs:
        _run(job)


def _with_weights(job: Any) -> Any:
    from skylift.config import DataConfig
    from skylift.data.preprocess import cache_folder
    from skylift.mindspeed.checkpoints import as_hugging_face, is_megatron

    if not (job.options.get("model") and is_megatron(job.options["model"])):
        return job
    cache = cache_folder(DataConfig(cache=job.options.get("data.cache")), "models")
    folder = as_hugging_face(job.options["model"], job.described_by, cache, job.resumes)
    return replace(job, options=job.options | {"model": str(folder)})


def _run(job: Any) -> None:
    from skylift.mindspeed.translate import as_yaml

    if job.command == "train":
        skylift.train(build(flatten(job.options)))
        return
    with TemporaryDirectory(prefix="skylift-") as name:
        config, prompt, answer = (Path(name, file) for file in ("config.yaml", "prompt.jsonl", "answer.jsonl"))
        config.write_text(as_yaml(job), encoding="utf-8")
        arguments = [str(config)] * bool(job.options) + list(job.arguments)
        if job.command == "generate":
            prompt.write_text(json.dumps({"prompt": _GREETING}))
            arguments += ["--data", str(prompt), "--output", str(answer)]
        importlib.import_module(f"skylift.cli.{job.command}").main(arguments, "")
        if job.command == "generate":
            print(printable(f"> {_GREETING}\n{json.loads(answer.read_bytes())['completion']}"), flush=True)
