"""The flags of one command, and how each is translated.

A flag counts as mapped only once the translating code has read it. One that is never read, and that flag_table.yaml
does not list as unneeded, is refused, so that none can be dropped in silence.
"""

import copy
import difflib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from skylift.config.values import FIELDS, OptionError, convert
from skylift.errors import SkyliftError
from skylift.mindspeed.shell import Word

Status = Literal["mapped", "not needed", "refused"]
_BOOLEANS = {"": True, "true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Flag:
    spelling: str  # as the user wrote it
    name: str  # as flag_table.yaml writes it
    values: tuple[str, ...]
    location: str = ""  # the file and line

    def __str__(self) -> str:
        return f"{self.location}: {self.spelling}" if self.location else self.spelling

    @property
    def text(self) -> str:
        return " ".join(self.values)


class FlagTranslation(NamedTuple):
    flag: Flag
    status: Status
    reason: str  # for a mapped flag, what it is mapped to


class _Row(NamedTuple):
    kind: str  # its heading in flag_table.yaml
    text: str  # what the flag is mapped to, or the reason why it is not
    harmless: Sequence[str] = ()  # the values with which a refused flag changes nothing


@cache
def flag_table() -> dict[str, Any]:
    files = [Path(__file__).parent / folder / "flag_table.yaml" for folder in ("", "mm")]
    return {name: section for file in files for name, section in yaml.safe_load(file.read_bytes()).items()}


@cache
def _rows(section: str) -> dict[str, _Row]:
    rows = {}
    for kind, entries in flag_table()[section].items():
        for key, value in entries.items():
            if kind in ("options", "fields", "aliases"):
                rows[key] = _Row(kind, value.split()[0])
            else:
                for name, _, harmless in (word.partition("=") for word in value.split()):
                    rows[name] = _Row(kind, key, (harmless or "false").split("|"))
    return rows


def parse_flags(words: Iterable[Word], prefix: str = "") -> tuple[list[str], list[Flag]]:
    """The words before the first flag, and the flags. `prefix` is put before each flag's name."""
    positional: list[str] = []
    flags: list[Flag] = []
    for word in words:
        if word.text.startswith("--"):
            spelling, equals, value = word.text.partition("=")
            name = prefix + spelling[2:].replace("_", "-")
            flags.append(Flag(spelling, name, (value,) if equals else (), word.location))
        elif flags:
            flags[-1] = replace(flags[-1], values=(*flags[-1].values, word.text))
        else:
            positional.append(word.text)
    return positional, flags


@dataclass(frozen=True)
class Invocation:
    program: str = ""  # such as pretrain_gpt.py
    world_size: int | None = None
    running: bool = False  # if it is only translated, the files that it names may be on another machine


class Flags:
    """Typed access to the flags, which records what became of each. A parameter `names` is separated by spaces."""

    def __init__(self, given: Sequence[Flag], sections: Sequence[str], invocation: Invocation) -> None:
        self.invocation = invocation
        self.notes: list[str] = []
        self.left_open: dict[str, Flag] = {}  # the options that the user has to fill in, with the flag of each
        self._rows: dict[str, _Row] = {}
        for section in (*sections, "launcher"):
            self._rows |= {name: row for name, row in _rows(section).items() if name not in self._rows}
        if "megatron" in sections:  # its scripts pass training's flags to inference and evaluation too
            unneeded = _Row("unneeded", "only training reads it")
            self._rows |= {name: unneeded for name in _rows("training") if name not in self._rows}
        self._given = list(given)
        self._last = {self._canonical_name(flag): flag for flag in given}
        self._decided: dict[str, tuple[Status, str]] = {}

    def _canonical_name(self, flag: Flag) -> str:
        row = self._rows.get(flag.name)
        return row.text if row and row.kind == "aliases" else flag.name

    def row(self, name: str) -> _Row | None:
        matches = (pattern for pattern in self._rows if "*" in pattern and fnmatchcase(name, pattern))
        return self._rows.get(name) or self._rows.get(next(matches, ""))

    def __contains__(self, name: str) -> bool:
        return name in self._last and self._last[name].text.lower() != "null"

    def __getitem__(self, name: str) -> Flag:
        return self._last[name]

    def matching(self, pattern: str) -> list[str]:
        return [name for name in self._last if fnmatchcase(name, pattern) and name in self]

    def values(self, name: str) -> list[str]:
        """Read a flag, which marks it as mapped. A bare flag gives [""]. All the getters below go through this."""
        if name not in self or not (row := self.row(name)) or row.kind in ("unneeded", "refused"):
            return []
        self._decided.setdefault(name, ("mapped", row.text))
        return list(self[name].values) or [""]

    def on(self, name: str, default: bool = False) -> bool:
        if not (values := self.values(name)):
            return default
        if (text := " ".join(values).lower()) not in _BOOLEANS:
            raise self.error(name, f"takes no value, or true or false, not {text!r}")
        return _BOOLEANS[text]

    def any_on(self, names: str) -> bool:
        return True in [self.on(name) for name in names.split()]  # a list, so that every one of them is read

    def text(self, name: str, default: str = "") -> str:
        values = self.values(name)
        if values and (len(values) > 1 or not values[0]):
            raise self.error(name, f"takes one value, not {' '.join(values)!r}")
        return values[0] if values and values[0] != "None" else default

    def required(self, name: str) -> str:
        if not (value := self.text(name)):
            raise SkyliftError(f"{name.replace('-', '_') if '.' in name else '--' + name} is required.")
        return value

    def choice(self, name: str, choices: Sequence[str] | dict[str, Any], default: str) -> Any:
        """The flag's value, or what a dict of `choices` maps it to. Any other value is refused."""
        value = " ".join(self.values(name)) or default
        if value not in choices:
            self.refuse(name, f"Skylift has no counterpart of {value}. It has {', '.join(choices)}")
            value = default
        return choices[value] if isinstance(choices, dict) else value

    def numbers(self, name: str) -> list[Any]:
        """They may be separated by spaces or commas. Whole ones are returned as ints."""
        try:
            numbers = [float(x) for value in self.values(name) for x in value.strip("[]").rstrip(",").split(",")]
        except ValueError:
            numbers = [math.nan]
        if not all(map(math.isfinite, numbers)):
            raise self.error(name, f"must be a number, not {self[name].text!r}")
        return [int(number) if number.is_integer() else number for number in numbers]

    def number(self, name: str, default: Any = None) -> Any:
        if len(numbers := self.numbers(name)) > 1:
            raise self.error(name, f"takes one number, not {self[name].text!r}")
        return numbers[0] if numbers else default

    def integer(self, name: str, default: Any = None, least: int = 1) -> Any:
        value = self.number(name)
        if value is not None and (not isinstance(value, int) or not least <= value < 2**40):
            raise self.error(name, f"must be a whole number of at least {least}, not {self[name].text!r}")
        return default if value is None else value

    def mapping(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(" ".join(self.values(name)) or "{}"))
        except (TypeError, ValueError):
            raise self.error(name, f"must be a JSON object, not {self[name].text!r}") from None

    def direct_options(self) -> dict[str, Any]:
        """The options that take a flag's value as it is."""
        direct = {name: row.text for name in self._last if (row := self.row(name)) and row.kind == "options"}
        given = {name: key for name, key in direct.items() if name in self and not self._leave_open(name, key)}
        return {key: self._convert(name, key, self.values(name)) for name, key in given.items()}

    def _leave_open(self, name: str, key: str) -> bool:
        """A translation can go on without a number that only running could tell, or a path that is left blank."""
        text, is_path = " ".join(self.values(name)), key in ("model", "output")
        if self.invocation.running or not (text == "" if is_path else text.startswith("$((")):
            return False
        self.left_open[key] = self[name]
        return True

    def overrides(self) -> dict[str, Any]:
        """The options set by Skylift's own flags, which may stand among the others and take precedence."""
        options = {}
        for name, flag in self._last.items():
            if (key := "data.files" if name == "data" else name.replace("-", "_")) in FIELDS and not self.row(name):
                options[key] = self._convert(name, key, list(flag.values) or [""])
                self._decided[name] = "mapped", key
        return options

    def _convert(self, name: str, key: str, values: list[str]) -> Any:
        if values == [""] and "bool" not in str(FIELDS[key].type):
            raise self.error(name, "needs a value")
        try:
            return convert(key, values if len(values) > 1 else values[0] or True)
        except OptionError as error:
            raise SkyliftError(f"{self[name]}: {error}") from None

    def peek(self) -> "Flags":
        """A copy to read from without marking anything as mapped or refused."""
        other = copy.copy(self)
        other._decided, other.notes = {}, []
        return other

    def accept(self, names: str) -> None:
        """Mark flags as mapped whose values do not matter."""
        for name in names.split():
            self.values(name)

    def skip(self, reason: str, names: str) -> None:
        """Mark flags as not needed, since they have no effect beside the others."""
        refused = {name for name, (status, _) in self._decided.items() if status == "refused"}
        self._decided |= {name: ("not needed", reason) for name in names.split() if name not in refused}

    def skip_unread(self, reason: str, section: str) -> None:
        names = [name for name, row in _rows(section).items() if row.kind in ("fields", "derived")]
        self.skip(reason, " ".join(name for name in names if name not in self._decided))

    def refuse(self, name: str, reason: str) -> None:
        """This does not raise for a flag that was given, so that `check` can name all refused flags at once."""
        if name not in self._last:
            raise SkyliftError(f"{reason}.")
        self._decided[name] = "refused", reason

    def note(self, sentence: str) -> None:
        """Tell the user where Skylift behaves differently."""
        if sentence not in self.notes:
            self.notes.append(sentence)

    def error(self, name: str, problem: str) -> SkyliftError:
        return SkyliftError(f"{self[name]} {problem}.")

    def check(self) -> None:
        refused = [f"{flag}: {why.rstrip('.')}" for flag, status, why in self.translations() if status == "refused"]
        if refused:
            which = "these flags" if len(refused) > 1 else "this flag"
            opening = f"Skylift cannot follow {which}, and the result would differ. Change or remove:"
            raise SkyliftError("\n  ".join([opening, *refused]))

    def check_names(self) -> None:
        """Fail on a flag that is neither in the table nor Skylift's own. This needs no translation, and so no torch."""
        known = self.peek()
        known.skip("it is in the table", " ".join(filter(self.row, self._last)))
        known.overrides()
        known.check()

    def translations(self) -> list[FlagTranslation]:
        return [FlagTranslation(flag, *self._status(flag)) for flag in self._given]

    def _status(self, flag: Flag) -> tuple[Status, str]:
        name = self._canonical_name(flag)
        if self._last[name] is not flag:
            return "not needed", "it is given again later"
        if name not in self:
            return "not needed", "it is not set"
        if name in self._decided:
            return self._decided[name]
        if not (row := self.row(name)):
            close = difflib.get_close_matches(name, self._rows, n=1, cutoff=0.85)
            return "refused", "Skylift does not know it" + (f". Did you mean {close[0]}?" if close else "")
        if row.kind == "unneeded":
            return "not needed", row.text
        if row.kind != "refused":
            return "refused", f"it would set {row.text}, but cannot here"
        if any(same_value(flag.text or "true", value) for value in row.harmless):
            return "not needed", "this value changes nothing"
        return "refused", row.text


def same_value(left: str, right: str) -> bool:
    try:
        return float(left) == float(right)
    except ValueError:
        return left.lower() == right.lower()
