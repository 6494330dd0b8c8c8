"""A model folder that carries on another trainer's run: its step, its count of samples, and perhaps Adam's moments.

A run from such a folder starts where that one stood, until it has a checkpoint of its own.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from skylift.config import Config
from skylift.console import warn
from skylift.errors import SkyliftError, first_line
from skylift.files import read_versioned
from skylift.region import Region

VERSION = 1
FOLDER = "resume"  # where a conversion puts one
MOMENTS = ("exp_avg", "exp_avg_sq")  # each a folder of tensors, named as the weights are on disk
_RECORD = "resume.json"


@dataclass(frozen=True)
class Position:
    step: int
    samples: int


def describe(folder: Path, position: Position, adam: dict[str, Any] | None) -> None:
    """`adam` has the count of its steps and its betas, if the folder has its moments."""
    record = {"version": VERSION, "step": position.step, "samples": position.samples, "adam": adam}
    (folder / _RECORD).write_text(json.dumps(record, indent=2))


def has_imported_state(folder: Path) -> bool:
    return (folder / _RECORD).is_file()


class ImportedState:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            record = read_versioned(folder / _RECORD, VERSION)
            self.position, self.adam = Position(int(record["step"]), int(record["samples"])), record["adam"]
            files = {slot: [safe_open(x, "pt") for x in (folder / slot).glob("*.safetensors")] for slot in MOMENTS}
        except (KeyError, SafetensorError, TypeError, ValueError) as error:
            raise SkyliftError(f"{folder} is damaged ({first_line(error)}). Convert its checkpoint again.") from None
        self._files = {(slot, name): file for slot in files for file in files[slot] for name in file.keys()}  # noqa: SIM118

    def check(self, config: Config, steps: int | None, supervised: bool) -> None:
        step, fix = self.position.step, f"To start a new run from its weights, use --model {self._folder.parent}"
        if not (supervised and steps) or config.lora.rank or config.optim.name != "adamw":
            raise SkyliftError(f"{self._folder} goes on with pretrain or sft, of all weights, under AdamW. {fix}")
        if steps <= step if config.steps else steps * config.batch_size <= self.position.samples:
            raise SkyliftError(
                f"{self._folder} goes on after step {step:,} and {self.position.samples:,} samples, and this run "
                "would be over by then. Raise --steps or --epochs, which count from the very start."
            )
        if self.adam and self.adam["betas"] not in (None, [config.optim.beta1, config.optim.beta2]):
            warn("Adam's moments were made with --optim.beta1 {} --optim.beta2 {}.".format(*self.adam["betas"]))

    def has(self, name: str) -> bool:
        return (MOMENTS[0], _on_disk(name, 0)[0]) in self._files

    def read(self, slot: str, name: str, region: Region) -> torch.Tensor:
        """`name` is the weight's in the model, which stacks the experts that a folder has one by one."""
        try:
            if _on_disk(name, 0) == [name]:
                return region.take(self._files[slot, name].get_slice(name))
            within = Region(region.shape[1:], region.spans[1:])
            experts = (_on_disk(name, expert) for span in region.spans[0] for expert in span)
            return torch.stack(
                [within.take(torch.cat([self._files[slot, x].get_tensor(x) for x in own])) for own in experts]
            )
        except KeyError:
            raise SkyliftError(f"{self._folder / slot} lacks {name}. Convert its checkpoint again.") from None


def _on_disk(name: str, expert: int) -> list[str]:
    path, _, leaf = name.rpartition(".")
    parts = leaf.removesuffix("_proj").split("_") if path.endswith(".experts") else ()
    return [f"{path}.{expert}.{part}_proj.weight" for part in parts] or [name]


def starting_state(config: Config, steps: int | None, supervised: bool) -> ImportedState | None:
    """Where a run without a checkpoint starts, if its model carries on another trainer's run."""
    if not has_imported_state(model := Path(config.model)):
        return None
    (imported := ImportedState(model)).check(config, steps, supervised)
    return imported
