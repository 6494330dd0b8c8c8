"""`skylift translate`."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from skylift.cli.flags import Command
from skylift.console import say
from skylift.errors import SkyliftError

_OUTPUT = "It prints the config, with what became of each setting as comments. Nothing in FILE is run."


def main(arguments: list[str], summary: str) -> None:
    parser = Command("translate", f"{summary} {_OUTPUT}", "%(prog)s FILE > job.yaml")
    parser.add_argument("file", metavar="FILE", help="A launch script, or a trainer's YAML file.")
    if not (path := Path(parser.parse_args(arguments).file).expanduser()).exists():
        raise SkyliftError(f"{path} does not exist. Check the path.")

    from skylift.mindspeed.translate import render, translate

    results = translate(path)
    for flags, _ in results:
        flags.check()
    print("---\n".join(render(flags, translations, path) for flags, translations in results), end="")
    if len(results) > 1:
        say(f"{path} has {len(results)} commands. Save each one's config, between the --- lines, to a file of its own.")


@contextmanager
def suggest_translation(arguments: list[str]) -> Iterator[None]:
    """If reading a command's options fails, and its config file is another trainer's, say how to translate that."""
    try:
        yield
    except SkyliftError:
        if not (arguments and (what := _foreign(Path(arguments[0])))):
            raise
        command = f"skylift translate {shlex.quote(arguments[0])} > job.yaml"
        raise SkyliftError(f"{arguments[0]} is {what}. Run `{command}`, and train with job.yaml.") from None


def _foreign(path: Path) -> str | None:
    from skylift.mindspeed import configs

    if path.suffix.lower() == ".sh" and path.is_file():
        return "a launch script"
    with suppress(SkyliftError):
        if kind := configs.kind_of(configs.read(path)):
            return f"a config of {configs.TRAINERS[kind]}"
    return None
