"""Drawing pictures with the weights under training, on whatever layout they have.

A flow model takes Euler steps. With `eta`, each but the last is a step of DanceGRPO's SDE (arXiv:2505.07818), which has
the same marginals. A model that predicts noise takes DDIM's steps.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from skylift.diffusion import vae
from skylift.diffusion.batching import Example, Plan, free_part
from skylift.diffusion.conditioning import FIRST_FRAME, REFERENCE_FRAMES
from skylift.diffusion.engine import DiffusionEngine, Streams
from skylift.diffusion.frames import as_frames
from skylift.diffusion.noise import shifted
from skylift.diffusion.samples import DiffusionSample, Drawing, Transition
from skylift.models.load import seed_for


@dataclass
class _Canvas:
    """A picture on its way. Only the ranks that draw it have its latents."""

    prompt: DiffusionSample
    owner: int
    timesteps: list[float]  # and then 0
    generator: torch.Generator
    latents: Streams = ()
    steps: list[Transition] = field(default_factory=list)


@dataclass(frozen=True)
class Painter:
    engine: DiffusionEngine
    steps: int
    shift: float | None  # by default the scheduler's
    eta: float

    def draw(self, prompts: list[DiffusionSample], n: int, same_noise: bool, decoder: Any) -> list[list[Drawing]]:
        """`decoder` is the VAE, which is on the device only while it decodes."""
        engine, mesh = self.engine, self.engine.mesh
        ddim = None if engine.batcher.noise.is_flow else self._ddim()
        slots = enumerate((prompt, number) for prompt in prompts for number in range(n))
        canvases = [self._start(*slot, index % engine.batcher.ranks, same_noise, ddim) for index, slot in slots]
        for step in range(len(canvases[0].timesteps) - 1):
            self._advance(canvases, step, ddim)
        with mesh.world.propagate_errors():
            try:
                decoder.to(mesh.device)
                pixels = [self._decode(x, decoder) if x.latents and not mesh.context.index else None for x in canvases]
            finally:
                decoder.cpu()
        drawings = [
            Drawing(x.prompt, own, [replace(x.prompt, transition=step) for step in x.steps])
            for x, own in zip(canvases, pixels, strict=True)
        ]
        return [drawings[start : start + n] for start in range(0, len(drawings), n)]

    def _ddim(self) -> Any:
        import diffusers

        noise = self.engine.batcher.noise
        scheduler = diffusers.DDIMScheduler.from_config(noise.config, clip_sample=False)
        scheduler.set_timesteps(min(self.steps, noise.steps - 1))
        return scheduler

    def _start(self, prompt: DiffusionSample, number: int, owner: int, same_noise: bool, ddim: Any) -> _Canvas:
        batcher, seed = self.engine.batcher, prompt.seed or 0
        tokens = batcher.drawn_tokens(prompt.picture)
        if ddim:
            timesteps = [*ddim.timesteps.tolist(), 0]
        else:
            shift = self.shift or batcher.noise.scheduler_shift(tokens)
            timesteps = [shifted(1 - step / self.steps, shift) * batcher.noise.steps for step in range(self.steps + 1)]
        canvas = _Canvas(prompt, owner, timesteps, torch.Generator().manual_seed(seed_for(seed, f"steps {number}")))
        if owner == self.engine.mesh.data_index:
            start = torch.Generator().manual_seed(seed_for(seed, f"start {0 if same_noise else number}"))
            canvas.latents = tuple(
                torch.randn(shape, generator=start) for shape in batcher.drawn_shapes(prompt.picture)
            )
        return canvas

    def _advance(self, canvases: list[_Canvas], step: int, ddim: Any) -> None:
        engine, batcher = self.engine, self.engine.batcher
        routes = [batcher.drawn_route(x.timesteps[step]) for x in canvases]
        examples = [
            batcher.drawn(x.prompt.picture, x.latents, x.timesteps[step]) if x.latents else None for x in canvases
        ]
        units: Any = {route: [] for route in sorted(set(routes))}
        for route, example in zip(routes, examples, strict=True):
            units[route] += [(example,)] if example else []
        plan = Plan(units, dict.fromkeys(units, batcher.blank(canvases[0].prompt.picture)) if batcher.ranks > 1 else {})
        predictions = engine.retrying_on_oom(partial(engine.predict, plan), [plan])
        for canvas, example in zip(canvases, examples, strict=True):
            prediction = tuple(x.cpu() for x in predictions[id(example)]) if example else ()
            if not ddim:
                self._flow_step(canvas, step, example, prediction)
            elif example:
                canvas.latents = (ddim.step(prediction[0], canvas.timesteps[step], canvas.latents[0]).prev_sample,)

    def _flow_step(self, canvas: _Canvas, step: int, example: Example | None, flows: Streams) -> None:
        """With the score -(z + (1 - s) v) / s at level s, the SDE's drift is v - eta^2 score / 2."""
        timestep, following = canvas.timesteps[step : step + 2]
        level, change = (x / self.engine.batcher.noise.steps for x in (timestep, following - timestep))
        eta, before = self.eta if following else 0.0, canvas.latents
        slope = change * (1 + eta**2 * (1 - level) / (2 * level))  # of the result, by the prediction
        std = eta * math.sqrt(-change)
        noises = [torch.randn(x.shape, generator=canvas.generator) if eta else torch.zeros(()) for x in before]
        targets = tuple(flow + std / slope * noise for flow, noise in zip(flows, noises, strict=True))
        kept = 1 + change * eta**2 / (2 * level)
        canvas.latents = tuple(kept * x + slope * target for x, target in zip(before, targets, strict=True))
        if eta:
            free = [free_part(noises[0], example.given), *noises[1:]] if example else []
            logprob = -sum(float(noise.square().mean()) for noise in free) / 2
            canvas.steps.append(Transition(canvas.owner, timestep, (slope / std) ** 2 / 2, before, targets, logprob))

    @torch.no_grad()
    def _decode(self, canvas: _Canvas, decoder: Any) -> Any:
        cache, picture = self.engine.batcher.latents, canvas.prompt.picture
        latents: Tensor = canvas.latents[0]
        source = cache.picture(picture.source) if picture.source else {}
        if FIRST_FRAME in source:
            latents = torch.cat([source[FIRST_FRAME], latents[:, 1:]], dim=1)
        if REFERENCE_FRAMES in source:
            latents = latents[:, source[REFERENCE_FRAMES].shape[1] :]
        frames = as_frames(vae.decode(decoder, latents, cache.sizes.video))
        return frames if cache.sizes.video else frames[0]
