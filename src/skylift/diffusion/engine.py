"""The engine of a diffusion model: its passes over micro-batches, under FSDP and context parallelism."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from skylift.console import warn
from skylift.diffusion.batching import Batcher, Example, Plan, Route, free_part
from skylift.diffusion.denoiser import Root
from skylift.diffusion.samples import DiffusionOutput, DiffusionSample
from skylift.engine.base import BaseEngine, LocalMetrics, Objective
from skylift.engine.engine import RankOutOfMemory
from skylift.engine.offload import ActivationOffload
from skylift.region import Region, TensorShard

Streams = tuple[Tensor, ...]  # for the pictures, and for any sound


@dataclass(kw_only=True)
class DiffusionEngine(BaseEngine):
    roots: dict[str, Root]  # by the denoiser's name
    batcher: Batcher
    starting_weights: Callable[[], Callable[[str, Region], Tensor]]  # opens them for reading
    micro_tokens: int
    ema: float
    offload: ActivationOffload | None

    def __post_init__(self) -> None:
        self._averages = {name: x.tensor.detach().clone() for name, x in self.shards.trainable.items() if self.ema}
        self._updates = torch.zeros((), device=self.mesh.device)
        self._reference: dict[str, Tensor] = {}  # on the host, once a loss has asked for it
        self._divisible = 0  # the tokens of the largest micro-batch so far that could have been smaller

    def plan(self, samples: list[DiffusionSample], keep_together: bool = False) -> Plan:
        return self.batcher.plan(samples)

    def accumulate(self, plan: Plan, objective: Objective, step: list[Plan] | None = None) -> LocalMetrics:
        """The ranks that share a picture each compute its whole loss, and count their part of it."""
        totals: LocalMetrics = defaultdict(lambda: torch.zeros((), device=self.mesh.device))
        references: dict[int, Streams] = {}
        if plan.with_reference:
            with self._swapped(self._starting_weights()):
                references = self.predict(plan)
        for examples, predictions in self._passes(plan):
            # Every rank must reduce the gradients of the same weights, whatever the loss reads, and for padding too.
            loss = 0.0 * torch.stack([prediction.sum() for prediction in predictions]).sum()
            if examples:
                values = objective.evaluate(self._output(examples, predictions, references))
                loss = loss + values["loss"] / self.mesh.context.size
                for name, value in values.items():
                    totals[name] += value.detach() / self.mesh.context.size
            if torch.is_grad_enabled():
                (loss * self.loss_scale).backward()
        return dict(totals)

    @torch.no_grad()
    def predict(self, plan: Plan) -> dict[int, Streams]:
        """The prediction for each of this rank's examples, by its `id`."""
        passes = ((examples, zip(*predictions, strict=True)) for examples, predictions in self._passes(plan))
        return {id(x): own for examples, each in passes for x, own in zip(examples, each, strict=False)}

    def _passes(self, plan: Plan) -> Iterator[tuple[list[Example], Streams]]:
        """Yield each micro-batch with its predictions. Padding has no examples."""
        batches = {route: self.batcher.microbatches(units, self.micro_tokens) for route, units in plan.units.items()}
        for batch in (x for own in batches.values() for x in own if len(x) > 1):
            self._divisible = max(self._divisible, sum(self.batcher.tokens_of(x) for unit in batch for x in unit))
        counts = map(max, zip(*self.mesh.world.all_gather_object(list(map(len, batches.values()))), strict=True))
        for (route, own), count in zip(batches.items(), counts, strict=True):
            root = self.roots[route.denoiser]
            for number in range(count):
                examples = [x for unit in own[number] for x in unit] if number < len(own) else []
                if isinstance(root, FSDPModule):
                    root.set_requires_all_reduce(number + 1 == count)
                yield examples, self._forward(route, examples or [plan.padding[route]])
                self.mesh.world.heartbeat()
            for module in (x for x in root.modules() if isinstance(x, FSDPModule)):
                module.reshard()

    def _stacked(self, values: Iterable[Any]) -> Tensor:
        return self.device.put(torch.stack(list(map(torch.as_tensor, values))))

    def _forward(self, route: Route, examples: list[Example]) -> Streams:
        noisy = tuple(map(self._stacked, zip(*(x.noisy for x in examples), strict=True)))
        conditions: list[Any] = [[x.given for x in examples], [x.without_prompt for x in examples]]
        passes = [self.batcher.stacked(each) for each in conditions[: 1 + route.is_guided]]
        passes = [{name: self.device.put(x) for name, x in given.items()} for given in passes]
        offloading = self.offload.offloading() if self.offload and torch.is_grad_enabled() else nullcontext()
        with self.autocast(), offloading:
            timestep = self._stacked(x.timestep for x in examples)
            return self.roots[route.denoiser](noisy, timestep, passes, self.batcher.guidance)

    def _output(self, examples: list[Example], predictions: Streams, references: dict[int, Streams]) -> DiffusionOutput:
        names = [name for name in examples[0].inputs if all(name in x.inputs for x in examples)]
        inputs = {name: self._stacked(x.inputs[name] for x in examples) for name in names}
        timestep, weight = self._stacked(x.timestep for x in examples), self._stacked(x.weight for x in examples)

        def stream(index: int, given: Any, audio: DiffusionOutput | None) -> DiffusionOutput:
            prediction, target = predictions[index], self._stacked(x.target[index] for x in examples)
            own = free_part(prediction, given), free_part(target, given), timestep, inputs, weight
            if not references:
                return DiffusionOutput(*own, None, audio)
            return DiffusionOutput(
                *own, free_part(torch.stack([references[id(x)][index] for x in examples]), given), audio
            )

        return stream(0, examples[0].given, stream(1, {}, None) if len(predictions) > 1 else None)

    def retrying_on_oom(self, work: Callable[[], Any], plans: list[Any]) -> Any:
        """If memory runs out, halve the token budget for good, and repeat `work`."""
        while True:
            self._divisible = 0
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                tokens = min(self._divisible, self.micro_tokens) // 2
                if not (tokens and self.device.is_out_of_memory(error)):
                    raise
                if self.mesh.world.size > 1:
                    raise RankOutOfMemory(tokens) from None
            warn(f"out of memory on {self.device.name()}. Going on with --micro-tokens {tokens}.")
            self.micro_tokens = tokens
            gc.collect()
            self.device.release_cache()

    def _after_update(self, skipped: Tensor) -> None:
        if self.ema:  # the decay starts low, or a short run would export its starting weights
            self._updates += ~skipped
            share = (1 - ((1 + self._updates) / (10 + self._updates)).clamp(max=self.ema)) * ~skipped
            for name, average in self._averages.items():
                average.lerp_(self.shards.trainable[name].tensor.detach(), share)

    def extra_state(self) -> list[TensorShard]:
        averages = [self.shards.tensor_shard(name, x, "average/{}") for name, x in self._averages.items()]
        return [*averages, TensorShard("updates", self._updates, Region.whole(()), self.mesh.world.rank == 0)]

    def averaged(self) -> Any:
        """A context with the moving average, if there is one, in the place of the weights."""
        return self._swapped(self._averages)

    def _starting_weights(self) -> dict[str, Tensor]:
        """They are read again, so that they are also right after a resume."""
        if not self._reference:
            with self.mesh.world.propagate_errors():
                read, reference = self.starting_weights(), {}
                for name, shard in self.shards.trainable.items():
                    reference[name] = self.device.host_like(shard.tensor)
                    if shard.region.numel():
                        reference[name].copy_(read(name, shard.region))
            self._reference = reference
        return self._reference

    @contextmanager
    def _swapped(self, others: dict[str, Tensor]) -> Iterator[None]:
        @torch.no_grad()
        def swap() -> None:
            for name, other in others.items():
                weight = self.shards.trainable[name].tensor
                leaving = weight.clone()
                weight.copy_(other)
                other.copy_(leaving)

        swap()
        try:
            yield
        finally:
            swap()
