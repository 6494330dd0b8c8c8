"""The engine of a diffusion model: micro-batches of pictures that have one shape, under FSDP.

A picture's noise depends only on its sample's seed, and so not on the layout.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule

from skylift.diffusion.denoiser import Root
from skylift.diffusion.families import Text
from skylift.diffusion.latents import Latents
from skylift.diffusion.noise import NoisedSample, NoiseSchedule
from skylift.diffusion.pictures import Picture
from skylift.engine.base import BaseEngine, LocalMetrics, Objective
from skylift.region import Region, TensorShard


@dataclass(frozen=True)
class DiffusionSample:
    """An image or a video with its prompt, as `DiffusionTrainer` encodes it."""

    picture: Picture
    seed: int | None = None  # of its noise. Without one, it gets new noise in each step
    prompt_dropout: float = 0.0  # the chance that it gets the empty prompt
    loss_inputs: Mapping[str, float] = field(default_factory=dict)

    def with_inputs(self, **inputs: float) -> "DiffusionSample":
        """A copy that carries numbers for the loss, which finds them in `out.inputs`."""
        return replace(self, loss_inputs={**self.loss_inputs, **inputs})


@dataclass(frozen=True)
class DiffusionOutput:
    """What a loss sees of one micro-batch of pictures."""

    prediction: torch.Tensor  # [pictures, channels, ...] in fp32
    target: torch.Tensor  # the flow, the noise or the velocity, in the same shape
    timestep: torch.Tensor  # [pictures] on the scheduler's scale
    inputs: Mapping[str, torch.Tensor]  # [pictures] each value given to `with_inputs`


class Example(NamedTuple):
    noised: NoisedSample
    text: Text
    inputs: Mapping[str, float]


@dataclass(frozen=True)
class Plan:
    batches: list[list[Example]]  # this rank's
    padding: list[Example]  # to run with no effect while other ranks have more
    tokens: int
    computed_tokens: int


def patches(latents: torch.Size) -> int:
    return latents[1:].numel() // 4


@dataclass(kw_only=True)
class DiffusionEngine(BaseEngine):
    root: Root
    latents: Latents
    noise: NoiseSchedule
    micro_tokens: int
    ema: float

    def __post_init__(self) -> None:
        self._averages = {name: x.tensor.detach().clone() for name, x in self.shards.trainable.items() if self.ema}
        self._updates = torch.zeros((), device=self.mesh.device)

    def plan(self, samples: list[DiffusionSample], keep_together: bool = False) -> Plan:
        world = self.mesh.world
        sizes = [patches(self.latents.shape(sample.picture.digest)) for sample in samples]
        own = sorted(range(len(samples)), key=lambda index: -sizes[index])[world.rank :: world.size]
        batches: list[list[Example]] = []
        open_batches: dict[Any, list[Example]] = {}
        for index in own:
            example = self._example(samples[index])
            shapes = example.noised.noisy.shape, *(x.shape for x in example.text.values())
            tokens = sizes[index] + len(example.text["encoder_hidden_states"])
            if shapes not in open_batches or (len(open_batches[shapes]) + 1) * tokens > self.micro_tokens:
                batches.append([])
                open_batches[shapes] = batches[-1]
            open_batches[shapes].append(example)
        padding = [self._example(samples[sizes.index(min(sizes))])] if world.size > 1 else []
        return Plan(batches, padding, sum(sizes), sum(sizes[index] for index in own))

    def _example(self, sample: DiffusionSample) -> Example:
        generator, stored = torch.Generator().manual_seed(sample.seed or 0), self.latents.picture(sample.picture.digest)
        clean = stored["mean"] + stored["std"] * torch.randn(stored["std"].shape, generator=generator)
        noised = self.noise.add_noise(clean, generator)
        prompt = "" if torch.rand((), generator=generator) < sample.prompt_dropout else sample.picture.prompt
        return Example(noised, self.latents.text(prompt), sample.loss_inputs)

    def accumulate(self, plan: Plan, objective: Objective, step: list[Plan] | None = None) -> LocalMetrics:
        totals: LocalMetrics = defaultdict(lambda: torch.zeros((), device=self.mesh.device))
        count = max(self.mesh.world.all_gather_object(len(plan.batches)))

        def stacked(values: Any) -> torch.Tensor:
            return self.device.put(torch.stack(list(map(torch.as_tensor, values))))

        for number in range(count):
            is_real = number < len(plan.batches)
            noised, texts, inputs = zip(*(plan.batches[number] if is_real else plan.padding), strict=True)
            noisy, timestep, target = map(stacked, zip(*noised, strict=True))
            if isinstance(self.root, FSDPModule):
                self.root.set_requires_all_reduce(number + 1 == count)
            with self.autocast():
                prediction = self.root(noisy, timestep, {name: stacked(x[name] for x in texts) for name in texts[0]})
            given = {name: stacked(x[name] for x in inputs) for name in inputs[0] if all(name in x for x in inputs)}
            values = objective.evaluate(DiffusionOutput(prediction.float(), target, timestep, given))
            if torch.is_grad_enabled():
                (values["loss"] * (is_real * self.loss_scale)).backward()
            for name, value in values.items():
                totals[name] += value.detach() * is_real
            self.mesh.world.heartbeat()
        for module in (x for x in self.root.modules() if isinstance(x, FSDPModule)):
            module.reshard()
        return dict(totals)

    def _after_update(self, skipped: torch.Tensor) -> None:
        if self.ema:  # the decay starts low, or a short run would export its starting weights
            self._updates += ~skipped
            share = (1 - ((1 + self._updates) / (10 + self._updates)).clamp(max=self.ema)) * ~skipped
            for name, average in self._averages.items():
                average.lerp_(self.shards.trainable[name].tensor.detach(), share)

    def extra_state(self) -> list[TensorShard]:
        averages = [self.shards.tensor_shard(name, x, "average/{}") for name, x in self._averages.items()]
        return [*averages, TensorShard("updates", self._updates, Region.whole(()), self.mesh.world.rank == 0)]

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """With the moving average, if there is one, in the place of the weights."""

        @torch.no_grad()
        def swap() -> None:
            for name, average in self._averages.items():
                weight, other = self.shards.trainable[name].tensor, average.clone()
                average.copy_(weight)
                weight.copy_(other)

        swap()
        try:
            yield
        finally:
            swap()
