"""One step: every micro-batch forward and backward, then the update. Nothing here reads a value from the device."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from skylift.batching.batch import Batch
from skylift.batching.pack import Budget, Group, pack
from skylift.devices import Device
from skylift.engine.optimizer import Optimizer
from skylift.engine.outputs import BatchOutputs
from skylift.models.balance import BiasBalancer, auxiliary_loss
from skylift.models.decoder import Decoder
from skylift.objectives.base import Objective, Terms
from skylift.sample import Sample, Sequence


@dataclass(frozen=True)
class Step:
    """A step's samples, packed and ready to run."""

    samples: list[Sample]
    batches: list[Batch]
    size: int  # what its loss is a mean over

    @property
    def tokens(self) -> int:
        return sum(len(sequence) for sample in self.samples for sequence in sample)

    @property
    def computed_tokens(self) -> int:
        return sum(batch.forest.tokens for batch in self.batches)


@dataclass
class Engine:
    decoder: Decoder
    objective: Objective
    optimizer: Optimizer
    balancer: BiasBalancer
    aux_weight: float
    budget: Budget
    device: Device
    dtype: torch.dtype

    def plan(self, samples: list[Sample]) -> Step:
        """Host work only, so it can run beside the step before."""
        samples = [self.objective.adapt(sample) for sample in samples]
        groups: list[Group] = samples if self.objective.paired else [(x,) for sample in samples for x in sample]
        return Step(samples, pack(groups, self.budget), self.objective.size(samples))

    def train(self, step: Step, lr: float) -> Terms:
        terms = self.accumulate(step)
        norm = self.optimizer.gradient_norm()
        skip = ~torch.isfinite(norm + terms["loss"])
        self.optimizer.step(lr, norm, skip)
        self.balancer.step(skip)
        return {**terms, "grad_norm": norm}

    def accumulate(self, step: Step) -> Terms:
        """The step's means. With gradients enabled, those of its loss are added to the parameters' `grad`."""
        loss = self.objective.for_step(step.samples, self.measure)
        learning = torch.is_grad_enabled()
        sequences = sum(map(len, step.samples))
        means: Terms = defaultdict(lambda: torch.zeros((), device=self.device.torch_device))
        for batch in step.batches:
            batch = batch.moved(self.device.put)
            with self._autocast():
                hidden, routers = self.decoder.forward(batch, router_logits=learning and self.aux_weight > 0)
                sums = loss(BatchOutputs(batch, hidden, self.decoder.head, self.device))
            terms = {name: value / max(step.size, 1) for name, value in sums.items()}
            if routers:
                terms["aux_loss"] = auxiliary_loss(routers, batch, self.decoder.config.num_experts_per_tok) / sequences
            if learning:
                self.balancer.count(batch)
                (terms["loss"] + self.aux_weight * terms.get("aux_loss", 0.0)).backward()
            for name, value in terms.items():
                means[name] += value.detach()
        return dict(means)

    @torch.no_grad()
    def evaluate(self, step: Step) -> Terms:
        with self._no_dropout():
            return self.accumulate(step)

    @torch.no_grad()
    def measure(self, sequences: list[Sequence]) -> torch.Tensor:
        """[sequences] the summed log-probability of each one's supervised tokens."""
        results: dict[Sequence, torch.Tensor] = {}
        with self._no_dropout(), self._autocast():
            for batch in pack([(sequence,) for sequence in sequences], self.budget):
                batch = batch.moved(self.device.put)
                outputs = BatchOutputs(batch, self.decoder.forward(batch)[0], self.decoder.head, self.device)
                results.update(zip(batch.sequences, outputs.logprobs(), strict=True))
        return torch.stack([results[sequence] for sequence in sequences])

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.torch_device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    @contextmanager
    def _no_dropout(self) -> Iterator[None]:
        model = self.decoder.model
        training = model.training
        model.eval()
        try:
            yield
        finally:
            model.train(training)
