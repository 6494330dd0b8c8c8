"""What the engines of language and diffusion models have in common. No method here reads a value from the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from skylift.devices import Device
from skylift.distributed.mesh import Mesh
from skylift.distributed.shards import Shards
from skylift.engine.recorder import ModuleRecorder
from skylift.errors import SkyliftError
from skylift.ops.precision import autocast_to
from skylift.optim.optimizer import Optimizer
from skylift.region import TensorShard

# This rank's share of each metric, on the device. Summed over the ranks, they are the step's metrics.
LocalMetrics = dict[str, torch.Tensor]
LossFunction = Callable[[Any], torch.Tensor | Mapping[str, torch.Tensor]]
"""Takes the output of one micro-batch. Returns a sum over it, or a dict of such sums with "loss" among them."""


@dataclass(frozen=True)
class Objective:
    """What one call of `forward_backward` minimises: the sum of `loss` over its micro-batches, over `normalizer`."""

    loss: LossFunction
    normalizer: float
    temperature: float = 1.0
    teacher: Any = None  # the engine whose logits the loss may ask for

    def evaluate(self, output: Any) -> dict[str, torch.Tensor]:
        """The loss of one micro-batch and its further metrics, each divided by the normalizer."""
        result = self.loss(output)
        sums = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if not torch.is_tensor(sums.get("loss")):
            raise SkyliftError('a loss must return a tensor, or a dict of tensors with "loss" among them.')
        if torch.is_grad_enabled() and not sums["loss"].requires_grad:
            raise SkyliftError("the loss has no gradient. Compute it from `out`, and skip tokens by weighting them 0.")
        for name, value in sums.items():
            if (value := torch.as_tensor(value)).numel() != 1:
                raise SkyliftError(f"the loss returned {name} with shape {list(value.shape)}. Return its sum.")
            sums[name] = value.reshape(()) / self.normalizer
        return sums


@dataclass(kw_only=True)
class BaseEngine(ABC):
    shards: Shards
    optimizer: Optimizer
    device: Device
    dtype: torch.dtype
    loss_scale: float = 1.0  # keeps small gradients from underflowing in fp16
    recorder: ModuleRecorder | None = None

    @property
    def mesh(self) -> Mesh:
        return self.shards.mesh

    @property
    def needs_whole_step(self) -> bool:
        """Whether an auxiliary loss is a mean over the step, so that no call can run before all are known."""
        return False

    @abstractmethod
    def plan(self, samples: list[Any], keep_together: bool = False) -> Any:
        """This rank's micro-batches, with the counts `tokens` and `computed_tokens`. It is host work only."""

    @abstractmethod
    def accumulate(self, plan: Any, objective: Objective, step: list[Any] | None = None) -> LocalMetrics:
        """Run the micro-batches and, unless gradients are off, add to the parameters' `grad`.

        `step` has the plans of all calls that make up the optimizer step, if there are several.
        """

    @abstractmethod
    def extra_state(self) -> list[TensorShard]:
        """What training changes besides the weights and the optimizer."""

    def weights(self) -> list[TensorShard]:
        trainable = self.shards.trainable.items()
        return [self.shards.tensor_shard(name, x.tensor, "model/{}") for name, x in trainable] + self.extra_state()

    def update(self, metrics: LocalMetrics, lr: float) -> LocalMetrics:
        """The optimizer step, which is skipped on the device if it is not finite. Adds `grad_norm` to `metrics`."""
        self.reduce_gradients(metrics)
        norm = self.shards.gradient_norm() / self.loss_scale
        skip = ~torch.isfinite(norm + self.mesh.all_ranks.all_reduce(metrics.get("loss", torch.zeros_like(norm))))
        self.optimizer.step(lr, norm, skip, self.loss_scale)
        self._after_update(skip)
        return metrics if self.mesh.world.rank else {**metrics, "grad_norm": norm}

    @abstractmethod
    def _after_update(self, skipped: torch.Tensor) -> None: ...

    def reduce_gradients(self, metrics: LocalMetrics) -> None:
        if self.optimizer.gradient_store:
            self.optimizer.gradient_store.collect()
        self.shards.sum_gradients()
        if self.recorder:
            self.recorder.record_gradients(metrics.get("loss"), self.loss_scale)

    def zero_grad(self) -> None:
        """Discard all that the passes since the last update have left."""
        self.optimizer.zero_grad()
        if self.recorder:
            self.recorder.discard_passes()

    def retrying_on_oom(self, work: Callable[[], Any], plans: list[Any]) -> Any:
        return work()

    def recording(self) -> AbstractContextManager[ModuleRecorder]:
        raise NotImplementedError

    def find_non_finite(self, run_step: Callable[[], LocalMetrics]) -> str | None:
        """The module in which a value first turns non-finite when the step runs. Nothing is changed."""
        return None

    def all_reduce(self, metrics: LocalMetrics) -> dict[str, float]:
        """This is where the host waits for the device."""
        return self.mesh.world.all_reduce_metrics(metrics, self.device.torch_device)

    def autocast(self) -> torch.autocast:
        return autocast_to(self.device.torch_device, self.dtype)
