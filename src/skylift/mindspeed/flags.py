"""The flags of one command, and the fate of each.

A flag counts as mapped only once a rule has read it. One that no rule reads, and that fates.yaml does not excuse, is
refused, so that none can be dropped in silence.
"""

import copy
import difflib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml

from skylift.config.values import FIELDS, OptionError, convert
from skylift.errors import SkyliftError

Verdict = Literal["mapped", "not needed", "refused"]
_SWITCH = {"": True, "true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Flag:
    spelling: str  # as the user wrote it
    name: str  # as fates.yaml does
    words: tuple[str, ...]
    place: str = ""  # the file and line

    def __str__(self) -> str:
        return f"{self.place}: {self.spelling}" if self.place else self.spelling

    @property
    def text(self) -> str:
        return " ".join(self.words)


@dataclass(frozen=True)
class Fate:
    flag: Flag
    verdict: Verdict
    reason: str  # or, if mapped, to what


@dataclass(frozen=True)
class _Row:
    kind: str
    text: str
    harmless: tuple[str, ...] = ()


@cache
def table() -> dict[str, Any]:
    return dict(yaml.safe_load(Path(__file__).with_name("fates.yaml").read_bytes()))


@cache
def _rows(section: str) -> dict[str, _Row]:
    rows = {}
    for kind, entries in table()[section].items():
        for left, right in entries.items():
            if kind in ("options", "fields", "aliases"):
                rows[left] = _Row(kind, right)
                continue
            for name, _, harmless in (word.partition("=") for word in right.split()):
                rows[name] = _Row(kind, left, tuple((harmless or "false").split("|")))
    return rows


def from_words(words: Iterable[tuple[str, str]], prefix: str = "") -> tuple[list[str], list[Flag]]:
    """From (word, place) pairs: the words before the first flag, and the flags."""
    positional: list[str] = []
    flags: list[Flag] = []
    for word, place in words:
        if word.startswith("--"):
            spelling, equals, value = word.partition("=")
            flags.append(Flag(spelling, prefix + spelling[2:].replace("_", "-"), (value,) if equals else (), place))
        elif flags:
            flags[-1] = Flag(flags[-1].spelling, flags[-1].name, (*flags[-1].words, word), flags[-1].place)
        else:
            positional.append(word)
    return positional, flags


class Flags:
    def __init__(self, given: Sequence[Flag], sections: Sequence[str], idle: dict[str, str] | None = None) -> None:
        """The flags of an `idle` section have no use here, for the reason given with it."""
        self._rows: dict[str, _Row] = {}
        for section in (*sections, "launcher", *(idle or {})):
            for name, row in _rows(section).items():
                self._rows.setdefault(name, _Row("unneeded", idle[section]) if idle and section in idle else row)
        self._given = list(given)
        self._last = {self._name(flag): flag for flag in given}
        self._decided: dict[str, tuple[Verdict, str]] = {}
        self.changes: list[str] = []

    def _name(self, flag: Flag) -> str:
        row = self._rows.get(flag.name)
        return row.text if row and row.kind == "aliases" else flag.name

    def _row(self, name: str) -> _Row | None:
        matches = (pattern for pattern in self._rows if "*" in pattern and fnmatchcase(name, pattern))
        return self._rows.get(name) or self._rows.get(next(matches, ""))

    def __contains__(self, name: str) -> bool:
        return name in self._last and self._last[name].text.lower() != "null"

    def __getitem__(self, name: str) -> Flag:
        return self._last[name]

    def knows(self, name: str) -> bool:
        return self._row(name) is not None

    def is_unneeded(self, name: str) -> bool:
        return (row := self._row(name)) is not None and row.kind == "unneeded"

    def is_like(self, name: str, other: str) -> bool:
        return other in self and _same(self[name].text.lower(), self[other].text.lower())

    def matching(self, pattern: str) -> list[str]:
        return [name for name in self._last if fnmatchcase(name, pattern) and name in self]

    def words(self, name: str) -> list[str]:
        """Reading a flag is what makes it mapped."""
        if name not in self or not (row := self._row(name)) or row.kind in ("unneeded", "refused"):
            return []
        self._decided.setdefault(name, ("mapped", row.text.split()[0] if row.kind == "fields" else row.text))
        return list(self[name].words) or [""]

    def accept(self, names: str) -> None:
        for name in names.split():
            self.words(name)

    def on(self, name: str, default: bool = False) -> bool:
        if not (words := self.words(name)):
            return default
        if (text := " ".join(words).lower()) not in _SWITCH:
            raise self.error(name, f"takes no value, or true or false, not {text!r}")
        return _SWITCH[text]

    def text(self, name: str, default: str = "") -> str:
        words = self.words(name)
        if words and (len(words) > 1 or not words[0]):
            raise self.error(name, f"takes one value, not {' '.join(words)!r}")
        return words[0] if words and words[0] != "None" else default

    def required(self, name: str) -> str:
        if not (value := self.text(name)):
            raise SkyliftError(f"--{name} is required.")
        return value

    def choice(self, name: str, meanings: dict[str, Any], default: str) -> Any:
        """What its value means here. Any other value is refused."""
        value = " ".join(self.words(name)) or default
        if value not in meanings:
            self.refuse(name, f"Skylift has no counterpart of {value}. It has {', '.join(meanings)}")
        return meanings.get(value, meanings[default])

    def numbers(self, name: str) -> list[Any]:
        """Separated by spaces or commas. Whole ones are ints."""
        try:
            values = [float(x) for word in self.words(name) for x in word.strip("[]").rstrip(",").split(",")]
        except ValueError:
            values = [math.nan]
        if not all(map(math.isfinite, values)):
            raise self.error(name, f"must be a number, not {self[name].text!r}")
        return [int(value) if value.is_integer() else value for value in values]

    def number(self, name: str, default: Any = None) -> Any:
        if len(values := self.numbers(name)) > 1:
            raise self.error(name, f"takes one number, not {self[name].text!r}")
        return values[0] if values else default

    def count(self, name: str, default: Any = None, least: int = 1) -> Any:
        value = self.number(name)
        if value is not None and (not isinstance(value, int) or not least <= value < 2**40):
            raise self.error(name, f"must be a whole number of at least {least}, not {self[name].text!r}")
        return default if value is None else value

    def mapping(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(" ".join(self.words(name)) or "{}"))
        except (TypeError, ValueError):
            raise self.error(name, f"must be a JSON object, not {self[name].text!r}") from None

    def options(self) -> dict[str, Any]:
        """Those that take a flag's value as it is."""
        direct = {name: row.text for name in self._last if (row := self._row(name)) and row.kind == "options"}
        return {key: self._typed(name, key, self.words(name)) for name, key in direct.items() if name in self}

    def own_options(self) -> dict[str, Any]:
        """Skylift's own flags, which may stand among the others, and override them."""
        options = {}
        for name, flag in self._last.items():
            if (key := "data.files" if name == "data" else name.replace("-", "_")) in FIELDS and not self._row(name):
                options[key] = self._typed(name, key, list(flag.words) or [""])
                self._decided[name] = "mapped", key
        return options

    def _typed(self, name: str, key: str, words: list[str]) -> Any:
        if words == [""] and "bool" not in str(FIELDS[key].type):
            raise self.error(name, "needs a value")
        try:
            return convert(key, words if len(words) > 1 else words[0] or True)
        except OptionError as error:
            raise SkyliftError(f"{self[name]}: {error}") from None

    def skip(self, reason: str, names: str) -> None:
        """For flags that have a meaning, but no effect beside the others."""
        self._decided |= {name: ("not needed", reason) for name in names.split() if not self._is_refused(name)}

    def set_aside(self, section: str, reason: str) -> None:
        """For the flags that are left unread because another has been refused."""
        rows = _rows(section)
        self.skip(reason, " ".join(x for x in rows if rows[x].kind in ("fields", "derived") and x not in self._decided))

    def trial(self) -> "Flags":
        """A copy, on which nothing that is decided counts."""
        other = copy.copy(self)
        other._decided, other.changes = {}, []
        return other

    def refuse(self, name: str, reason: str) -> None:
        if name not in self._last:
            raise SkyliftError(f"{reason}.")
        self._decided[name] = "refused", reason

    def _is_refused(self, name: str) -> bool:
        return self._decided.get(name, ("",))[0] == "refused"

    def change(self, sentence: str) -> None:
        """Say where the meaning differs."""
        self.changes += [sentence] * (sentence not in self.changes)

    def error(self, name: str, problem: str) -> SkyliftError:
        return SkyliftError(f"{self[name]} {problem}.")

    def fates(self) -> list[Fate]:
        return [Fate(flag, *self._fate(flag)) for flag in self._given]

    def _fate(self, flag: Flag) -> tuple[Verdict, str]:
        name = self._name(flag)
        if self._last[name] is not flag:
            return "not needed", "it is given again later"
        if name not in self:
            return "not needed", "it is not set"
        if name in self._decided:
            return self._decided[name]
        if not (row := self._row(name)):
            close = difflib.get_close_matches(name, self._rows, n=1, cutoff=0.85)
            return "refused", "Skylift does not know it" + (f". Did you mean {close[0]}?" if close else "")
        if row.kind == "unneeded":
            return "not needed", row.text
        if row.kind != "refused":
            return (
                "refused",
                f"it would set {row.text.split()[0] if row.kind == 'fields' else row.text}, but cannot here",
            )
        if any(_same(flag.text.lower() or "true", value) for value in row.harmless):
            return "not needed", "this value changes nothing"
        return "refused", row.text


def _same(left: str, right: str) -> bool:
    try:
        return float(left) == float(right)
    except ValueError:
        return left == right
