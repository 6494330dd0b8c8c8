"""The trainer of image and video generators."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from skylift.config import Config
from skylift.config.changed import DEFAULTS, group
from skylift.console import say, warn
from skylift.data.dataset import InMemoryRows
from skylift.data.loader import DataLoader, held_out_count
from skylift.data.order import SampleOrder, permuted
from skylift.data.rows.columns import check_mapping
from skylift.data.tally import unused_warning
from skylift.diffusion.denoiser import Denoiser
from skylift.diffusion.engine import DiffusionEngine, DiffusionSample, patches
from skylift.diffusion.latents import Latents, sizes_of
from skylift.diffusion.noise import NoiseSchedule
from skylift.diffusion.pictures import Picture, PictureReader
from skylift.diffusion.pictures import rows as picture_rows
from skylift.diffusion.pipeline import open_pipeline
from skylift.distributed.layout import Layout
from skylift.distributed.mesh import Mesh
from skylift.engine import resolve
from skylift.engine.base import LossFunction, Objective
from skylift.engine.base_trainer import BaseTrainer, Normalize
from skylift.engine.build import state_store
from skylift.engine.fit import available_bytes
from skylift.engine.memory import HEADROOM, flops_per_weight
from skylift.engine.optimizer_step import Metrics
from skylift.errors import SkyliftError
from skylift.files import fingerprint
from skylift.losses import denoising_mse
from skylift.models.fingerprint import ModelFingerprint, of_pipeline
from skylift.models.load import seed_for
from skylift.models.options import ModelOptions
from skylift.optim.optimizer import Optimizer

# fmt: off
_SUPPORTED = {
    "model", "output", "method", "loss", "callbacks", "steps", "epochs", "batch_size", "lr", "seed", "shuffle",
    "precision", "export_dtype", "eval_data", "eval_every", "micro_tokens", "device", "compile", "nproc", "profile",
    "deterministic", "wandb", "swanlab", "mlflow", "data.files", "data.weights", "data.validation", "data.columns",
    "data.encoding", "data.on_error", "data.cache", "media.limit", "media.urls", "lora.rank", "lora.alpha",
    "lora.targets", "memory.recompute", "memory.offload_optimizer", "parallel.replicas", "parallel.timeout",
    "parallel.ray", "parallel.restarts", *group("diffusion"), *group("checkpoint"), *group("optim"), "batch_ramp",
} - {"optim.name"}
# fmt: on


class _NoiseByPosition(DataLoader):
    def samples(self, start: int, count: int) -> list[DiffusionSample]:
        samples = enumerate(super().samples(start, count), start)
        return [replace(sample, seed=seed_for(self._batching.seed, f"noise {at}")) for at, sample in samples]


class DiffusionTrainer(BaseTrainer):
    """The transformer of a diffusers pipeline with its optimizer, in one process or under FSDP.

    The VAE and the text encoders run once for each picture and prompt, into a cache, before the weights are loaded.
    """

    _oom_advice = "Lower --micro-tokens, try --memory.recompute full, or train an adapter with --lora.rank 16."

    def __init__(self, config: Config) -> None:
        """Check and resolve the options, as a recipe does. The weights are read when they are first needed."""
        super().__init__(config)
        config = self.config
        config.refuse_changed([key for key in DEFAULTS if key not in _SUPPORTED], "is not for --method diffusion")
        if config.precision == "fp8" or config.memory.recompute == "selective":
            given = "--precision fp8" if config.precision == "fp8" else "--memory.recompute selective"
            raise SkyliftError(f"{given} is not for --method diffusion. Leave it out.")
        if self.world_size % config.parallel.replicas:
            raise SkyliftError(f"--parallel.replicas does not divide the {self.world_size} processes of this job.")
        with self._world.propagate_errors():
            pipeline = open_pipeline(config.model)
            if pipeline.adapter:
                raise SkyliftError(f"{config.model} is an adapter. To train on, raise --steps of the run that made it.")
            changes = resolve.for_any_model(config, self._device, self._world)
            config = config.updated(changes | {"compile": bool(config.compile), "method": "diffusion"})
            self._noise, sizes = NoiseSchedule(pipeline.build("scheduler"), config.diffusion), sizes_of(pipeline)
            if not self._noise.is_flow:
                config.refuse_changed(["diffusion.shift"], "is for flow matching, and this pipeline predicts noise")
            if config.lora.rank and not hasattr(pipeline.kind, "load_lora_weights"):
                raise SkyliftError(f"a {pipeline.kind.__name__} cannot load an adapter. Leave out --lora.rank.")
            if not sizes.video:
                config.refuse_changed(["diffusion.frames"], "needs a video model")
            check_mapping(config.data.columns)
            options = ModelOptions.of(config)
            self._denoiser = Denoiser(pipeline, options, config.diffusion)
            self._latents = Latents(pipeline, config.diffusion, config.data, options.dtype)
            self.config = replace(config, lr=resolve.learning_rate(config, self._denoiser.from_random, True))
            self._fingerprint = pipeline.fingerprint("transformer", "vae", "text_")
        self._pipeline_folder = pipeline.folder
        self._reader = PictureReader(config.data, config.media, config.diffusion, sizes)
        self._flops_per_token = flops_per_weight(options) * self._denoiser.model.num_parameters()
        self._uncached: list[tuple[Any, list[Picture]]] = []  # how to read an entry again, and its pictures
        self._largest = 0  # the most patches in a picture

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **options: Any) -> "DiffusionTrainer":
        """Open a pipeline by its name or folder. `options` are the fields and groups of `Config`."""
        return cls(cls._config_from(os.fspath(model), options))

    @property
    def model(self) -> Any:
        """The transformer under training. On several ranks it holds only this rank's shards."""
        return self._engine.root.model

    def encode(self, row: Any) -> DiffusionSample:
        """A row with a prompt and an image or a video. It gets new noise in each step."""
        (picture,) = self._read(InMemoryRows([row]), quiet=True)
        return DiffusionSample(picture, None, self.config.diffusion.prompt_dropout)

    def load_data(self, rows: Any = None) -> DataLoader:
        """Read the option `data`, or `rows` in its place. A held-out picture has the same noise every time."""
        config, entries = self.config, resolve.data_entries(self.config, rows)
        with self._world.propagate_errors():
            sources = list(map(self._read, entries))
            validation = [self._read(entry, training=False) for entry in config.eval_data]
        content = fingerprint([[(picture.prompt, picture.digest) for picture in source] for source in sources])
        training = []
        for entry, source in zip(entries, sources, strict=True):
            count = config.data.validation and held_out_count(
                str(entry), len(source), config.data.validation, len(source)
            )
            held = {permuted(index, len(source), "validation") for index in range(int(count))}
            validation.append([source[index] for index in sorted(held)])
            kept = (picture for index, picture in enumerate(source) if index not in held)
            training.append([DiffusionSample(picture, None, config.diffusion.prompt_dropout) for picture in kept])
        held_out: Any = [DiffusionSample(x, seed_for(0, x.digest)) for source in validation for x in source]
        order = SampleOrder(training, config.data.weights, config.seed, config.shuffle)  # type: ignore[arg-type]
        if self._built:
            self._fill_cache()
        kinds, manifests = dict.fromkeys(map(str, entries), "pictures"), map(self._reader.manifest, entries, sources)
        return _NoiseByPosition(order, held_out, resolve.batching(config), kinds, content, _manifests=list(manifests))

    def forward_backward(
        self,
        samples: Iterable[DiffusionSample],
        loss: LossFunction = denoising_mse,
        *,
        normalize: Normalize = "samples",
    ) -> Metrics:
        """As `Trainer.forward_backward`. `loss` takes a `DiffusionOutput`, and `normalize` is "samples" or a number."""
        plan, normalizer = self._prepare(samples, True, normalize)
        return self._forward_backward(plan, Objective(loss, normalizer), normalize)

    def evaluate(
        self,
        samples: Iterable[DiffusionSample],
        loss: LossFunction = denoising_mse,
        *,
        normalize: Normalize = "samples",
    ) -> Metrics:
        """The metrics of `forward_backward`, with no gradients."""
        plan, normalizer = self._prepare(samples, True, normalize)
        return self._evaluate(plan, Objective(loss, normalizer))

    def _read(self, entry: Any, quiet: bool = False, training: bool = True) -> list[Picture]:
        """Decodes each picture that the cache lacks, so that a damaged one is found before anything is loaded."""
        problems: list[str] = []
        found: list[Picture] = []
        seen: set[str] = set()
        unused: Counter[str] = Counter()
        source = partial(picture_rows, entry, self.config.data, training)
        read = self._reader.read(source(), problems.append, lambda x: x not in seen and self._latents.lacks(x), unused)
        for picture, _ in read:
            found.append(picture)
            seen.add(picture.digest)
        if not quiet:
            say(f"{entry}: {len(found):,} pictures" + f", {len(problems):,} bad and skipped" * bool(problems))
            if unused:
                warn(f"{entry}: {unused_warning(unused)}")
        for problem in problems[:5]:
            warn(f"skipped {problem}")
        if not found:
            raise SkyliftError(f"{entry} has nothing to train on.")
        self._uncached.append((source, found))
        return found

    def _fill_cache(self) -> None:
        """The ranks of each machine divide what its cache lacks."""
        world, latents, (pending, self._uncached) = self._world, self._latents, (self._uncached, [])
        pictures = [picture for _, found in pending for picture in found]

        def is_mine(digest: str) -> bool:
            return int(digest[:8], 16) % world.local_size == world.local_rank

        def wanted(digest: str) -> bool:
            return is_mine(digest) and latents.lacks(digest)

        with world.propagate_errors():
            sources = [
                again(quiet=True) for again, found in pending if any(wanted(picture.digest) for picture in found)
            ]
            read = (pair for source in sources for pair in self._reader.read(source, lambda _: None, wanted))
            latents.add_pictures(((x.digest, pixels) for x, pixels in read if pixels is not None), self._device)
            prompts = dict.fromkeys(["", *(picture.prompt for picture in pictures)])
            latents.add_prompts((prompt for prompt in prompts if is_mine(fingerprint(prompt))), self._device)
        self._largest = max(
            [self._largest, *(patches(latents.shape(x.digest)) for x in pictures[:: len(pictures) // 64 + 1])]
        )
        self._device.release_cache()

    def _build(self) -> DiffusionEngine:
        self._fill_cache()
        denoiser, replicas = self._denoiser, self.config.parallel.replicas
        layout = Layout(replicas=replicas, shards=self.world_size // replicas)
        config = self.config = self.config.updated(self._choose_memory(layout.shards))
        shards, dtype = denoiser.load_shards(Mesh(self._world, layout, self.device)), denoiser.options.dtype
        if config.memory.recompute == "full":
            denoiser.model.enable_gradient_checkpointing()
        for block in denoiser.root.blocks if config.compile else ():
            block.compile(dynamic=True)
        store = state_store(self._device, config.optim.states, config.memory.offload_optimizer)
        return DiffusionEngine(
            shards=shards,
            optimizer=Optimizer(denoiser.model, shards, config.optim, dtype, store),
            device=self._device,
            dtype=dtype,
            root=denoiser.root.eval(),  # which turns dropout off, and nothing else
            latents=self._latents,
            noise=self._noise,
            micro_tokens=config.micro_tokens or 1,
            ema=config.diffusion.ema,
        )

    def _choose_memory(self, shards: int) -> dict[str, Any]:
        """A token keeps about three floats for each column of weights that it passes through."""
        config, model = self.config, self._denoiser.model
        weights, width = model.num_parameters(), model.config.num_attention_heads * model.config.attention_head_dim
        fixed = weights * (4 if config.lora.rank else 16 + 4 * bool(config.diffusion.ema)) // shards
        free = available_bytes(self._device, self._world, config.deterministic)[1]
        tokens, recompute = max(0, free - fixed) * HEADROOM / (12 * weights / width), config.memory.recompute
        if recompute == "auto":
            recompute = (
                "none" if tokens >= self._largest + len(self._latents.text("")["encoder_hidden_states"]) else "full"
            )
        tokens = min(tokens * (1 if recompute == "none" else 5), 4 * self._device.saturation_tokens)
        return {"micro_tokens": config.micro_tokens or int(tokens) + 1, "memory.recompute": recompute}

    def _model_fingerprint(self) -> ModelFingerprint:
        return of_pipeline(self._pipeline_folder, self.config.data)

    def _checked(self, samples: Iterable[Any]) -> list[DiffusionSample]:
        samples = list(samples)
        if not samples or not all(isinstance(sample, DiffusionSample) for sample in samples):
            raise SkyliftError("give a list of samples, at least one: from trainer.encode(row) or trainer.load_data().")
        if self._uncached:
            self._fill_cache()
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
