"""`skylift eval`."""

import argparse
from dataclasses import replace
from pathlib import Path

from skylift.cli.flags import Parser, at_least
from skylift.config import Config
from skylift.config.eval_tasks import EVAL_TASKS, HARNESS, EvalTask
from skylift.config.rules import check_encoding
from skylift.config.values import FIELDS, convert
from skylift.console import say
from skylift.distributed import env
from skylift.engine import preflight
from skylift.errors import SkyliftError

_KEYS = ["model", "precision", "device", "model_config", "allow_pickle", "micro_tokens", "share_prefixes"]
_FOR_CHATS = ["data.columns", "data.chat_template", "data.on_error", "data.cache"]
_FOR_CHATS += ["data.system", "data.thinking", "data.last_turn_only"]
_KEYS += ["data.encoding", "data.documents", *_FOR_CHATS]
_CODE_SECONDS = 10


def _parser(summary: str) -> Parser:
    parser = Parser("eval", summary, _KEYS)
    parser.usage = "%(prog)s --model M [--task TASK] --data PATH [--output DIR] [options]"
    add, count = parser.add_argument, {"type": at_least(1), "metavar": "N"}
    tasks = f"One of {', '.join(EVAL_TASKS)}, or {HARNESS}NAME. Default: chat, the loss on a file's answers."
    add("--task", default="chat", metavar="TASK", help=tasks)
    add("--data", dest="path", default="", help="A chat file, or the task's file or folder as it was published.")
    add("--output", dest="folder", type=Path, metavar="DIR", help="Where to save the results and every answer.")
    add("--shots", type=int, metavar="N", help="Worked examples before each question. Default: the task's usual.")
    add("--limit", help="Take only the first N questions of each subject.", **count)  # type: ignore[arg-type]
    length = "Most tokens that the model sees at once. Default: its limit, or 2048 for chat and perplexity."
    add("--max-length", dest="length", help=length, **count)  # type: ignore[arg-type]
    add("--max-new-tokens", help="For a task that generates. Default: the task's usual.", **count)  # type: ignore[arg-type]
    code = "Run the code that the model writes, or that defines an lm-eval task, with your own permissions."
    add("--allow-code", type=_truth, nargs="?", const=True, default=False, metavar="true|false", help=code)
    add("--code-seconds", help=f"For humaneval: each program's time. Default: {_CODE_SECONDS}.", **count)  # type: ignore[arg-type]
    return parser


def _truth(text: str) -> bool:
    try:
        return convert("allow_pickle", text)
    except SkyliftError:
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}") from None


def main(arguments: list[str], summary: str) -> None:
    config, parsed = _parser(summary).read(arguments)
    config.refuse_changed([key for key in FIELDS if key not in _KEYS], "is not a YAML option of `skylift eval`")
    check_encoding(config.data.encoding)
    if not config.model:
        raise SkyliftError("--model is required.")
    seconds = (parsed.code_seconds or _CODE_SECONDS) if parsed.allow_code else None
    wanted = EvalTask(parsed.task, parsed.path, parsed.shots, parsed.limit, parsed.max_new_tokens, seconds)
    wanted.check()
    if parsed.code_seconds and wanted.name != "humaneval":
        raise SkyliftError("--code-seconds has no effect here: it needs --task humaneval.")
    if wanted.name != "perplexity":
        config.refuse_changed(["data.documents"], "needs --task perplexity")
    if wanted.name != "chat":
        config.refuse_changed(_FOR_CHATS, "needs --task chat")
    if wanted.name.startswith(HARNESS):
        config.refuse_changed(["data.encoding"], "is for files that Skylift reads itself")
    if "max_new_tokens" in EVAL_TASKS.get(wanted.name, ()):
        config.refuse_changed(["micro_tokens", "share_prefixes"], "is for tasks that generate nothing")
    if parsed.folder and env.current().rank == 0:
        _check_output(parsed.folder)
    if wanted.path and not wanted.name.startswith(HARNESS):
        preflight.check_data([wanted.path], config.data, training=None)
    elif wanted.path and not Path(wanted.path).expanduser().is_dir():
        raise SkyliftError(f"--data {wanted.path} is not a folder. Give that of the task's data set or its definition.")
    preflight.check_inputs(config)
    _run(config.updated({"max_length": parsed.length}), wanted, parsed.folder)


def _run(config: Config, task: EvalTask, folder: Path | None) -> None:
    """Under torchrun, each rank holds the whole model and takes a part of the questions."""
    from skylift import devices
    from skylift.distributed.join import process_group
    from skylift.engine.model_loader import load_sampler
    from skylift.engine.resolve import absolute_if_local, open_model
    from skylift.evals.benchmark import Benchmark, load_benchmark
    from skylift.evals.chats import ChatLoss
    from skylift.evals.encoding import Encoder
    from skylift.evals.eval_model import EvalModel, Score, Span, map_over_ranks
    from skylift.evals.forward import Forward
    from skylift.evals.harness import LmEvalBenchmark
    from skylift.models.options import ModelOptions

    here = env.current()
    device = devices.select(config.device, here.device_index)
    options = ModelOptions.of(config.updated({"precision": device.precision(config.precision)}))
    if options.precision == "fp8":
        raise SkyliftError("--precision fp8 is for training. Use bf16.")
    advice = "Evaluation holds the whole model there. If that fits, lower --micro-tokens or --max-length."
    with process_group(here, device.backend, config.parallel.timeout) as world, device.explaining_out_of_memory(advice):
        with world.propagate_errors():
            source, reading = open_model(config, "supervised")
            if source.is_scorer:
                raise SkyliftError(
                    f"{config.model} is a reward model, which predicts no tokens. Give a language model."
                )
            length = reading.max_length if task.name == "perplexity" else config.max_length or source.positions
            encoder = Encoder(source.tokenizer, length or reading.max_length)
            if task.name == "chat":
                benchmark: Benchmark = ChatLoss(task, reading)
            elif task.name.startswith(HARNESS):
                benchmark = LmEvalBenchmark(task, encoder)
            else:
                benchmark = load_benchmark(task, encoder, config.data)
            sampler = load_sampler(options, source, replace(reading, max_length=max(2, benchmark.longest)), device)
        sampler.decoder.model.eval()
        forward = Forward(sampler.decoder, device, options.dtype, config.micro_tokens, config.share_prefixes)

        def score(spans: list[Span]) -> list[Score]:
            return [Score(*values) for values in map_over_ranks(world, forward, spans)]

        results = benchmark.evaluate(EvalModel(source.tokenizer, source.stop_ids(), world, score, lambda: sampler))
        if world.rank == 0:
            try:
                if folder:
                    results.save(folder, model=absolute_if_local(config.model), precision=options.precision)
                    say(f"The results and answers are in {folder}")
            finally:
                print(results.table())


def _check_output(folder: Path) -> None:
    """Before the work that would be lost."""
    from skylift.evals.results import FILES

    if (folder / FILES[0]).exists():
        raise SkyliftError(f"--output {folder} already holds results. Remove them, or choose another.")
    preflight.check_output(folder)
