"""Turns loose values from flags, YAML or Python into a typed Config. pydantic converts and checks each value."""

import dataclasses
import difflib
import json
import math
import os
import re
import reprlib
import types
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BeforeValidator, ConfigDict, Field, StrictStr, TypeAdapter, ValidationError

from skylift.config import Config
from skylift.errors import SkyliftError, first_line

_BOUNDS = {"least": "ge", "most": "le", "above": "gt", "below": "lt"}  # pydantic's names for the bounds of `option`
_PYDANTIC = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
# The form that a value must have, by the type of pydantic's error or by the first word of that type.
_WANTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "literal": "one of {choices}",
    "greater_than_equal": "at least {least}",
    "less_than_equal": "at most {most}",
    "greater_than": "above {above}",
    "less_than": "below {below}",
}
# Beyond these, a count or a time overflows, or no memory holds what it asks for. Where a huge value only means "never"
# or "all", as in --checkpoint.every, it has no ceiling but the last.
_CEILINGS: dict[float, str] = {
    10**6: "lora.rank rl.group_size rl.updates diffusion.resolution diffusion.frames "
    "diffusion.text_length parallel.tp parallel.pp parallel.cp parallel.ep parallel.replicas parallel.pp_chunks "
    "parallel.pp_layers",
    9 * 10**9: "epochs rl.timeout parallel.timeout",
    10**18: "steps fork_skip data.max_rows",
    3e38: "dpo.desirable_weight dpo.undesirable_weight rl.clip rl.clip_high rl.value_clip rl.correction_cap",  # fp32
}
_CEILING = {key: ceiling for ceiling, keys in _CEILINGS.items() for key in keys.split()}
_LARGEST_INT = 10**100
# The other texts are paths, or names of modules or devices.
_FREE_TEXT = ("rl.stop", "rl.format", "rl.judge_prompt", "data.system", "wandb", "swanlab", "mlflow")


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
    """`value` in the type that the option declares, or an error that names the flag and the form that it takes."""
    if key not in FIELDS:
        raise unknown_option(key)
    try:
        return _within_ceiling(key, _adapter(key).validate_python(value))
    except RecursionError:
        raise OptionError(key, f"{flag(key)} is nested too deeply. Flatten it.") from None
    except ValidationError as errors:
        error = errors.errors()[0]
    wanted = _WANTED.get(error["type"]) or _WANTED.get(error["type"].partition("_")[0], "of another type")
    choices = ", ".join(re.findall("'(.*?)'", error.get("ctx", {}).get("expected", "")))
    wanted = wanted.format(choices=choices, **FIELDS[key].metadata["bounds"])
    raise OptionError(key, f"{flag(key)} must be {wanted}, not {_shown(error['input'])}.")


def _within_ceiling(key: str, value: Any) -> Any:
    for number in _as_list(value):
        ceiling = _CEILING.get(key, _LARGEST_INT if type(number) is int else math.inf)
        if type(number) in (int, float) and number > ceiling:
            raise OptionError(key, f"{flag(key)} must be at most {ceiling:.0e}, not {_shown(number)}.")
    return value


def _shown(value: Any) -> str:
    """Short enough for a message."""
    if isinstance(value, int) and abs(value) > _LARGEST_INT:  # Python refuses to print the longest.
        return "a number of over 100 digits"
    return reprlib.repr(value)


@cache
def _adapter(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(_annotated(key, FIELDS[key].type), config=_PYDANTIC)


def _annotated(key: str, kind: Any) -> Any:
    """The type with the option's bounds, and with the spellings that we accept beyond pydantic's own."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return Union[tuple(_annotated(key, each) for each in arguments)]  # noqa: UP007
    if origin is tuple:
        return Annotated[tuple[_annotated(key, arguments[0]), ...], BeforeValidator(_as_list)]  # type: ignore[misc]
    if origin is dict:
        return Annotated[kind, BeforeValidator(partial(_as_mapping, key, kind != dict[str, str]))]
    if kind in (int, float):
        bounds: Any = {_BOUNDS[name]: bound for name, bound in FIELDS[key].metadata["bounds"].items()}
        return Annotated[kind, Field(strict=True, **bounds), BeforeValidator(partial(_as_number, kind))]
    if kind is bool:
        return Annotated[bool, BeforeValidator(str)]
    return Annotated[StrictStr, BeforeValidator(partial(_as_text, key))] if kind is str else kind


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_number(kind: type, value: Any) -> Any:
    """Python reads the digits, since pydantic's own reading takes "0-50" for -50 and refuses full-width ones."""
    try:
        return kind(str(value))
    except ValueError:
        return value


def _as_text(key: str, value: Any) -> Any:
    if key in ("profile", "record") and type(value) is int:  # these list steps, such as 3 or 10-12
        return str(value)
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str) and key in ("rl.stop", "data.system") and re.search("[\ud800-\udfff]", text):
        raise OptionError(key, f"{flag(key)} must be valid UTF-8, not {_shown(text)}.")
    if isinstance(text, str) and key not in _FREE_TEXT:
        # The surrogates that are left out here stand for the bytes of a file name that is not UTF-8.
        if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
            raise OptionError(key, f"{flag(key)} has a character that no name may hold: {_shown(text)}. Remove it.")
        if os.path.expanduser(text).startswith("~"):  # noqa: PTH111
            raise OptionError(key, f"{flag(key)}: {_shown(text)} is in no user's home. Begin it with ~/ or ./ instead.")
    return text


def _as_mapping(key: str, json_values: bool, value: Any) -> dict[str, Any]:
    """From a mapping, a JSON object or NAME=VALUE words. With `json_values`, a VALUE that is JSON is decoded."""
    if isinstance(value, Mapping):
        try:
            return dict(json.loads(json.dumps(dict(value), default=str)))
        except (TypeError, ValueError) as error:
            raise OptionError(key, f"{flag(key)} takes only what JSON can hold: {first_line(error)}.") from None
    result: dict[str, Any] = {}
    for word in map(str, _as_list(value)):
        if isinstance(whole := _json_or_text(word), dict):
            result |= whole
            continue
        for pair in [word] if json_values else word.split(","):
            name, equals, item = pair.partition("=")
            if not equals or not name or name.lstrip().startswith("{"):
                raise OptionError(key, f"{flag(key)} takes NAME=VALUE or a JSON object, not {word!r}.")
            result[name.strip()] = _json_or_text(item) if json_values else item
    return result


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
