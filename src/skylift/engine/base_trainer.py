"""The verbs that the trainers of language and diffusion models have in common."""

import math
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch

from skylift import devices
from skylift.config import Config
from skylift.config.rules import validated
from skylift.console import warn
from skylift.devices import Device
from skylift.distributed import env
from skylift.distributed.join import current_world
from skylift.distributed.world import World
from skylift.engine.base import BaseEngine, Objective
from skylift.engine.optimizer_step import Metrics, OptimizerStep, TrainerState
from skylift.errors import SkyliftError
from skylift.files import new_folder, publish
from skylift.models import model_card
from skylift.models.fingerprint import ModelFingerprint

Normalize = Literal["tokens", "sequences", "samples"] | float
# These say how `skylift.train` starts a job, or belong to a recipe's loss.
_NOT_FOR_A_TRAINER = ["output", "loss", "callbacks", "nproc", "parallel.ray", "parallel.restarts", "dpo"]


def join_job(config: Config) -> tuple[Device, World]:
    """This process's device, and the ranks that it trains with."""
    here = env.current()
    device = devices.select(config.device, here.device_index)
    if config.deterministic:
        for name, value in device.deterministic_variables.items():
            os.environ.setdefault(name, value)
        torch.use_deterministic_algorithms(True)
    return device, current_world(here, device.backend, config.parallel.timeout)


class PackedSamples(tuple[Any, ...]):
    """Samples whose micro-batches `prefetch` has already built."""

    packed_for: tuple[Any, bool]  # the trainer, and `keep_together`
    plan: Any


