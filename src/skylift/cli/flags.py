"""Builds argparse parsers, with their help, from the fields of Config."""

import argparse
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from skylift.config import Config, fork, yaml_file
from skylift.config.changed import DEFAULTS
from skylift.config.values import FIELDS, build, convert, flag, plain_type, unknown_option
from skylift.errors import SkyliftError

DATA_KEYS = [
    "model",
    *(f"data.{name}" for name in ("files", "columns", "chat_template", "documents", "encoding", "on_error", "workers")),
    *(f"media.{name}" for name in ("processor", "video_fps", "video_frames", "limit", "urls")),
    *(f"data.{name}" for name in ("system", "thinking", "max_rows")),
    *(f"media.{kind}_{bound}_pixels" for kind in ("image", "video") for bound in ("max", "min")),
]
_ALTERNATIVES = {"steps", "epochs"}, {"optim.warmup", "optim.warmup_share"}  # Setting one of a pair replaces both.


def placeholder(key: str) -> str:
    kind = plain_type(key)
    kind = get_args(kind)[0] if get_origin(kind) is tuple else kind
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    if get_origin(kind) is dict:
        return "NAME=VALUE"
    return {bool: "true|false", int: "N", float: "X", str: "TEXT"}[kind]


def description(key: str) -> str:
    default, text = DEFAULTS[key], FIELDS[key].metadata["help"]
    return text if default in (None, "", (), {}) else f"{text} Default: {str(default).lower()}."


def at_least(least: int, most: int = 10**100) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {least}, not {text!r}")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"must be at most {most:.0e}, not {text:.40}")
        return int(text)

    return number


class Command(argparse.ArgumentParser):
    """A parser that raises SkyliftError, where argparse would print its usage and exit."""

    def __init__(self, command: str, summary: str, usage: str | None = None) -> None:
        super().__init__(f"skylift {command}", usage, summary, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise SkyliftError(f"{message}. See `{self.prog} --help`.")


class Parser(Command):
    """A command that takes an optional YAML file, and the options `keys` as flags that override it."""

    def __init__(self, command: str, summary: str, keys: Iterable[str]) -> None:
        super().__init__(command, summary, "%(prog)s [CONFIG.yaml] --model M --data F [F ...] [options]")
        self.add_argument("config", nargs="?", metavar="CONFIG.yaml", help="Options as YAML; flags override them.")
        groups: dict[str, Any] = {"": self}
        for key in keys:
            section = "" if key == "data.files" else key.rpartition(".")[0]
            if section not in groups:
                groups[section] = self.add_argument_group(section)
            kind = plain_type(key)
            arity: dict[str, Any] = {"nargs": "?", "const": "true"} if kind is bool else {}
            if get_origin(kind) in (tuple, dict):
                arity = {"nargs": "+", "action": "extend"}
            help_text = description(key).replace("%", "%%")
            groups[section].add_argument(flag(key), dest=key, metavar=placeholder(key), help=help_text, **arity)

    def read(self, arguments: list[str]) -> tuple[Config, argparse.Namespace]:
        given, parsed = self.read_flags(arguments)
        values = overridden(yaml_file.load(Path(parsed.config)) if parsed.config else {}, given)
        return build(fork.with_inherited(values) if "fork" in parsed else values), parsed

    def read_flags(self, arguments: list[str]) -> tuple[dict[str, Any], argparse.Namespace]:
        """The options that flags set, by dotted name, and all that was parsed."""
        hyphenated = [re.sub(r"^--[^=]*", lambda name: name[0].replace("_", "-"), word) for word in arguments]
        parsed, unknown = self.parse_known_args(hyphenated)
        for word in unknown:
            key = word.partition("=")[0].removeprefix("--").replace("-", "_")
            if word.startswith("--") and key not in FIELDS:
                raise unknown_option(key)
            self.error(f"{word} is not expected here")
        given = {key: value for key, value in vars(parsed).items() if key in FIELDS and value is not None}
        return {key: convert(key, value) for key, value in given.items()}, parsed


def overridden(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    replaced = {key for keys in _ALTERNATIVES if keys & changes.keys() for key in keys}
    return {key: value for key, value in values.items() if key not in replaced} | changes
