"""One step of diffusion: the mean over its pictures of each one's mean squared error.

A picture's noise depends on the seed and its position in the stream, and so not on the layout.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from skylift.diffusion.denoiser import Root
from skylift.diffusion.families import Text
from skylift.diffusion.latents import Latents
from skylift.diffusion.pictures import Picture
from skylift.engine.learner import Learner
from skylift.losses.base import Terms
from skylift.losses.denoising import Denoising, NoisedSample
from skylift.region import Region, TensorShard

Draw = tuple[Picture, int, float]  # with its seed, and the chance that it loses its prompt
Posed = tuple[NoisedSample, Text]


@dataclass(frozen=True)
class Step:
    samples: list[Draw]
    batches: list[list[Posed]]  # this rank's, each of one shape
    filler: list[Posed]  # for when other ranks have more
    tokens: int
    computed_tokens: int

    @property
    def size(self) -> int:
        return len(self.samples)


def patches(latents: torch.Size) -> int:
    return latents[1:].numel() // 4


@dataclass(kw_only=True)
class DiffusionEngine(Learner):
    root: Root
    latents: Latents
    objective: Denoising
    micro_tokens: int
    ema: float
    _averages: dict[str, torch.Tensor] = field(init=False)
    _updates: torch.Tensor = field(init=False)

    def __post_init__(self) -> None:
        self._averages = {name: x.tensor.detach().clone() for name, x in self.shards.trainable.items() if self.ema}
        self._updates = torch.zeros((), device=self.mesh.device)

    def plan(self, samples: list[Draw]) -> Step:
        world = self.mesh.world
        sizes = [patches(self.latents.shape(picture.digest)) for picture, *_ in samples]
        own = sorted(range(len(samples)), key=lambda index: -sizes[index])[world.rank :: world.size]
        batches: list[list[Posed]] = []
        open_batches: dict[Any, list[Posed]] = {}
        for index in own:
            noised, text = self._posed(*samples[index])
            shapes = noised.noisy.shape, *(x.shape for x in text.values())
            tokens = sizes[index] + len(text["encoder_hidden_states"])
            if shapes not in open_batches or (len(open_batches[shapes]) + 1) * tokens > self.micro_tokens:
                batches.append([])
                open_batches[shapes] = batches[-1]
            open_batches[shapes].append((noised, text))
        filler = [self._posed(*samples[sizes.index(min(sizes))])] if world.size > 1 else []
        return Step(samples, batches, filler, sum(sizes), sum(sizes[index] for index in own))

    def _posed(self, picture: Picture, seed: int, dropout: float) -> Posed:
        generator, stored = torch.Generator().manual_seed(seed), self.latents.picture(picture.digest)
        clean = stored["mean"] + stored["std"] * torch.randn(stored["std"].shape, generator=generator)
        noised = self.objective.add_noise(clean, generator)
        return noised, self.latents.text("" if torch.rand((), generator=generator) < dropout else picture.prompt)

    def train(self, step: Step, lr: float) -> Terms:
        terms, skip = self._update(self._accumulate(step), lr)
        if self.ema:  # it starts fast, or a short run would export its starting weights
            self._updates += ~skip
            share = (1 - ((1 + self._updates) / (10 + self._updates)).clamp(max=self.ema)) * ~skip
            for name, average in self._averages.items():
                average.lerp_(self.shards.trainable[name].tensor.detach(), share)
        return terms

    @torch.no_grad()
    def evaluate(self, step: Step) -> Terms:
        return self._accumulate(step)

    def _accumulate(self, step: Step) -> Terms:
        total, count = (
            torch.zeros((), device=self.mesh.device),
            max(self.mesh.world.all_gather_object(len(step.batches))),
        )

        def stacked(tensors: Any) -> torch.Tensor:
            return self.device.put(torch.stack(list(tensors)))

        for number in range(count):
            is_real = number < len(step.batches)
            noised_samples, texts = zip(*(step.batches[number] if is_real else step.filler), strict=True)
            noisy, time, answer = (
                stacked(getattr(x, name) for x in noised_samples) for name in ("noisy", "time", "answer")
            )
            if isinstance(self.root, FSDPModule):
                self.root.set_requires_all_reduce(number + 1 == count)
            with self._autocast():
                guess = self.root(noisy, time, {name: stacked(x[name] for x in texts) for name in texts[0]})
            loss = (guess.float() - answer).square().flatten(1).mean(dim=1).sum() * (is_real / step.size)
            if torch.is_grad_enabled():
                (loss * self.loss_scale).backward()
            total += loss.detach()
            self.mesh.world.heartbeat()
        for module in (x for x in self.root.modules() if isinstance(x, FSDPModule)):
            module.reshard()
        return {"loss": total}

    def kept(self) -> list[TensorShard]:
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
