"""Options as a YAML file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from skylift.config import Config
from skylift.config.changed import DEFAULTS
from skylift.config.values import OptionError, flatten, nest
from skylift.errors import SkyliftError, first_line


@contextmanager
def explained_errors(path: Path) -> Iterator[None]:
    """Turn a failure to read or parse the YAML file into a message with its line."""
    try:
        yield
    except OSError as error:
        raise SkyliftError(f"cannot read the config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SkyliftError(f"{path}, line {line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SkyliftError(f"{path}: not valid YAML: {first_line(error)}. Save it as UTF-8 text.") from None


def load(path: Path) -> dict[str, Any]:
    """The options that a file sets, by dotted name."""
    with explained_errors(path):
        values = yaml.safe_load(text := path.read_bytes()) or {}
    if not isinstance(values, dict):
        raise SkyliftError(f"{path}, line 1: a config holds `name: value` lines, such as `steps: 100`.")
    lines = _key_lines(path, yaml.compose(text, yaml.SafeLoader))
    try:
        return flatten(values)
    except OptionError as error:
        line = lines.get(error.key) or lines.get(error.key.partition(".")[0], 1)
        raise SkyliftError(f"{path}, line {line}: {error}") from None


def _key_lines(path: Path, node: Any, prefix: str = "") -> dict[str, int]:
    lines: dict[str, int] = {}
    for name, value in node.value if isinstance(node, yaml.MappingNode) else ():
        key, line = prefix + str(name.value).replace("-", "_"), name.start_mark.line + 1
        if key in lines:
            raise SkyliftError(f"{path}, line {line}: {key} is also set on line {lines[key]}. Remove one of them.")
        lines[key] = line
        if not prefix:
            lines |= _key_lines(path, value, f"{key}.")
    return lines


def dump(config: Config, changed_only: bool = False) -> str:
    values = {key: x for key, x in flatten(config).items() if not (changed_only and x == DEFAULTS[key])}
    return yaml.safe_dump(nest(values), sort_keys=False, allow_unicode=True)
