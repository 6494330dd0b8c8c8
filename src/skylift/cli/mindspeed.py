"""`skylift mindspeed`."""

import importlib
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import skylift
from skylift.cli import translate
from skylift.cli.flags import Command
from skylift.config import DataConfig
from skylift.config.values import build, convert, flatten
from skylift.console import muted, printable, say, warn
from skylift.engine import preflight
from skylift.errors import SkyliftError
from skylift.files import write_text
from skylift.mindspeed import programs
from skylift.mindspeed.checkpoints import as_hugging_face, is_megatron
from skylift.mindspeed.flags import Flags, Invocation
from skylift.mindspeed.shell import Word
from skylift.mindspeed.translation import Rows, Translation

_HELP = """usage: skylift mindspeed ENTRY FLAGS...
       skylift mindspeed rows chats|pictures SOURCE... --output FILE.jsonl [--media DIR]
       skylift mindspeed compare SCRIPT LOG [--output DIR] [FLAGS...]
       skylift mindspeed compare SCRIPT LOG --run DIR

{summary}

ENTRY is the program that your script runs. Its flags stay as they are, and those of `skylift train` may be added.
Under torchrun, put `-m skylift mindspeed` before it. `skylift translate SCRIPT` prints a config instead.

  MindSpeed-LLM  preprocess_data.py, convert_ckpt.py, convert_ckpt_v2.py, pretrain_gpt.py, posttrain_gpt.py,
                 train_fsdp2.py, inference.py, evaluation.py
  MindSpeed-MM   pretrain_vlm.py, pretrain_transformers.py, mindspeed_mm/fsdp/train/trainer.py, pretrain_sora.py,
                 posttrain_sora_dpo.py, posttrain_flux_dancegrpo.py, and the other programs that its examples train with

rows rewrites MindSpeed-MM's data as a file for `skylift train`. An ENTRY does that by itself.

compare trains what SCRIPT trains, by default into skylift-compare/, and sets its step time, tokens a second and loss
beside those in LOG, which is what MindSpeed printed for that script. With - as LOG it first reads MindSpeed's output
to its end: `bash SCRIPT 2>&1 | skylift mindspeed compare SCRIPT -`. With --run it trains nothing, and takes a run that
exists. The curves go to comparison.html in the run's folder."""
_GREETING = "how are you?"  # what inference.py asks


def main(arguments: list[str], summary: str) -> None:
    if not arguments or ({"-h", "--help"}.intersection(arguments) and arguments[0] not in ("rows", "translate")):
        return print(_HELP.format(summary=summary))
    if arguments[0] == "compare":
        return _compare(arguments[1:])
    if arguments[0] == "translate":
        return translate.main(arguments[1:], "The same as `skylift translate`.")
    if arguments[0] == "rows":
        return _rows(arguments[1:])
    return _run_program(arguments[0].removesuffix(".py") + ".py", arguments[1:])


def _rows(arguments: list[str]) -> None:
    parser = Command("mindspeed rows", "Rewrite MindSpeed-MM's data as Skylift's rows, with absolute paths to media.")
    parser.add_argument("layout", choices=("chats", "pictures"), help="For a language model, or for a generator.")
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="Rows, a data.txt, or a folder of images.")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.jsonl", help="The new file.")
    parser.add_argument("--media", default="", metavar="DIR", help="Where relative paths of media start.")
    parser.add_argument("--columns", nargs="+", default=[], metavar="NAME=YOURS", help="As --data.columns.")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="The prompt of every picture.")
    parser.add_argument("--data.on-error", dest="on_error", choices=("stop", "skip"), default="stop")
    parsed = parser.parse_args(arguments)
    if (output := parsed.output.expanduser()).exists():
        raise SkyliftError(f"{output} exists. Remove it, or choose another --output.")

    from skylift.mindspeed.mm import rows

    columns = convert("data.columns", parsed.columns) if parsed.columns else {}
    wanted = Rows(parsed.layout, tuple(parsed.sources), parsed.media, columns, parsed.prompt)
    output.parent.mkdir(parents=True, exist_ok=True)
    say(f"Wrote {rows.write(wanted, output, DataConfig(on_error=parsed.on_error)):,} rows to {output}.")


def _run_program(path: str, arguments: list[str]) -> None:
    if (program := programs.program_of(path) or "") not in programs.RUNNABLE:
        raise SkyliftError(f"Skylift does not stand in for {path}. `skylift mindspeed --help` lists the programs.")
    words, kind = list(map(Word, arguments)), programs.RUNNABLE[program]
    _, flags = programs.flags_of(kind, programs.parse(program, words), Invocation(program))
    flags.check_names()
    if kind == "training" and len(paths := flags.values("data-path")) == 1 and "data" not in flags:
        preflight.check_data([path for path in paths if path and "," not in path], DataConfig())

    from skylift.distributed import env
    from skylift.mindspeed.entry_points import translate_command

    dist_env = env.current()
    if dist_env.rank and kind not in (*programs.TRAINING, "evaluation"):
        return  # the other programs run on the first rank alone
    invocation = Invocation(program, dist_env.size * dist_env.devices, running=True)
    for translation in _prepared(*translate_command(words, invocation), dist_env.rank):
        _run(translation)


