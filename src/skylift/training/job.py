"""One run, as the loop sees it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

from skylift.checkpoint import checkpoints
from skylift.checkpoint.run_folder import RunFolder
from skylift.config import Config
from skylift.config.watch_rules import check_reached
from skylift.console import say
from skylift.devices import Device
from skylift.distributed.env import DistEnv
from skylift.distributed.world import World
from skylift.engine.learner import Learner
from skylift.errors import SkyliftError
from skylift.training import state, steps
from skylift.training.inputs import Data
from skylift.training.progress import Progress, remaining_steps, step_count, validation_steps
from skylift.training.steps import Taken


class Job(ABC):
    """Making one checks all that can be without loading weights, writing to the output or hearing from other ranks."""

    engine: Learner
    to_save_memory: str  # the advice when a run is out of memory
    flops_per_token: float  # of the matmuls with weights, forward and backward

    def __init__(self, config: Config, data: Data, weights: str, device: Device, world: World, place: DistEnv) -> None:
        """`weights` is a fingerprint of those that it starts from."""
        self.config, self.data, self.device, self.world, self.place = config, data, device, world, place
        self.planned_steps = step_count(config, data, Progress())
        check_reached(config, self.planned_steps)
        self.contents = {"model": weights, "data": data.content}
        self.run = RunFolder(Path(config.output), world)
        self.engines: dict[str, Learner] = {}  # by their prefix in a checkpoint
        self.progress = Progress()
        self.reference_seconds = 0.0

    @property
    def steps(self) -> int:
        """More than planned if the run was given more epochs after it had ended in a short step."""
        return step_count(self.config, self.data, self.progress)

    def start(self, stack: ExitStack) -> None:
        """Load the model and bring it to where the run stands. `stack` ends whatever else that starts."""
        checkpoint = checkpoints.newest(self.run.checkpoints, self.run.storage)
        if checkpoint:
            self.progress = Progress(**checkpoint.progress)
        self._load(stack)
        if checkpoint:
            state.restore(self.engines, checkpoint)
            say(f"Resuming after step {self.progress.step}.")

    @abstractmethod
    def _load(self, stack: ExitStack) -> None:
        """Make the engines, with the weights that the run started from, and `_begin`."""

    def _begin(self, model: Any) -> None:
        self.run.begin(self.config, self.planned_steps, self.contents)
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        where = self.device.name()
        if self.world.size > 1:
            where = f"{self.world.size} ranks ({self.engine.mesh.layout.describe()}) of {where}"
        say(f"Training {trained:,} weights for {self.steps:,} steps on {where}, in {self.config.precision}.")

    def shrinking(self) -> AbstractContextManager[None]:
        """Around the run, to prepare a new start if a rank runs out of memory."""
        return nullcontext()

    def _training_steps(self) -> Iterator[list[Any]]:
        return remaining_steps(self.config, self.data, self.progress)

    def _validation_steps(self) -> Iterator[list[Any]]:
        return validation_steps(self.config, self.data)

    def upcoming(self) -> Iterator[Any]:
        """What each step is to `take`. It is made on another thread while the step before it runs."""
        planned = map(self.engine.plan, self._training_steps())
        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(next, planned, None)
            while (step := coming.result()) is not None:
                coming = thread.submit(next, planned, None)
                yield step

    def take(self, step: Any, lr: float, caught: list[int], alarm: bool) -> Taken:
        return steps.take(self.engine, step, lr, self.progress, caught, alarm)

    def settle(self) -> None:  # noqa: B027
        """Before the loop is left: finish what all ranks have begun together."""

    def validate(self) -> dict[str, float]:
        sums: Counter[str] = Counter()
        size = 0
        for step in map(self.engine.plan, self._validation_steps()):
            means = self.engine.totals(self.engine.evaluate(step))
            sums.update({name: value * step.size for name, value in means.items()})
            size += step.size
        means = {f"eval_{name}": total / max(size, 1) for name, total in sums.items()}
        shown = "  ".join(
            f"{name} {means[name]:.4f}" for name in ("eval_loss", "eval_reward_accuracy") if name in means
        )
        say(f"step {self.progress.step}  {shown}")
        return means

    @abstractmethod
    def export(self, target: Path, integers: str = "none") -> None:
        """Rank 0 writes, and the others send it their parts of one tensor at a time."""

    def explain_export(self) -> None:  # noqa: B027
        """Say what is needed to load it elsewhere."""

    def _check_finite(self) -> None:
        if not all(
            self.world.all_gather_object(all(bool(x.tensor.isfinite().all()) for x in state.weights(self.engine)))
        ):
            raise SkyliftError("the run diverged: its weights are no longer finite. Lower --lr, in a new --output.")
