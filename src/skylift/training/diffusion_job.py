"""A run of diffusion."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from skylift.config import Config
from skylift.config.changed import refuse_changed
from skylift.config.values import updated
from skylift.console import say, warn
from skylift.data.columns import check_mapping
from skylift.data.order import ConcatSamples, SampleOrder, permuted
from skylift.devices import Device
from skylift.diffusion import pictures
from skylift.diffusion.denoiser import Denoiser
from skylift.diffusion.engine import DiffusionEngine, patches
from skylift.diffusion.latents import Latents, sizes_of
from skylift.diffusion.pictures import Picture
from skylift.diffusion.pipeline import open_pipeline
from skylift.distributed.env import DistEnv
from skylift.distributed.layout import Layout
from skylift.distributed.mesh import Mesh
from skylift.distributed.world import World
from skylift.engine.memory import HEADROOM, flops_per_weight
from skylift.errors import SkyliftError
from skylift.files import fingerprint, new_folder
from skylift.losses.denoising import Denoising
from skylift.models.load import seed_for
from skylift.models.model_with_adapter import DTYPES
from skylift.optim.optimizer import Optimizer
from skylift.training import assemble, resolve
from skylift.training.fit import room
from skylift.training.inputs import Data, anchored, held_out_count
from skylift.training.job import Job
from skylift.training.progress import remaining_steps, validation_steps


class DiffusionJob(Job):
    engine: DiffusionEngine
    to_save_memory = "Lower --micro-tokens, try --memory.recompute full, or train an adapter with --lora.rank 16."

    def __init__(self, config: Config, device: Device, world: World, place: DistEnv) -> None:
        pipeline = open_pipeline(config.model)
        if pipeline.adapter:
            raise SkyliftError(f"{config.model} is an adapter. To train on, raise --steps of the run that made it.")
        if world.size % config.parallel.replicas:
            raise SkyliftError(f"--parallel.replicas does not divide the {world.size} processes of this job.")
        changes = {"model": anchored(config.model), "compile": bool(config.compile), **resolve.adapter_scale(config)}
        config = updated(resolve.in_general(config, device, world), changes)
        self._sizes, self._objective = sizes_of(pipeline), Denoising(pipeline.build("scheduler"), config.diffusion)
        if not self._objective.is_flow:
            refuse_changed(config, ["diffusion.shift"], "is for flow matching, and this pipeline predicts noise")
        if config.lora.rank and not hasattr(pipeline.kind, "load_lora_weights"):
            raise SkyliftError(f"a {pipeline.kind.__name__} cannot load an adapter. Leave out --lora.rank.")
        if not self._sizes.video:
            refuse_changed(config, ["diffusion.frames"], "needs a video model")
        self._denoiser, self._latents = Denoiser(pipeline, config), Latents(pipeline, config)
        config = resolve.with_rate(config, self._denoiser.from_random)
        self.flops_per_token = flops_per_weight(config) * self._denoiser.model.num_parameters()
        data = self._open_data(config)
        super().__init__(config, data, pipeline.fingerprint("transformer", "vae", "text_"), device, world, place)

    def _open_data(self, config: Config) -> Data:
        check_mapping(config.data.columns)
        sound: set[str] = set()

        def unchecked(digest: str) -> bool:
            return digest not in sound and self._latents.lacks(digest)

        def listed(entry: str) -> list[Any]:
            bad: list[str] = []
            found = []
            for picture, _ in pictures.read(entry, config, self._sizes, bad.append, unchecked):
                found.append(picture)
                sound.add(picture.digest)
            say(f"{entry}: {len(found):,} pictures" + f", {len(bad):,} bad and skipped" * bool(bad))
            for problem in bad[:5]:
                warn(f"skipped {problem}")
            if not found:
                raise SkyliftError(f"{entry} has nothing to train on.")
            return found

        sources, validation = list(map(listed, config.data.files)), list(map(listed, config.eval_data))
        self._all: list[Picture] = [picture for source in sources + validation for picture in source]
        content = fingerprint([[(x.prompt, x.digest) for x in source] for source in sources])
        for entry, source in zip(config.data.files, sources, strict=True) if config.data.validation else ():
            count = held_out_count(entry, len(source), config.data.validation, len(source))
            held = {permuted(index, len(source), "validation") for index in range(count)}
            validation.append([source[index] for index in sorted(held)])
            source[:] = [picture for index, picture in enumerate(source) if index not in held]
        order = SampleOrder(sources, config.data.weights, config.seed, config.shuffle)
        return Data(order, ConcatSamples(validation), "pictures", 0, [], content)

    def _fill_cache(self) -> None:
        """The ranks of each machine divide what its cache lacks."""
        config, world, latents = self.config, self.world, self._latents

        def is_mine(digest: str) -> bool:
            return int(digest[:8], 16) % world.local_size == world.local_rank

        def wanted(digest: str) -> bool:
            return is_mine(digest) and latents.lacks(digest)

        with world.propagate_errors():
            for entry in (*config.data.files, *config.eval_data) if any(wanted(x.digest) for x in self._all) else ():
                read = pictures.read(entry, config, self._sizes, lambda _: None, wanted)
                latents.add_pictures(((x.digest, pixels) for x, pixels in read if pixels is not None), self.device)
            prompts = dict.fromkeys(["", *(picture.prompt for picture in self._all)])
            latents.add_prompts((prompt for prompt in prompts if is_mine(fingerprint(prompt))), self.device)
        self.device.release_cache()

    def _load(self, stack: ExitStack) -> None:
        self._fill_cache()
        replicas, denoiser = self.config.parallel.replicas, self._denoiser
        layout = Layout(replicas=replicas, shards=self.world.size // replicas)
        config = self.config = self._fitted(layout.shards)
        assert config.micro_tokens
        shards = denoiser.place(Mesh(self.world, layout, self.device.torch_device))
        if config.memory.recompute == "full":
            denoiser.model.enable_gradient_checkpointing()
        for block in denoiser.root.blocks if config.compile else ():
            block.compile(dynamic=True)
        dtype = DTYPES[config.precision]
        self.engine = self.engines[""] = DiffusionEngine(
            shards=shards,
            optimizer=Optimizer(denoiser.model, shards, config.optim, dtype, assemble.keeper(config, self.device)),
            device=self.device,
            dtype=dtype,
            root=denoiser.root.eval(),  # which turns dropout off, and nothing else
            latents=self._latents,
            objective=self._objective,
            micro_tokens=config.micro_tokens,
            ema=config.diffusion.ema,
        )
        self._begin(denoiser.model)

    def _fitted(self, shards: int) -> Config:
        """A token keeps about three floats for each column of weights that it passes through."""
        config, model = self.config, self._denoiser.model
        weights, width = model.num_parameters(), model.config.num_attention_heads * model.config.attention_head_dim
        fixed = weights * (4 if config.lora.rank else 16 + 4 * bool(config.diffusion.ema)) // shards
        free = room(config, self.device, self.world)[1]
        tokens, some = max(0, free - fixed) * HEADROOM / (12 * weights / width), self._all[:: len(self._all) // 64 + 1]
        text = len(self._latents.text("")["encoder_hidden_states"])
        largest = text + max(patches(self._latents.shape(picture.digest)) for picture in some)
        recompute = config.memory.recompute
        recompute = recompute if recompute != "auto" else "none" if tokens >= largest else "full"
        tokens = min(tokens * (1 if recompute == "none" else 5), 4 * self.device.enough_tokens)
        return updated(config, {"micro_tokens": config.micro_tokens or int(tokens) + 1, "memory.recompute": recompute})

    def _training_steps(self) -> Iterator[list[Any]]:
        seed, chance, position = self.config.seed, self.config.diffusion.prompt_dropout, self.progress.position
        for step in remaining_steps(self.config, self.data, self.progress):
            yield [(picture, seed_for(seed, f"noise {at}"), chance) for at, picture in enumerate(step, position)]
            position += len(step)

    def _validation_steps(self) -> Iterator[list[Any]]:
        """Each picture has the same noise every time."""
        steps: Iterator[Any] = validation_steps(self.config, self.data)
        return ([(picture, seed_for(0, picture.digest), 0.0) for picture in step] for step in steps)

    def export(self, target: Path, integers: str = "none") -> None:
        def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
            with self.world.pause_long_task():
                return self.engine.shards.gather(name, dtype).clone()

        self._check_finite()
        with self.engine.averaged():
            if self.world.rank == 0:
                with self.world.long_task(), new_folder(target) as folder:
                    self._denoiser.export(folder, self._denoiser.tensors(fetch))
            else:
                list(self._denoiser.tensors(fetch))
        self.world.all_gather_object()