def _compare(arguments: list[str]) -> None:
    parser = Command("mindspeed", "")
    parser.add_argument("--run", type=Path)
    parser.add_argument("--output", type=Path)
    parsed, extra = parser.parse_known_args(arguments[2:])
    if len(arguments) < 2 or any(word.startswith("--") for word in arguments[:2]):
        parser.error("compare takes a launch script and MindSpeed's log, before any flag")
    if extra and not extra[0].startswith("--"):
        parser.error(f"{extra[0]} is not expected here")
    if parsed.run and (extra or parsed.output):
        parser.error("--run trains nothing, and takes no other flag")
    for name in arguments[: 1 if arguments[1] == "-" else 2]:
        if not Path(name).expanduser().exists():
            raise SkyliftError(f"{name} does not exist. Check the path.")

    from skylift.distributed import env
    from skylift.mindspeed import comparison, log
    from skylift.mindspeed.translate import training_command
    from skylift.tools.records import RunLogs

    if env.current().size > 1:
        raise SkyliftError("compare starts its own processes. Run it without a launcher.")
    script = Path(arguments[0]).expanduser()
    folder = (parsed.run or parsed.output or Path("skylift-compare", script.stem)).expanduser()
    _, (asked,) = training_command(script, [], running=False)
    extra += ["--output", str(folder)]
    if not parsed.run:  # before MindSpeed's run is waited for
        _check_can_train(*training_command(script, extra, running=False))
    if arguments[1] == "-":
        folder.mkdir(parents=True, exist_ok=True)
        _copy_input(file := folder / "mindspeed.log")
    else:
        file = Path(arguments[1]).expanduser()
    with file.open(encoding="utf-8", errors="replace") as lines:
        logged = log.read(lines, str(file))
    if not parsed.run:
        (translation,) = _prepared(*training_command(script, extra, running=True), rank=0)
        # Fewer --steps would change the schedule of the learning rate, so the run is stopped where the log ends.
        skylift.train(build(flatten(translation.options)), callbacks=partial(_stop_at, logged[-1].step))
    result = comparison.compare(logged, RunLogs.read(folder), asked.options, asked.packed)
    write_text(page := folder / "comparison.html", result.page())
    print(printable(f"{result.text()}\nThe curves are in {page}"))


def _check_can_train(flags: Flags, translations: list[Translation]) -> None:
    flags.check()
    if (ranks := flags.invocation.world_size or 1) > 1 and "nproc" not in translations[0].options:
        raise SkyliftError(
            f"the script takes {ranks} devices on several machines, and compare trains on one. Train there with "
            "`-m skylift mindspeed` under torchrun, and give that run to --run."
        )
    if "load" in flags and "save" in flags and Path(flags["load"].text) == Path(flags["save"].text):
        warn("the script saves into its --load, so Skylift starts from whatever MindSpeed has left there.")


def _copy_input(file: Path) -> None:
    with file.open("wb", buffering=0) as copy:
        for line in sys.stdin.buffer:
            copy.write(line)
            say(line.decode(errors="replace").rstrip())


def _stop_at(last: int, run: "skylift.Run", _: dict[str, float]) -> None:
    if run.step >= last:
        run.stop()


def _prepared(flags: Flags, translations: list[Translation], rank: int) -> list[Translation]:
    """The translations with their models converted, and their data rewritten and counted. It says what changes."""
    from skylift.mindspeed.counting import resolve_from_data

    flags.check()
    with muted(rank > 0):
        translations = [_with_rewritten_rows(_with_converted_model(translation)) for translation in translations]
    translations = [resolve_from_data(translation, flags, running=True) for translation in translations]
    if rank == 0:
        statuses = [status for _, status, _ in flags.translations()]
        counts = f"Flags: {statuses.count('mapped')} mapped, {statuses.count('not needed')} not needed"
        say(f"{counts}. `skylift translate SCRIPT` lists them.")
        for note in flags.notes:
            say(f"note: {note}")
    return translations


def _with_converted_model(translation: Translation) -> Translation:
    from skylift.data.cache import cache_folder

    if not ((model := translation.options.get("model")) and is_megatron(model)):
        return translation
    cache = cache_folder(DataConfig(cache=translation.options.get("data.cache")), "models")
    folder = as_hugging_face(model, translation.config_folder, cache, translation.resumes)
    return replace(translation, options=translation.options | {"model": str(folder)})


def _with_rewritten_rows(translation: Translation) -> Translation:
    from skylift.mindspeed.mm.rows import cached

    options = translation.options
    reading = {name: options[key] for name in ("cache", "encoding", "on_error") if (key := f"data.{name}") in options}
    files = {key: [str(cached(rows, DataConfig(**reading)))] for key, rows in translation.rows.items()}
    return replace(translation, options=options | files)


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