class BaseTrainer(ABC):
    """Members with a leading underscore are for `Run` and the rest of Skylift, and are not public."""

    config: Config  # with every option resolved
    _oom_advice: str
    _is_frozen = False
    _flops_per_token: float  # of the matmuls with weights, forward and backward
    _fingerprint: str  # of a sample of the starting weights. `_model_fingerprint` covers them all

    def __init__(self, config: Config) -> None:
        self.config, self._env, self._asked_memory = validated(config), env.current(), config.memory
        self._device, self._world = join_job(self.config)
        self._state, self._resources = TrainerState(), ExitStack()
        self._built: Any = None
        self._step: OptimizerStep | None = None
        self._step_is_closed = self._has_diagnosed = False
        self._last_metrics: dict[str, float] = {}
        self._run_folder: Any = None  # while a Run is open

    @staticmethod
    def _config_from(model: str, options: dict[str, Any]) -> Config:
        config = Config(model=model).updated(options)
        config.refuse_changed(_NOT_FOR_A_TRAINER, "is an option of skylift.train, and not of a trainer")
        return config

    @property
    def rank(self) -> int:
        """This process's rank. It is 0 outside torchrun."""
        return self._world.rank

    @property
    def world_size(self) -> int:
        """How many processes train together."""
        return self._world.size

    @property
    def device(self) -> torch.device:
        """The device that this process computes on."""
        return self._device.torch_device

    @property
    def version(self) -> int:
        """How many optimizer steps the weights have had, those before a resume included."""
        return self._state.version

    @property
    @abstractmethod
    def model(self) -> Any:
        """The module under training. On several ranks it holds only this rank's shards."""

    def load(self) -> None:
        """Read the weights now. Otherwise that waits until they are needed, so a finished run never reads them."""
        if self._built is None:
            with self._device.explaining_out_of_memory(self._oom_advice):
                self._built = self._build()

    @property
    def _engine(self) -> Any:
        self.load()
        return self._built

    @abstractmethod
    def _build(self) -> BaseEngine: ...

    @abstractmethod
    def _model_fingerprint(self) -> ModelFingerprint:
        """Of the starting model. It may read all of its weights."""

    @abstractmethod
    def _checked(self, samples: Iterable[Any]) -> list[Any]: ...

    @abstractmethod
    def _counts(self, samples: Any) -> dict[str, int]:
        """What `normalize` may name."""

    def prefetch(self, batches: Iterable[Iterable[Any]], *, keep_together: bool = True) -> Iterator[Any]:
        """Yield each batch of samples, while another thread reads and packs the next one."""
        engine = self._engine

        def packed(batch: Iterable[Any]) -> PackedSamples:
            samples = PackedSamples(self._checked(batch))
            samples.packed_for, samples.plan = (self, keep_together), engine.plan(list(samples), keep_together)
            return samples

        upcoming = map(packed, batches)
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(next, upcoming, None)
            while (batch := future.result()) is not None:
                future = thread.submit(next, upcoming, None)
                yield batch

    def _prepare(self, samples: Any, keep_together: bool, normalize: Normalize) -> tuple[Any, float]:
        """The plan for a call, and the number that its sums are divided by."""
        prefetched = isinstance(samples, PackedSamples) and samples.packed_for == (self, keep_together)
        samples = samples if prefetched else self._checked(samples)
        counts = self._counts(samples) if isinstance(normalize, str) else {}
        if isinstance(normalize, str) and normalize in counts:
            normalizer = float(max(counts[normalize], 1))
        elif isinstance(normalize, str) or not 0 < (normalizer := float(normalize)) < math.inf:
            names = ", ".join(map(repr, self._counts(samples)))
            raise SkyliftError(f"normalize must be {names} or a positive number, not {normalize!r}.")
        return samples.plan if prefetched else self._engine.plan(samples, keep_together), normalizer

    def _forward_backward(self, plan: Any, objective: Objective, normalize: Normalize) -> Metrics:
        by_number = not isinstance(normalize, str)
        if self._step and (self._step_is_closed or not by_number):
            raise SkyliftError(
                "forward_backward was called twice in one step, and cannot know the step's size. Pass all samples to "
                "one call, which splits them into micro-batches, or give every call the same number as `normalize`."
            )
        step = self._step or OptimizerStep(self._engine, self._state)
        with self._device.explaining_out_of_memory(self._oom_advice):
            metrics = step.add(plan, objective, may_continue=by_number)
        self._step, self._step_is_closed = step, not by_number
        return metrics

    @torch.no_grad()
    def _evaluate(self, plan: Any, objective: Objective) -> Metrics:
        engine = self._engine
        metrics = Metrics(engine.all_reduce(engine.retrying_on_oom(lambda: engine.accumulate(plan, objective), [plan])))
        metrics.count = objective.normalizer
        return metrics

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Clip the gradients, update the weights, and return the whole step's metrics with `grad_norm` and `lr`.

        `lr` defaults to the option `lr`. This is the step's one wait for the device. After an fp16 overflow or a fault
        in a fast kernel, the step's calls of `forward_backward` run again, so a loss must have no side effects. A step
        that stays non-finite is skipped.
        """
        rate = float(self.config.lr or 0.0 if lr is None else lr)
        if not 0 <= rate < math.inf:
            raise SkyliftError(f"lr must be a number of at least 0, not {lr!r}.")
        step, self._step = self._step, None
        if not step:
            raise SkyliftError("optim_step has no gradients to apply. Call forward_backward first.")
        with self._device.explaining_out_of_memory(self._oom_advice):
            metrics, where = step.finish(rate, diagnose=not self._has_diagnosed)  # that costs a pass, so only once
        self._state.version += 1
        self._has_diagnosed |= not math.isfinite(metrics["loss"] + metrics["grad_norm"])
        if where:
            warn(f"in step {self.version}, the first value that is not finite is {where}.")
        self._last_metrics = metrics | {"lr": rate}
        return dict(self._last_metrics)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> Path:
        """Write the model, or its adapter, as a Hugging Face folder. Every rank must call it, and rank 0 writes.

        Other files in `folder` stay as they are.
        """
        self._export(target := Path(folder).expanduser().absolute(), replace=False)
        with self._world.propagate_errors():
            if self.rank == 0:
                model_card.write(target, self.config)
        return target

    def _export(self, target: Path, integers: str = "none", replace: bool = True) -> None:
        if self.config.is_benchmark:
            raise SkyliftError("a benchmark exports nothing. Leave out --moe.fix-router and --data.fix-sub-seq-length.")
        finite = all(bool(weight.tensor.isfinite().all()) for weight in self._engine.weights())
        if not all(self._world.all_gather_object(finite)):
            raise SkyliftError("the run diverged: its weights are no longer finite. Lower --lr, in a new --output.")
        if self.rank:
            self._write_model(None, integers)
        else:
            with (
                self._world.long_task(),
                (new_folder if replace or not target.exists() else _adding_to)(target) as folder,
            ):
                self._write_model(folder, integers)
        self._world.all_gather_object()

    @abstractmethod
    def _write_model(self, folder: Path | None, integers: str) -> None:
        """Ranks other than 0 get no folder, and send their shards of one tensor at a time."""

    def _explain_export(self) -> None:  # noqa: B027
        """Say what is needed to load the export elsewhere."""

    def _wait_for_sampling(self) -> None:  # noqa: B027
        """Finish what all ranks have begun together."""

    def close(self) -> None:
        """End the threads and processes that sampling has started. `Run` does this when it ends."""
        self._resources.close()


@contextmanager
def _adding_to(target: Path) -> Iterator[Path]:
    """A folder to fill, whose files then move into the existing folder `target`."""
    staged = Path(tempfile.mkdtemp(prefix=".skylift-", dir=target))
    try:
        yield staged
        # transformers would load the weights of an earlier save in place of ones that are sharded differently.
        stale = set(target.glob("model*.safetensors*")) if any(staged.glob("model*.safetensors")) else set()
        for path in list(staged.iterdir()):
            stale.discard(target / path.name)
            (publish if path.is_dir() else os.replace)(path, target / path.name)
        for path in stale:
            if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", path.name):
                path.unlink()
    finally:
        shutil.rmtree(staged)
