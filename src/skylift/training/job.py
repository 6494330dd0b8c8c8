"""One run: its set-up, and what its loop does besides taking steps."""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from skylift.cluster.place import Place
from skylift.cluster.world import World
from skylift.config import Config
from skylift.console import say
from skylift.devices import Device
from skylift.engine.engine import TooLarge
from skylift.errors import Shrunk, SkyliftError
from skylift.files import fingerprint, new_folder
from skylift.models import load
from skylift.models.weights import StoredWeights
from skylift.options.values import updated
from skylift.runs import checkpoints
from skylift.runs.folder import RunFolder
from skylift.runs.progress import Bar
from skylift.runs.reference import ReferenceCache
from skylift.training import assemble, inputs, state, steps
from skylift.training.fit import fitted
from skylift.training.placement import Placement
from skylift.training.progress import Progress, remaining_steps, step_count, validation_steps
from skylift.training.resolve import resolved, with_rate
from skylift.training.steps import Taken


class Job:
    def __init__(self, config: Config, device: Device, world: World, place: Place = Place()) -> None:  # noqa: B008
        """Everything that can be checked without loading weights, writing to the output or hearing from other ranks."""
        self.device, self.world, self.place = device, world, place
        config, self.source, reading = inputs.open_model(config)
        self.data = inputs.open_data(config, reading)
        kind = load.model_class(self.source.config, scorer=config.method == "reward")
        self._skeleton = load.skeleton(kind, self.source.config)
        config = resolved(config, self.source, self._skeleton, self.data, device, world)
        self._placement = Placement(config, self.source, self._skeleton, self.data.longest, device, world.size)
        self._stored = StoredWeights(self.source, config.allow_pickle)
        self.config = with_rate(config, from_random=not self._stored)
        self.planned_steps = step_count(self.config, self.data, Progress())
        self.contents = {"model": self._stored.fingerprint(), "data": self.data.content}
        self.run = RunFolder(Path(self.config.output), world)
        self._memory_options = config.memory
        self.progress = Progress()
        self.reference_seconds = 0.0

    @property
    def steps(self) -> int:
        """More than planned if the run was given more epochs after it had ended in a short step."""
        return step_count(self.config, self.data, self.progress)

    def start(self, stack: ExitStack) -> None:
        """Load the model and bring it to where the run stands. `stack` ends whatever else that starts."""
        mesh = self._placement.mesh(self.world)
        config = fitted(self.config, self._skeleton, self.data.longest, self.device, mesh)
        budget = min(config.micro_tokens or 0, self.run.budget_that_fits(self._setting()))
        config = self.config = updated(config, {"micro_tokens": budget})
        checkpoint = checkpoints.newest(self.run.checkpoints, self.run.sites)
        if checkpoint:
            self.progress = Progress(**checkpoint.progress)
        placed = self._placement.load(config, self._stored, mesh)
        self.trainee = placed.trainee
        self.trainee.warn_of_unlearnable(self.data.stop_ids)
        owner = fingerprint([self.contents["model"], config.precision, config.model_config])
        reference = ReferenceCache(self.run.reference, owner, self.run.sites)
        objective = assemble.choose_objective(config, self.data.kind, reference.__getitem__)
        self.engine = assemble.build_engine(config, placed.decoder, placed.divided, objective, self.device)
        self.run.begin(config, self.planned_steps, self.contents)
        trained = sum(parameter.numel() for parameter in self.trainee.model.parameters() if parameter.requires_grad)
        where = self.device.name()
        if self.world.size > 1:
            where = f"{self.world.size} ranks ({mesh.layout.describe()}) of {where}"
        say(f"Training {trained:,} weights for {self.steps:,} steps on {where}, in {config.precision}.")
        self.engines, self._reference = {"": self.engine}, reference  # by their prefix in a checkpoint
        self._prepare(stack)
        if checkpoint:
            state.restore(self.engines, checkpoint)
            say(f"Resuming after step {self.progress.step}.")

    def _setting(self) -> str:
        """What a token budget that was found by running out of memory holds for."""
        return fingerprint([self._placement.layout, self._memory_options, self.device.name()])

    @contextmanager
    def shrinking(self) -> Iterator[None]:
        try:
            yield
        except TooLarge as error:
            self.run.note_budget(self._setting(), error.tokens)
            raise Shrunk(
                f"rank {self.world.rank} ran out of memory. The same command goes on from the last checkpoint, "
                f"with --micro-tokens {error.tokens}."
            ) from None

    def upcoming(self) -> Iterator[Any]:
        """What each step is to `take`. It is made on another thread while the step before it runs."""
        planned = map(self.engine.plan, remaining_steps(self.config, self.data, self.progress))
        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(next, planned, None)
            while (step := coming.result()) is not None:
                coming = thread.submit(next, planned, None)
                yield step

    def take(self, step: Any, lr: float, caught: list[int], alarm: bool) -> Taken:
        return steps.take(self.engine, step, lr, self.progress, caught, alarm)

    def settle(self) -> None:
        """Before the loop is left: finish what all ranks have begun together."""

    def _prepare(self, stack: ExitStack) -> None:
        """While the model is still the one that the run started from: the reference pass of DPO."""
        config, began, reference = self.config, time.perf_counter(), self._reference
        if config.method != "dpo":
            return
        ahead = chain(remaining_steps(config, self.data, self.progress), validation_steps(config, self.data))
        with self.world.busy():
            wanted = (reference.missing(self.engine.objective.needs_reference(samples)) for samples in ahead)
            needs = list(filter(None, wanted))
        if not needs:
            return
        with Bar("reference", len(needs)) as bar:
            for needed in needs:
                start = time.perf_counter()
                if sequences := reference.missing(needed):  # an earlier epoch may have brought them
                    reference.add(sequences, self.engine.measure(sequences).tolist())
                bar.advance(sum(map(len, needed)), time.perf_counter() - start)
        self.reference_seconds = time.perf_counter() - began

    def validate(self) -> dict[str, float]:
        sums: Counter[str] = Counter()
        size = 0
        for step in map(self.engine.plan, validation_steps(self.config, self.data)):
            means = self.engine.totals(self.engine.evaluate(step))
            sums.update({name: value * step.size for name, value in means.items()})
            size += step.size
        means = {f"eval_{name}": total / max(size, 1) for name, total in sums.items()}
        shown = "  ".join(
            f"{name} {means[name]:.4f}" for name in ("eval_loss", "eval_reward_accuracy") if name in means
        )
        say(f"step {self.progress.step}  {shown}")
        return means

    def export(self, target: Path, integers: str = "none") -> None:
        """Rank 0 writes, and the others send it their parts of one tensor at a time."""
        world, shards = self.world, self.engine.shards
        if not all(world.exchange(all(bool(x.tensor.isfinite().all()) for x in state.weights(self.engine)))):
            raise SkyliftError("the run diverged: its weights are no longer finite. Lower --lr, in a new --output.")
        buffers = dict(self.engine.decoder.model.named_buffers(remove_duplicate=False))
        first = {x: name for name, x in self.trainee.model.named_parameters()}

        def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
            if name in buffers:
                return buffers[name].to("cpu", dtype)
            with world.listening():
                return shards.whole(first[self.trainee.model.get_parameter(name)], dtype)

        if world.rank == 0:
            with world.busy(), new_folder(target) as folder:
                self.trainee.export(folder, self.data.stop_ids, fetch, world.size, integers)
        else:
            for name, dtype in self.trainee.exported(integers).items():
                fetch(name, dtype)
        world.exchange()
