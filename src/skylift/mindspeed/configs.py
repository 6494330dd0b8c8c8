"""Reads YAML config files and Hydra's overrides as lists of flags."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from skylift.config import yaml_file
from skylift.config.yaml_loader import MAX_BYTES, ConfigLoader
from skylift.errors import SkyliftError
from skylift.mindspeed.flags import Flag
from skylift.mindspeed.shell import Word

_NOT_SECTIONS = ("dataset", "eval_dataset", "map_keys", "gradient_checkpointing_kwargs", "kt_config")
_FSDP2_SECTIONS = ("model", "data", "parallel", "training", "inference", "optimization")
# In MindSpeed RL, a later section overrides an earlier one.
_RL_SECTIONS = ("megatron-training", "actor-config", "rl-config", "generate-config", "critic-config")
_MAX_VALUES = 100_000  # YAML aliases can make a small file expand without end
TRAINERS = {"rl": "MindSpeed RL", "verl": "veRL", "llama-factory": "LLaMA-Factory", "preprocess": "MindSpeed-LLM"}
TRAINERS |= {"fsdp2": "MindSpeed-LLM", "mm": "MindSpeed-MM", "mm fsdp2": "MindSpeed-MM"}


def read(path: Path) -> list[Flag]:
    """One flag for each setting, named by its dotted path through the file."""
    with yaml_file.explained_errors(path):
        root = _compose_json(path) if path.suffix.lower() == ".json" else yaml_file.compose(path)[1]
        if not isinstance(root, yaml.MappingNode):
            raise SkyliftError(f"{path}, line 1: a config holds `name: value` lines.")
        return list(_walk(root, "", path, iter(range(_MAX_VALUES))))


def _compose_json(path: Path) -> Any:
    """YAML's reader keeps the lines, and takes any JSON once its tabs are spaces."""
    with path.open("rb") as file:
        return ConfigLoader(file.read(MAX_BYTES).replace(b"\t", b" ")).get_single_node()


def find(names: list[str], search: Sequence[Path]) -> Path:
    """The first of these files, from here or from a folder of `search`. A `$(...)` before a name is such a folder."""
    names = [name.rpartition(")/")[2] if name.startswith("$(") else name for name in names]
    for path in (folder / name for folder in (Path(), *search) for name in names):
        if path.is_file():
            return path
    raise SkyliftError(f"the config {names[0]} does not exist. Run this from where the script is run.")


def kind_of(flags: list[Flag]) -> str | None:
    """Which of TRAINERS a config file is for, by its sections."""
    sections = {flag.spelling.partition(".")[0] for flag in flags}
    if sections & {"megatron_training", "actor_config"}:
        return "rl"
    if "actor_rollout_ref" in sections:
        return "verl"
    if "model_name_or_path" in sections and not sections & {"export_dir", "infer_backend"}:
        return "llama-factory"
    if "output_prefix" in sections:
        return "preprocess"
    if "gpt_args" in sections:
        return "mm"
    if {"model", "training"} <= sections:
        return "mm fsdp2" if any(flag.name.startswith("data.dataset-param.") for flag in flags) else "fsdp2"
    return None


def _walk(node: Any, prefix: str, path: Path, budget: Iterator[int]) -> Iterator[Flag]:
    for key, value in node.value:
        name, location = f"{prefix}{key.value}", f"{path}, line {key.start_mark.line + 1}"
        if name == "defaults" and isinstance(value, yaml.SequenceNode):  # Hydra's list of files to include
            for item in value.value:
                if isinstance(item, yaml.MappingNode) and [x.value for x, _ in item.value] == ["model"]:
                    yield from _walk(item, "defaults.", path, budget)
                else:
                    yield Flag(name, name, (str(_value(item, budget)),), location)
        elif isinstance(value, yaml.MappingNode) and key.value not in _NOT_SECTIONS and next(budget, None) is not None:
            yield from _walk(value, prefix if key.value == "<<" else f"{name}.", path, budget)
        else:
            items = _value(value, budget) if isinstance(value, yaml.SequenceNode) else [_value(value, budget)]
            values = tuple(item if isinstance(item, str) else json.dumps(item) for item in items)
            yield Flag(name, name.replace("_", "-"), values or ("null",), location)


def _value(node: Any, budget: Iterator[int]) -> Any:
    """Numbers stay text, since each flag is converted to its own type when it is read."""
    if next(budget, None) is None:
        raise yaml.YAMLError(f"it has over {_MAX_VALUES} values")
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _value(value, budget) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, budget) for item in node.value]
    if node.tag.endswith(":bool"):
        return node.value.lower() in ("true", "yes", "on")
    return None if node.tag.endswith(":null") else node.value


def parse_hydra(words: list[Word]) -> list[Flag]:
    """Overrides of the form NAME=VALUE, and Hydra's own flags."""
    flags: list[Flag] = []
    for word in words:
        spelling, equals, value = word.text.partition("=")
        if equals or spelling.startswith("--") or not flags or flags[-1].values:
            name = spelling.lstrip("+-").replace("_", "-")
            flags.append(Flag(spelling, name, (value.strip("'\"") or "null",) if equals else (), word.location))
        else:
            flags[-1] = replace(flags[-1], values=(word.text,))
    return flags


def _section(flag: Flag) -> str:
    return flag.name.partition(".")[0].rstrip(":")


def _without_section(flag: Flag, prefix: str = "") -> Flag:
    return replace(flag, name=prefix + flag.name.partition(".")[2].rstrip(":"))  # some scripts end a name in a colon


def fsdp2(flags: list[Flag]) -> list[Flag]:
    """The sections can be dropped, since no name is in two of them."""
    return [_without_section(flag) if _section(flag) in _FSDP2_SECTIONS else flag for flag in flags]


def verl(flags: list[Flag]) -> list[Flag]:
    return [replace(flag, name=flag.name.removeprefix("actor-rollout-ref.")) for flag in flags]


def mindspeed_rl(flags: list[Flag], folder: Path) -> list[Flag]:
    """Flatten the sections. The flags of the model file that the config names come first, so that its own win."""
    flat = []
    names = ("megatron_training.model", "actor_config.model")
    if models := [flag for flag in flags if flag.spelling.removeprefix("--") in names]:
        file = folder / "model" / f"{models[-1].text}.yaml"
        if not file.is_file():
            raise SkyliftError(f"{models[-1]} names {file}, which does not exist. Copy it there.")
        flat = [_without_section(flag) for flag in read(file)]
    for section in _RL_SECTIONS:
        prefix = "critic." if section == "critic-config" else ""
        flat += [_without_section(flag, prefix) for flag in flags if flag.name.startswith(f"{section}.")]
    return flat + [flag for flag in flags if _section(flag) not in _RL_SECTIONS]
