"""The trainers and the other objects that a run saves, on their way into a checkpoint and back."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from skylift.checkpoint import state
from skylift.checkpoint.checkpoints import Checkpoint
from skylift.console import warn
from skylift.engine.base_trainer import BaseTrainer
from skylift.engine.optimizer_step import TrainerState
from skylift.errors import SkyliftError
from skylift.region import TensorShard


class RunState:
    def __init__(self, trainer: BaseTrainer, others: Mapping[str, Any]) -> None:
        """Trainers are keyed by the prefix of their entries in a checkpoint, which is empty for the first."""
        self._world = trainer._world
        self.models: dict[str, Any] = {"": trainer}
        self.models |= {f"{name}/": x for name, x in others.items() if isinstance(x, BaseTrainer)}
        # A frozen model has nothing to save, and so is not loaded until it is used.
        self.trainers = {prefix: x for prefix, x in self.models.items() if not (prefix and x._is_frozen)}
        self._objects = {name: x for name, x in others.items() if not isinstance(x, BaseTrainer)}
        for name, value in self._objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise SkyliftError(f"{name} cannot be saved: it needs the methods state_dict and load_state_dict.")

    def check(self) -> None:
        """Fail now, rather than at the first checkpoint, if an object holds what cannot be saved."""
        for name, value in self._objects.items():
            state.encode(value.state_dict(), f"state/{name}", [])

    def collect(self) -> tuple[list[TensorShard], dict[str, Any]]:
        """This rank's tensors, and the entries for the checkpoint's progress."""
        tensors: list[Any] = []
        progress: dict[str, Any] = {"trainers": {prefix: asdict(x._state) for prefix, x in self.trainers.items()}}
        if self._objects:
            with self._world.propagate_errors():
                own = self._objects.items() if self._world.rank == 0 else ()
                states = {name: state.encode(value.state_dict(), f"state/{name}", tensors) for name, value in own}
            progress["state"] = self._world.all_gather_object(states)[0]
        return state.tensor_shards({prefix: x._engine for prefix, x in self.trainers.items()}) + tensors, progress

    def restore(self, checkpoint: Checkpoint) -> None:
        progress = checkpoint.progress
        state.restore({prefix: x._engine for prefix, x in self.trainers.items()}, checkpoint)
        for prefix, trainer in self.trainers.items():
            # Version 1 had one loss scale for the whole run, and no count of optimizer steps.
            old = {"version": progress["step"]} | {
                x: progress[x] for x in ("loss_scale", "calm_steps") if x in progress
            }
            trainer._state = TrainerState(**progress.get("trainers", {}).get(prefix, old))
        saved, tensors = progress.get("state", {}), list[Any]()
        states = {name: state.decode(saved[name], f"state/{name}", tensors) for name in saved if name in self._objects}
        if states:
            checkpoint.load(tensors)
        for name, value in states.items():
            self._objects[name].load_state_dict(value)
        for name in sorted(saved.keys() ^ self._objects.keys()):
            reason = "this Run was not given it" if name in saved else "the checkpoint lacks it"
            warn(f"{name} is not restored: {reason}.")
        for prefix in sorted(progress.get("trainers", {}).keys() - self.trainers.keys()):
            warn(f"{prefix[:-1]} is not restored: this Run was not given it.")
