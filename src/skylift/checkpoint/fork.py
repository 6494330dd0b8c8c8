"""`--fork`: another run's checkpoint as the start of this one."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skylift.checkpoint import checkpoints
from skylift.checkpoint.inputs import RunInputs
from skylift.checkpoint.run_folder import read_record, recorded_options
from skylift.checkpoint.storage_groups import StorageGroups
from skylift.config import Config, fork
from skylift.config.changed import group
from skylift.config.values import flag, flatten
from skylift.errors import SkyliftError, first_line

# These decide which tensors a checkpoint has, and what they mean.
_FIXED = ["method", "model_config", "optim.name", "optim.states", "media.freeze", "mtp.layers", "quant.base"]
_FIXED += ["diffusion.ema", *(key for key in group("lora") if key != "lora.dropout")]


@dataclass(frozen=True)
class Parent:
    folder: Path
    checkpoint: checkpoints.Checkpoint
    options: dict[str, Any]  # those that made it the run that it is
    has_same_data: bool


def open_parent(config: Config, inputs: RunInputs, storage: StorageGroups) -> Parent:
    assert config.fork
    with storage.world.propagate_errors():
        folder, name = fork.locate(config.fork)
        try:
            record = read_record(folder)
            options = recorded_options(record)
            refusals = inputs.compare(record, (folder / "run.json").stat().st_mtime, models_only=True).refusals
            has_same_data = record["contents"].get("data") == inputs.contents.get("data")
        except (KeyError, TypeError, ValueError) as error:
            raise SkyliftError(f"{folder / 'run.json'} is damaged ({first_line(error)}). Restore it.") from None
        own = json.loads(json.dumps(flatten(config)))
        refusals += [
            f"{flag(key)} is {json.dumps(options[key])} there and {json.dumps(own[key])} here"
            for key in _FIXED
            if options[key] != own[key]
        ]
        if refusals:
            raise SkyliftError(
                f"a fork goes on with the weights and the optimizer of {folder}, but {'; '.join(refusals)}. "
                "Take that run's model and options, or start from its export with --model in place of --fork."
            )
    checkpoint = checkpoints.latest_intact(folder / "checkpoints", storage, name)
    assert checkpoint
    return Parent(folder, checkpoint, options, has_same_data)
