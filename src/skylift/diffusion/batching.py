"""From a step's samples to each rank's micro-batches. A step may mix any sizes, and a micro-batch has one.

A picture's noise depends only on its sample's seed, and so not on the layout.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skylift.diffusion.conditioning import FIRST_FRAME, GUIDANCE, REFERENCE_FRAMES, SOURCE, STATES, Conditions
from skylift.diffusion.latents import Latents
from skylift.diffusion.noise import NoiseSchedule
from skylift.diffusion.pictures import Picture
from skylift.diffusion.pipeline import HIGH, LOW
from skylift.diffusion.samples import DiffusionSample
from skylift.distributed.layout import DATA
from skylift.distributed.mesh import Mesh
from skylift.errors import SkyliftError
from skylift.models.load import seed_for


class Route(NamedTuple):
    """What decides which weights a pass uses, and how often. Under FSDP all ranks must be on the same route."""

    denoiser: str
    has_sound: bool
    is_guided: bool  # whether there is a second pass, without the prompt


@dataclass(frozen=True)
class Example:
    """One picture, ready for the model. `noisy` and `target` have its latents, and those of any sound."""

    noisy: tuple[Tensor, ...]
    timestep: Tensor
    target: tuple[Tensor, ...]
    given: Conditions
    without_prompt: Conditions | None = None
    inputs: Mapping[str, float] = field(default_factory=dict)
    weight: float = 1.0


Unit = tuple[Example, ...]  # those that a loss must see together


@dataclass(frozen=True)
class Plan:
    units: dict[Route, list[Unit]]  # this rank's, with a list for every route that any rank has
    padding: dict[Route, Example]  # to run with no effect while other ranks have more
    tokens: int = 0
    computed_tokens: int = 0
    with_reference: bool = False


@dataclass(frozen=True)
class Batcher:
    latents: Latents
    noise: NoiseSchedule
    mesh: Mesh
    denoisers: list[str]  # those under training
    boundary: float | None
    guidance: float  # of drawings

    @property
    def ranks(self) -> int:
        return self.mesh.layout.size(DATA)

    def plan(self, samples: list[DiffusionSample]) -> Plan:
        """On each route the largest sample left goes to the rank with the fewest tokens, unless a rank has drawn it."""
        sizes, routes = zip(*map(self._measure, samples), strict=True)
        units: dict[Route, list[Unit]] = {route: [] for route in sorted(set(routes))}
        loads: dict[Route, Counter[int]] = defaultdict(Counter)
        for index in sorted(range(len(samples)), key=lambda index: -sizes[index]):
            sample, load = samples[index], loads[routes[index]]
            rank = sample.transition.owner if sample.transition else min(range(self.ranks), key=load.__getitem__)
            load[rank] += sizes[index]
            if rank == self.mesh.data_index:
                units[routes[index]].append(self._unit(sample))
        padding = {}
        for route in units if self.ranks > 1 else ():
            smallest = min((index for index, own in enumerate(routes) if own == route), key=sizes.__getitem__)
            sample = samples[smallest]
            padding[route] = self.blank(sample.picture) if sample.transition else self._unit(sample)[0]
        return Plan(units, padding, sum(sizes), sum(load[self.mesh.data_index] for load in loads.values()))

    def _measure(self, sample: DiffusionSample) -> tuple[int, Route]:
        """Its tokens and its route, which every rank works out for every sample."""
        picture, sizes = sample.picture, self.latents.sizes
        if sample.transition:
            return self.drawn_tokens(picture), self.drawn_route(sample.transition.timestep)
        if not picture.digest:
            raise SkyliftError("a prompt alone cannot be trained on. Pass it to trainer.sample, or give it a picture.")
        stored = self.latents.picture(picture.digest)
        tokens, denoiser = self._divisible(sizes.tokens(stored["mean"].shape)), self.denoisers[0]
        if len(self.denoisers) > 1:
            denoiser = self._denoiser_at(float(self._early_level(sample, tokens)))
        return tokens * (1 + bool(picture.rejected)), Route(denoiser, "audio_mean" in stored, False)

    def _divisible(self, tokens: int) -> int:
        if tokens < self.mesh.context.size:
            raise SkyliftError(f"a picture has {tokens} tokens, fewer than --parallel.cp has ranks. Lower that.")
        return tokens

    def _denoiser_at(self, level: float) -> str:
        return self.denoisers[0] if self.boundary is None else HIGH if level >= self.boundary else LOW

    def _early_level(self, sample: DiffusionSample, tokens: int) -> Tensor:
        """With two denoisers, the level has a generator of its own, so that it is known without drawing the noise."""
        return self.noise.level(torch.Generator().manual_seed(seed_for(sample.seed or 0, "level")), tokens)

    def _unit(self, sample: DiffusionSample) -> Unit:
        if step := sample.transition:
            inputs = {"precision": step.precision, "sampled_logprob": step.logprob, **sample.loss_inputs}
            return (replace(self.drawn(sample.picture, step.noisy, step.timestep), target=step.target, inputs=inputs),)
        digests = filter(None, (sample.picture.digest, sample.picture.rejected))
        return tuple(self._noised(sample, replace(sample.picture, digest=digest)) for digest in digests)

    def _noised(self, sample: DiffusionSample, picture: Picture) -> Example:
        """Both of a pair have one shape and one seed, and so get the same level and the same noise."""
        generator, stored = torch.Generator().manual_seed(sample.seed or 0), self.latents.picture(picture.digest)

        def latents(prefix: str) -> Tensor:
            std = stored[f"{prefix}std"]
            return stored[f"{prefix}mean"] + std * torch.randn(std.shape, generator=generator)

        clean, given = latents(""), self.latents.conditions(picture, picture.prompt)
        tokens = self.latents.sizes.tokens(clean.shape)
        if REFERENCE_FRAMES in given:
            clean = torch.cat([given[REFERENCE_FRAMES], clean], dim=1)
        level = self.noise.level(generator, tokens) if self.boundary is None else self._early_level(sample, tokens)
        streams = [self.noise.add_noise(clean, level, generator)]
        if torch.rand((), generator=generator) < sample.prompt_dropout:
            given = self.latents.conditions(picture, "")
        if "audio_mean" in stored:
            streams.append(self.noise.add_noise(latents("audio_"), level, generator))
        noisy, timesteps, target = zip(*streams, strict=True)
        return Example(noisy, timesteps[0], target, given, None, sample.loss_inputs, self.noise.weight(level, tokens))

    def drawn_tokens(self, picture: Picture) -> int:
        sizes = self.latents.sizes
        return self._divisible(sizes.tokens(sizes.latent_shape(self.latents.framing(picture))))

    def drawn_shapes(self, picture: Picture) -> list[tuple[int, ...]]:
        """Of the latents, and of any sound's, of a picture that is drawn for this row."""
        sizes, framing = self.latents.sizes, self.latents.framing(picture)
        shape = sizes.latent_shape(framing)
        if picture.source and REFERENCE_FRAMES in (source := self.latents.picture(picture.source)):
            shape = shape[0], shape[1] + source[REFERENCE_FRAMES].shape[1], *shape[2:]
        return [shape, sizes.sound_shape(framing)] if sizes.sample_rate else [shape]

    def drawn_route(self, timestep: float) -> Route:
        denoiser = self._denoiser_at(timestep / self.noise.steps)
        return Route(denoiser, bool(self.latents.sizes.sample_rate), self._is_guided)

    @property
    def _is_guided(self) -> bool:
        return self.guidance > 1 and not self.latents.family.is_distilled

    def drawn(self, picture: Picture, noisy: tuple[Tensor, ...], timestep: float) -> Example:
        """A step of a drawing, without a target."""
        given = self.latents.conditions(picture, picture.prompt, drawn=True)
        if self.latents.family.is_distilled:
            given[GUIDANCE] = torch.tensor(self.guidance)
        without_prompt = self.latents.conditions(picture, "", drawn=True) if self._is_guided else None
        return Example(noisy, torch.tensor(float(timestep)), noisy, given, without_prompt)

    def blank(self, picture: Picture) -> Example:
        return self.drawn(picture, tuple(map(torch.zeros, self.drawn_shapes(picture))), 0.0)

    def tokens_of(self, example: Example) -> int:
        """All that go through the model for it: the picture's, its sources' and its prompt's, in each pass."""
        sources = [x for name, x in example.given.items() if name.startswith(SOURCE)]
        tokens = sum(self.latents.sizes.tokens(x.shape) for x in (example.noisy[0], *sources))
        return (tokens + len(example.given[STATES])) * (1 + (example.without_prompt is not None))

    def size_of(self, picture: Picture) -> int:
        """The tokens of the least that must run at once for this row."""
        example = self.blank(picture)
        example = replace(example, without_prompt=None) if picture.digest else example
        return self.tokens_of(example) * (1 + bool(picture.rejected))

    def microbatches(self, units: list[Unit], budget: int) -> list[list[Unit]]:
        """Units of one shape, up to `budget` tokens. Text that is cached without padding may differ in length."""
        batches: list[list[Unit]] = []
        filling: dict[Any, list[Unit]] = {}
        for unit in units:
            first, ragged = unit[0], self.latents.family.masks
            conditions = ((name, x.shape) for name, x in sorted(first.given.items()) if name not in ragged)
            shapes = len(unit), *(x.shape for x in first.noisy), *conditions
            if shapes not in filling or (len(filling[shapes]) + 1) * len(unit) * self.tokens_of(first) > budget:
                batches.append([])
                filling[shapes] = batches[-1]
            filling[shapes].append(unit)
        return batches

    def stacked(self, conditions: list[Conditions]) -> Conditions:
        """Text of different lengths is padded, and only then gets a mask, which rules out the fastest kernels."""
        batch, masks = {}, self.latents.family.masks
        for name in conditions[0].keys() - {REFERENCE_FRAMES}:
            values = [each[name] for each in conditions]
            if name in masks and len(set(lengths := list(map(len, values)))) > 1:
                batch[masks[name]] = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
                batch[name] = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)
            else:
                batch[name] = torch.stack(values)
        return batch


def free_part(latents: Tensor, given: Conditions) -> Tensor:
    """[..., frames, height, width] without a first frame that the model was given."""
    return latents[..., 1:, :, :] if FIRST_FRAME in given else latents
