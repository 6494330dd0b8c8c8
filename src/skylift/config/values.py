"""One conversion from loose values to a typed Config, whether they came from flags, YAML or Python."""

import dataclasses
import difflib
import json
import math
import operator
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Union, get_args, get_origin

from skylift.config import Config
from skylift.errors import SkyliftError

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class OptionError(SkyliftError):
    """A fault in one option, whose dotted name is `key`."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _walk(group: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in dataclasses.fields(group):
        if dataclasses.is_dataclass(field.type):
            yield from _walk(field.type, f"{field.name}.")
        else:
            yield prefix + field.name, field


FIELDS = dict(_walk(Config))
GROUPS: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(Config) if dataclasses.is_dataclass(f.type)}


def flag(key: str) -> str:
    return "--data" if key == "data.files" else "--" + key.replace("_", "-")


def plain_type(key: str) -> Any:
    """An option's type without its `| None`."""
    kind = FIELDS[key].type
    return get_args(kind)[0] if get_origin(kind) in (Union, types.UnionType) else kind


def unknown_option(key: str) -> OptionError:
    close = difflib.get_close_matches(key, FIELDS, n=1) or [name for name in FIELDS if name.endswith(f".{key}")]
    hint = f"Did you mean {flag(close[0])}?" if close else "`skylift train --help` lists the options."
    return OptionError(key, f"unknown option {flag(key)}. {hint}")


def flatten(values: Any, prefix: str = "") -> dict[str, Any]:
    """A Config or a nested mapping, as {dotted name: typed value}."""
    flat: dict[str, Any] = {}
    for name, value in (values if isinstance(values, Mapping) else vars(values)).items():
        key = prefix + str(name).replace("-", "_")
        if key in GROUPS and isinstance(value, Mapping | GROUPS[key]):
            flat |= flatten(value, f"{key}.")
        elif key in GROUPS and key != "data":
            raise OptionError(key, f"{key} is a group of options such as {next(k for k in FIELDS if key + '.' in k)}.")
        else:
            key = "data.files" if key == "data" else key
            flat[key] = convert(key, value)
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        group, _, name = key.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[name] = value
    return nested


def build(flat: Mapping[str, Any]) -> Config:
    return Config(**{name: GROUPS[name](**value) if name in GROUPS else value for name, value in nest(flat).items()})


def updated(config: Config, changes: Mapping[str, Any]) -> Config:
    return build(flatten(config) | flatten(changes))


def convert(key: str, value: Any) -> Any:
    if key not in FIELDS:
        raise unknown_option(key)
    kind = plain_type(key)
    if value is None and kind is not FIELDS[key].type:
        return None
    if get_origin(kind) is dict:
        mapping = _mapping(key, value, parse=get_args(kind)[1] is not str)
        return {name: _scalar(key, str, item) for name, item in mapping.items()} if kind == dict[str, str] else mapping
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_scalar(key, get_args(kind)[0], item) for item in items)
    return _scalar(key, kind, value)


def _scalar(key: str, kind: Any, value: Any) -> Any:
    def refuse(wanted: str) -> OptionError:
        return OptionError(key, f"{flag(key)} must be {wanted}, not {value!r}.")

    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise refuse("one of " + ", ".join(get_args(kind)))
        return value
    if kind is bool:
        if str(value).lower() not in _TRUTH:
            raise refuse("true or false")
        return _TRUTH[str(value).lower()]
    if kind is str:
        value = str(value) if key in ("profile", "record") and type(value) is int else value
        if not isinstance(value, str | os.PathLike):
            raise refuse("text")
        return os.fspath(value)
    try:
        number = kind(str(value))
    except ValueError:
        raise refuse("a whole number" if kind is int else "a number") from None
    if kind is float and not math.isfinite(number):
        raise refuse("a finite number")
    for name, bound in FIELDS[key].metadata["bounds"].items():
        holds, words = _BOUNDS[name]
        if not holds(number, bound):
            raise refuse(f"{words} {bound}")
    return number


def _mapping(key: str, value: Any, parse: bool) -> dict[str, Any]:
    """A mapping, from itself, a JSON object or NAME=VALUE words. With `parse`, a VALUE that is JSON is decoded."""
    if isinstance(value, Mapping):
        return dict(json.loads(json.dumps(dict(value), default=str)))
    result: dict[str, Any] = {}
    for word in map(str, value if isinstance(value, list | tuple) else [value]):
        if isinstance(whole := _json_or_text(word), dict):
            result |= whole
            continue
        for pair in [word] if parse else word.split(","):
            name, equals, item = pair.partition("=")
            if not equals or not name or name.lstrip().startswith("{"):
                raise OptionError(key, f"{flag(key)} takes NAME=VALUE or a JSON object, not {word!r}.")
            result[name.strip()] = _json_or_text(item) if parse else item
    return result


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
