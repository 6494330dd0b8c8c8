"""One run: its set-up, and what its loop does besides taking steps."""

import time
from collections import Counter
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import torch

from skylift.config import Config
from skylift.console import say
from skylift.devices import Device
from skylift.files import fingerprint, new_folder
from skylift.models import load
from skylift.models.trainee import Trainee
from skylift.models.weights import StoredWeights
from skylift.options.values import updated
from skylift.runs import checkpoints
from skylift.runs.folder import RunFolder
from skylift.runs.progress import Bar
from skylift.runs.reference import ReferenceCache
from skylift.training import assemble, inputs
from skylift.training.progress import Progress, remaining_steps, step_count, validation_steps
from skylift.training.resolve import resolved


class Job:
    def __init__(self, config: Config, device: Device) -> None:
        """Everything that can be checked without loading weights or writing to the output."""
        self.device = device
        config, self._source, reading = inputs.open_model(config)
        self.data = inputs.open_data(config, reading)
        self._stored = StoredWeights(self._source, config.allow_pickle)
        kind = load.model_class(self._source.config, scorer=config.method == "reward")
        self._skeleton = load.skeleton(kind, self._source.config)
        self.config = resolved(config, self._source, self._skeleton, self.data, device, from_random=not self._stored)
        self.planned_steps = step_count(self.config, self.data, Progress())
        self.contents = {"model": self._stored.fingerprint(), "data": self.data.content}
        self.run = RunFolder(Path(self.config.output))
        self.progress = Progress()
        self.reference_seconds = 0.0

    @property
    def steps(self) -> int:
        """More than planned if the run was given more epochs after it had ended in a short step."""
        return step_count(self.config, self.data, self.progress)

    def start(self) -> None:
        """Load the model and bring it to where the run stands."""
        budget = assemble.token_budget(self.config, self._skeleton, self.data.longest, self.device)
        config = self.config = updated(self.config, {"micro_tokens": budget})
        checkpoint = checkpoints.newest(self.run.checkpoints)
        if checkpoint:
            self.progress = Progress(**checkpoint.progress)
        self.trainee = Trainee(config, self._source, self._stored, self.device)
        self.trainee.warn_of_unlearnable(self.data.stop_ids)
        owner = fingerprint([self.contents["model"], config.precision, config.model_config])
        reference = ReferenceCache(self.run.reference, owner)
        objective = assemble.choose_objective(config, self.data.kind, reference.__getitem__)
        self.engine = assemble.build_engine(config, self.trainee.model, objective, self.data.longest, self.device)
        self.run.begin(config, self.planned_steps, self.contents)
        trained = sum(parameter.numel() for parameter in self.engine.optimizer.parameters.values())
        say(f"Training {trained:,} weights for {self.steps:,} steps on {self.device.name()}, in {config.precision}.")
        if config.method == "dpo":
            self._fill(reference)  # now, while the model is still the one that the run started from
        if checkpoint:
            self._restore(checkpoint)

    def _fill(self, reference: ReferenceCache) -> None:
        config, began = self.config, time.perf_counter()
        steps = chain(remaining_steps(config, self.data, self.progress), validation_steps(config, self.data))
        needs = [
            needed for samples in steps if (needed := reference.missing(self.engine.objective.needs_reference(samples)))
        ]
        if not needs:
            return
        with Bar("reference", len(needs)) as bar:
            for needed in needs:
                start = time.perf_counter()
                if sequences := reference.missing(needed):  # an earlier epoch may have brought them
                    reference.add(sequences, self.engine.measure(sequences).tolist())
                bar.advance(sum(map(len, needed)), time.perf_counter() - start)
        self.reference_seconds = time.perf_counter() - began

    def _tensors(self) -> dict[str, torch.Tensor]:
        parts = {"model": self.trainee.state(), "optimizer": self.engine.optimizer.state()}
        tensors = {f"{part}/{name}": x for part, state in parts.items() for name, x in state.items()}
        return tensors | {f"random/{self.device.torch_device.type}": self.device.random_state()}

    def _restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        keys = checkpoint.keys()
        self.engine.optimizer.allocate([key.removeprefix("optimizer/") for key in keys if key.startswith("optimizer/")])
        # The random state of another kind of device is of no use here.
        tensors = {key: x for key, x in self._tensors().items() if key in keys or not key.startswith("random/")}
        checkpoint.load(tensors)
        if (state := tensors.get(f"random/{self.device.torch_device.type}")) is not None:
            self.device.set_random_state(state)
        say(f"Resuming after step {self.progress.step}.")

    def save(self) -> None:
        progress = self.progress
        checkpoints.save(
            self.run.checkpoints, progress.step, self._tensors(), asdict(progress), self.config.checkpoint.keep
        )

    def validate(self) -> dict[str, float]:
        sums: Counter[str] = Counter()
        size = 0
        for step in map(self.engine.plan, validation_steps(self.config, self.data)):
            sums.update({name: value.item() * step.size for name, value in self.engine.evaluate(step).items()})
            size += step.size
        means = {f"eval_{name}": total / max(size, 1) for name, total in sums.items()}
        shown = "  ".join(
            f"{name} {means[name]:.4f}" for name in ("eval_loss", "eval_reward_accuracy") if name in means
        )
        say(f"step {self.progress.step}  {shown}")
        return means

    def export(self) -> None:
        with new_folder(self.run.model) as folder:
            self.trainee.export(folder, self.data.stop_ids)
        self.run.mark_exported(self.planned_steps)
