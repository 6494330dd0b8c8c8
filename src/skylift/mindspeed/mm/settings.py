"""Gathers the settings of a MindSpeed-MM command, from its flags and the files that it names, as one list of flags.

A setting has one name here, whether it came from a YAML file, from model.json or data.json, or from a dotted flag.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from skylift.mindspeed import configs
from skylift.mindspeed.flags import Flag

_FILES = {"mm-model": "model.", "mm-data": "data.", "fsdp2-config-path": "sharding."}
# The first that a name starts with is replaced.
_PREFIXES = {
    "gpt-args.": "",
    "lora-args.": "",
    "data.dataloader-param.": "loader.",
    "data.dataset-param.basic-parameters.": "dataset.",
    "data.dataset-param.preprocess-parameters.": "preprocess.",
    "data.dataset-param.attr.": "attr.",
    "data.dataset-param.": "dataset.",
    "data.val-dataset-param.basic-parameters.": "val.dataset.",
    "data.val-dataset-param.preprocess-parameters.": "val.preprocess.",
    "data.val-dataset-param.attr.": "val.attr.",
    "data.val-dataset-param.": "val.dataset.",
}


def gather(given: list[Flag], search: Sequence[Path]) -> list[Flag]:
    """What the named files set comes first, so that `given` overrides it."""
    given = list(map(_renamed, given))
    named = {flag.name: flag.text for flag in given if flag.name in _FILES and flag.text}
    from_files = [
        _renamed(replace(flag, name=_FILES[name] + flag.name))
        for name, file in named.items()
        for flag in configs.read(configs.find([file], search))
    ]
    return from_files + given


def _renamed(flag: Flag) -> Flag:
    if flag.name.isupper():  # such as SAVE_PATH at the top of a YAML file
        return replace(flag, name=f"anchor.{flag.name}")
    old = next((prefix for prefix in _PREFIXES if flag.name.startswith(prefix)), None)
    return replace(flag, name=_PREFIXES[old] + flag.name.removeprefix(old)) if old else flag
