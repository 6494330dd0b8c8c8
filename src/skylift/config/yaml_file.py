"""Options as a YAML file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from skylift.config import Config
from skylift.config.changed import DEFAULTS
from skylift.config.values import OptionError, flatten, nest
from skylift.config.yaml_loader import MAX_BYTES, ConfigLoader, RefusedValue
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
        kind = "" if isinstance(error, RefusedValue) else "not valid YAML: "
        # Of an anchor that is defined twice, only the context says what is wrong.
        problem = str(error.context).partition(";")[0] if error.problem == "second occurrence" else error.problem
        raise SkyliftError(f"{path}, line {line}: {kind}{problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SkyliftError(f"{path}: not valid YAML: {first_line(error)}. Save it as UTF-8 text.") from None


def compose(path: Path) -> tuple[ConfigLoader, Any]:
    """The file's tree of nodes, or None if it is empty, and the loader that makes values of them."""
    with explained_errors(path):
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise SkyliftError(f"{path} is over a config's limit of {MAX_BYTES >> 20} MiB. For data, use --data.")
        loader = ConfigLoader(text)
        return loader, loader.get_single_node()


def load(path: Path) -> dict[str, Any]:
    """The options that a file sets, by dotted name."""
    return typed(path, *read(path))


def read(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The file's mapping as it is, and the line of each dotted name in it."""
    loader, root = compose(path)
    lines = _key_lines(path, root)  # first, since making the values also merges the nodes that `<<` names
    with explained_errors(path):
        values = (root and loader.construct_document(root)) or {}
    if not isinstance(values, dict):
        raise SkyliftError(f"{path}, line 1: a config holds `name: value` lines, such as `steps: 100`.")
    return values, lines


def typed(path: Path, values: dict[str, Any], lines: dict[str, int]) -> dict[str, Any]:
    if "grid" in values:
        raise SkyliftError(f"{path}, line {lines.get('grid', 1)}: a grid is for `skylift sweep`.")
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
