"""The `skylift` command: picks a subcommand, and turns errors into messages."""

import gc
import importlib
import importlib.metadata
import io
import os
import sys
from itertools import dropwhile

from skylift.console import collect_garbage_rarely, quiet_libraries, say
from skylift.errors import Interrupted, SkyliftError, describe_error

COMMANDS = {
    "train": "Fine-tune, pretrain or align a model.",
    "sweep": "Train a grid of options from one YAML file, and report on the runs.",
    "inspect": "Show what the model will see of your data.",
    "preprocess": "Tokenise data ahead of training.",
    "generate": "Answer the prompts in a file, or draw them.",
    "chat": "Talk to a model.",
    "serve": "Serve a model over OpenAI's API.",
    "verify": "Check that a server, such as llama.cpp or vLLM, behaves as the model was trained.",
    "eval": "Score a model on a chat file or on benchmarks.",
    "convert": "Merge an adapter, export a checkpoint, or convert to and from Megatron.",
    "translate": "Turn a LLaMA-Factory, veRL or MindSpeed script or config into Skylift's.",
    "mindspeed": "Run MindSpeed's scripts.",
    "plan": "Estimate memory and step time for each layout of a model on some devices.",
    "report": "Write one HTML page about some runs.",
    "compare": "Name the first step and module at which two runs part.",
    "cache": "List or prune the cache of tokenised data.",
    "doctor": "Check this machine's drivers, packages, fast ops and collectives.",
}
_MORE = """`skylift COMMAND --help` lists a command's options.
From Python, `skylift.train(config)` runs the same job, and `skylift.Trainer` gives you the loop."""


def main() -> None:
    collect_garbage_rarely()
    quiet_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # samples may hold what the locale cannot show
    # torch.distributed.launch puts the rank first. It is in the environment too.
    status = run(list(dropwhile(lambda word: word.startswith("--local-rank="), sys.argv[1:])))
    gc.freeze()  # or Python's exit walks all of torch and transformers, more than once
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """The exit status."""
    try:
        _dispatch(*arguments or ["--help"])
    except Interrupted as stop:
        say(f"skylift: {stop}")
        return 128 + stop.signal_number
    except SkyliftError as error:
        say(f"skylift: error: {error}")
        return 1
    except KeyboardInterrupt:
        say("skylift: interrupted.")
        return 130
    except MemoryError:
        say("skylift: error: the host ran out of memory. Check sizes such as --batch-size and --max-length.")
        return 1
    except BrokenPipeError:  # whoever read the output has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        say(f"skylift: error: {describe_error(error)}")
        return 1
    return 0


def _dispatch(command: str, *arguments: str) -> None:
    if command in ("-h", "--help"):
        rows = "".join(f"  {name:12}{summary}\n" for name, summary in COMMANDS.items())
        print(f"usage: skylift COMMAND [options]\n\n{rows}\n{_MORE}")
    elif command == "--version":
        print(f"skylift {importlib.metadata.version('skylift')}")
    elif command in COMMANDS:
        importlib.import_module(f"skylift.cli.{command}").main(list(arguments), COMMANDS[command])
    else:
        raise SkyliftError(f"unknown command {command!r}. The commands are {', '.join(COMMANDS)}.")
