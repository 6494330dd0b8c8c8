"""The trainer of image and video generators."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from skylift.config import Config
from skylift.data.cache import files_checksum
from skylift.data.dataset import InMemoryRows
from skylift.data.loader import DataLoader
from skylift.diffusion import adapter, memory, options, sample_files
from skylift.diffusion.batching import Batcher
from skylift.diffusion.data import PictureData
from skylift.diffusion.denoiser import Denoiser
from skylift.diffusion.drawing import Painter
from skylift.diffusion.engine import DiffusionEngine
from skylift.diffusion.latents import Latents
from skylift.diffusion.noise import NoiseSchedule
from skylift.diffusion.pictures import View
from skylift.diffusion.pipeline import open_pipeline
from skylift.diffusion.rewards import PictureRewards
from skylift.diffusion.samples import DiffusionSample, Drawing
from skylift.distributed.mesh import Mesh
from skylift.engine import resolve
from skylift.engine.base import LossFunction, Objective
from skylift.engine.base_trainer import BaseTrainer, Normalize
from skylift.engine.build import state_store
from skylift.engine.fit import available_bytes
from skylift.engine.memory import flops_per_weight
from skylift.engine.offload import ActivationOffload
from skylift.engine.optimizer_step import Metrics
from skylift.errors import SkyliftError
from skylift.files import fingerprint, step_name
from skylift.losses.diffusion import denoising_mse
from skylift.models.fingerprint import ModelFingerprint, of_pipeline
from skylift.models.load import seed_for
from skylift.models.options import ModelOptions
from skylift.optim.optimizer import Optimizer


class DiffusionTrainer(BaseTrainer):
    """The denoiser of a diffusers pipeline with its optimizer, in one process or under FSDP and context parallelism.

    The VAE and the text encoders run once for each picture and prompt, into a cache, before the weights are loaded.
    """

    _oom_advice = (
        "Lower --micro-tokens, try --memory.recompute full or --parallel.cp, or train an adapter with --lora.rank 16."
    )

    def __init__(self, config: Config) -> None:
        """Check and resolve the options, as a recipe does. The weights are read when they are first needed."""
        super().__init__(config)
        config = options.check(self.config)
        with self._world.propagate_errors():
            pipeline = self._pipeline = open_pipeline(config.model).for_task(config.diffusion)
            config = config.updated(options.for_adapter(config, pipeline))
            changes = resolve.for_any_model(config, self._device, self._world)
            config = config.updated(changes | {"compile": bool(config.compile)})
            self._noise = NoiseSchedule(pipeline.build("scheduler"), config.diffusion, pipeline.boundary)
            options.check_pipeline(config, pipeline, self._noise.is_flow)
            heads = pipeline.config(pipeline.denoisers[0]).get("num_attention_heads") or 1
            self._layout = options.layout(config.parallel, self.world_size, heads)
            self._denoiser = Denoiser(pipeline, ModelOptions.of(config), config.diffusion)
            options.check_denoiser(config, self._denoiser)
            self._latents = Latents(pipeline, config.diffusion, config.data, self._denoiser.options.dtype)
            self.config = replace(config, lr=resolve.learning_rate(config, self._denoiser.from_random, True))
            self._fingerprint = pipeline.fingerprint("transformer", "unet", "vae", "text_")
            if pipeline.adapter:
                self._fingerprint = fingerprint([self._fingerprint, self._adapter_checksum()])
            self._rewards = PictureRewards(config.rl, self.device)
        self._data = PictureData(self.config, self._latents, self._world, self._device)
        self._flops_per_token = flops_per_weight(self._denoiser.options) * memory.weights_per_token(self._denoiser)
        self._vae: Any = None  # on the host, once something has been drawn

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **options: Any) -> "DiffusionTrainer":
        """Open a pipeline, or an adapter on one, by its name or folder. `options` are the fields of `Config`."""
        return cls(cls._config_from(os.fspath(model), options))

    @property
    def model(self) -> Any:
        """The denoiser under training, or a `ModuleDict` of two. On several ranks it holds only this rank's shards."""
        self.load()
        return self._denoiser.model

    def encode(self, row: Any, view: View = "pictures") -> DiffusionSample:
        """A row with a prompt and an image or a video. It gets new noise in each step.

        With the `view` "pairs" it has a chosen and a rejected one. With "prompts" it needs none, and is for `sample`.
        """
        (picture,) = self._data.read(InMemoryRows([row]), view, quiet=True)
        return DiffusionSample(picture, None, self.config.diffusion.prompt_dropout)

    def load_data(self, rows: Any = None, view: View = "pictures") -> DataLoader:
        """Read the option `data`, or `rows` in its place. A held-out picture has the same noise every time."""
        data = self._data.load(self.config, rows, view)
        if self._built:
            self._data.fill_cache()
        return data

    def forward_backward(
        self,
        samples: Iterable[DiffusionSample],
        loss: LossFunction = denoising_mse,
        *,
        normalize: Normalize = "samples",
        reference: bool = False,
    ) -> Metrics:
        """As `Trainer.forward_backward`. `loss` takes a `DiffusionOutput`, and `normalize` is "samples" or a number.

        With `reference`, the starting weights first predict the same noisy latents, for `out.reference`.
        """
        plan, normalizer = self._prepare(samples, True, normalize)
        return self._forward_backward(replace(plan, with_reference=reference), Objective(loss, normalizer), normalize)

    def evaluate(
        self,
        samples: Iterable[DiffusionSample],
        loss: LossFunction = denoising_mse,
        *,
        normalize: Normalize = "samples",
        reference: bool = False,
    ) -> Metrics:
        """The metrics of `forward_backward`, with no gradients."""
        plan, normalizer = self._prepare(samples, True, normalize)
        return self._evaluate(replace(plan, with_reference=reference), Objective(loss, normalizer))

    def sample(
        self, prompts: Iterable[Any], n: int = 1, *, eta: float = 0.0, same_noise: bool = False
    ) -> list[list[Drawing]]:
        """Draw `n` pictures for each row or encoded sample with the current weights. Every rank must call it.

        The options `diffusion.denoising_steps`, `guidance` and `shift` apply. With `eta`, a flow model's steps add
        noise and can be trained on. With `same_noise`, a prompt's pictures start alike. The noise follows from each
        sample's `seed` or, for a row, from the step.
        """
        if n < 1 or eta < 0 or (eta and not self._noise.is_flow):
            raise SkyliftError(
                "sample needs an n of at least 1 and an eta of at least 0, which only a flow model takes."
            )
        samples = self._checked(x if isinstance(x, DiffusionSample) else self.encode(x, "prompts") for x in prompts)
        engine, sizes = self._engine, self.config.diffusion
        steps = sizes.denoising_steps or self._pipeline.default("num_inference_steps")
        with self._device.explaining_out_of_memory(self._oom_advice):
            self._load_for_drawing()
            painter = Painter(engine, steps, None if sizes.shift == 1 else sizes.shift, eta)
            return painter.draw(samples, n, same_noise, self._vae)

    def score(self, groups: list[list[Drawing]]) -> list[list[dict[str, float]]]:
        """For each drawing of `sample`, each reward of the option `rl.reward`, and their weighted sum as "reward".

        A rank scores what it has drawn, and all get every score.
        """
        if not self.config.rl.reward:
            raise SkyliftError("there is nothing to score with. Give the option rl.reward.")
        own: dict[str, dict[str, float]] = {}
        with self._world.propagate_errors():
            for number, group in enumerate(groups):
                if here := {f"{number}/{index}": x for index, x in enumerate(group) if x.pixels is not None}:
                    own.update(zip(here, self._rewards.score(list(here.values())), strict=True))
        scores = {place: each for part in self._world.all_gather_object(own) for place, each in part.items()}
        return [[scores[f"{number}/{index}"] for index in range(len(group))] for number, group in enumerate(groups)]

    def log_samples(self, run: Any) -> None:
        """Draw the first `diffusion.samples` held-out prompts of a `Run`'s data into its folder, for the report."""
        prompts = list(run.data._validation[: self.config.diffusion.samples]) if run.data else []
        if not prompts:
            return
        roots = dict(self._engine.roots)
        drawings = [drawing for (drawing,) in self.sample(prompts)]
        self._engine.roots = roots  # Any other denoiser would be in the way of training.
        sample_files.write(run._folder.samples / step_name(run.step), drawings, self._world)
        self._device.release_cache()

    def _load_for_drawing(self) -> None:
        """The VAE, and the one of two denoisers that is not under training."""
        engine, sizes = self._engine, self.config.diffusion
        with self._world.propagate_errors():
            self._vae = self._vae or self._pipeline.load(engine.dtype, only=()).vae
        if self._latents.sizes.video:  # A whole one at 720p would not fit beside the optimizer.
            self._vae.enable_tiling()
        if len(engine.roots) < len(self._pipeline.denoisers):
            sizes = replace(sizes, denoiser="low" if sizes.denoiser == "high" else "high")
            with self._world.propagate_errors():
                other = Denoiser(self._pipeline, self._denoiser.options, sizes)
            other.load_shards(engine.mesh, frozen=True)
            engine.roots = engine.roots | other.roots

    def _build(self) -> DiffusionEngine:
        self._data.fill_cache()
        denoiser, pipeline, dtype = self._denoiser, self._pipeline, self._denoiser.options.dtype
        mesh, guidance = Mesh(self._world, self._layout, self.device), pipeline.guidance(self.config.diffusion)
        batcher = Batcher(self._latents, self._noise, mesh, list(denoiser.roots), pipeline.boundary, guidance)
        free = available_bytes(self._device, self._world, self.config.deterministic)[1]
        largest, enough = max(map(batcher.size_of, self._data.examples), default=0), 4 * self._device.saturation_tokens
        config = self.config.updated(memory.choose(self.config, denoiser, self._layout, largest, free, enough))
        self.config, shards = config, denoiser.load_shards(mesh)
        for root in denoiser.roots.values():
            memory.recompute(root, config.memory)
            for block in root.blocks if config.compile else ():
                block.compile(dynamic=True)
        store = state_store(self._device, config.optim.states, config.memory.offload_optimizer)
        return DiffusionEngine(
            shards=shards,
            optimizer=Optimizer(denoiser.model, shards, config.optim, dtype, store),
            device=self._device,
            dtype=dtype,
            roots=denoiser.roots,
            batcher=batcher,
            starting_weights=denoiser.starting_weights,
            micro_tokens=config.micro_tokens or 1,
            ema=config.diffusion.ema,
            offload=ActivationOffload(self._device) if config.memory.offload_activations else None,
        )

    def _limit_micro_tokens(self, tokens: int) -> None:
        self._engine.micro_tokens, self.config = tokens, replace(self.config, micro_tokens=tokens)

    def _adapter_checksum(self) -> str:
        return files_checksum(self.config.data, list(adapter.stored_files(self._pipeline).values()))

    def _model_fingerprint(self) -> ModelFingerprint:
        return of_pipeline(self._pipeline.folder, self.config.data)

    def _checked(self, samples: Iterable[Any]) -> list[DiffusionSample]:
        samples = list(samples)
        if not samples or not all(isinstance(sample, DiffusionSample) for sample in samples):
            raise SkyliftError("give a list of samples, at least one: from trainer.encode(row) or trainer.load_data().")
        self._data.fill_cache()
        seeds = (seed_for(self.config.seed, f"{self.version}/{n}/{x.picture.digest}") for n, x in enumerate(samples))
        return [replace(x, seed=seed) if x.seed is None else x for x, seed in zip(samples, seeds, strict=True)]

    def _counts(self, samples: list[DiffusionSample]) -> dict[str, int]:
        return {"samples": len(samples)}

    def _write_model(self, folder: Path | None, integers: str) -> None:
        def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
            with self._world.pause_long_task():
                return self._engine.shards.gather(name, dtype).clone()

        with self._engine.averaged():
            tensors = self._denoiser.tensors(fetch)
            self._denoiser.export(folder, tensors) if folder else list(tensors)
