"""What every engine does once its gradients are there. The terms that one returns are this rank's share."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from skylift.devices import Device
from skylift.distributed.mesh import Mesh
from skylift.distributed.shards import Shards
from skylift.engine.recorder import ModuleRecorder
from skylift.losses.base import Terms
from skylift.ops.precision import autocast_to
from skylift.optim.optimizer import Optimizer
from skylift.region import TensorShard


@dataclass(kw_only=True)
class Learner(ABC):
    shards: Shards
    optimizer: Optimizer
    device: Device
    dtype: torch.dtype
    loss_scale: float = 1.0  # so that small gradients do not vanish in fp16
    recorder: ModuleRecorder | None = None

    @property
    def mesh(self) -> Mesh:
        return self.shards.mesh

    @abstractmethod
    def plan(self, samples: list[Any]) -> Any:
        """A step, which has `samples`, `size`, `tokens` and `computed_tokens`."""

    @abstractmethod
    def train(self, step: Any, lr: float) -> Terms: ...

    @abstractmethod
    def evaluate(self, step: Any) -> Terms: ...

    @abstractmethod
    def kept(self) -> list[TensorShard]:
        """What training changes besides the weights and the optimizer."""

    def recording(self) -> AbstractContextManager[ModuleRecorder]:
        raise NotImplementedError

    def culprit(self, step: Any) -> str | None:
        """Where a value first turns non-finite in this step. It changes nothing."""
        return None

    def totals(self, terms: Terms) -> dict[str, float]:
        return self.mesh.world.all_reduce_metrics(terms, self.device.torch_device)

    def _update(self, terms: Terms, lr: float) -> tuple[Terms, torch.Tensor]:
        """The terms with the gradient's norm, and whether the step was skipped."""
        self._sum_gradients(terms)
        norm = self.shards.gradient_norm() / self.loss_scale
        skip = ~torch.isfinite(norm + self.mesh.all_ranks.sum(terms.get("loss", torch.zeros_like(norm))))
        self.optimizer.step(lr, norm, skip, self.loss_scale)
        return terms if self.mesh.world.rank else {**terms, "grad_norm": norm}, skip

    def _sum_gradients(self, terms: Terms) -> None:
        self.shards.sum_gradients()
        if self.recorder:
            self.recorder.note_gradients(terms.get("loss"), self.loss_scale)

    def _autocast(self) -> torch.autocast:
        return autocast_to(self.device.torch_device, self.dtype)
