"""A run of a language model, with or without media."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from skylift.checkpoint.reference_cache import ReferenceCache
from skylift.config import Config
from skylift.config.values import updated
from skylift.devices import Device
from skylift.distributed.env import DistEnv
from skylift.distributed.world import World
from skylift.engine.engine import Engine, RankOutOfMemory
from skylift.engine.memory import ParameterCounts, flops_per_weight
from skylift.errors import OutOfMemoryRestart
from skylift.files import fingerprint, new_folder
from skylift.models import load
from skylift.models.balance import biases
from skylift.models.model_with_adapter import freeze
from skylift.models.weights import StoredWeights
from skylift.monitoring.progress_bar import ProgressBar
from skylift.training import assemble, inputs
from skylift.training.fit import fitted, laid_out
from skylift.training.job import Job
from skylift.training.placement import Placement
from skylift.training.resolve import check_extra_losses, resolved, with_rate


class LanguageJob(Job):
    engine: Engine
    to_save_memory = (
        "A lower --micro-tokens would not help. Try --memory.recompute full, which does not change the result; or "
        "lower --max-length, or train an adapter with --lora.rank 16."
    )

    def __init__(self, config: Config, device: Device, world: World, place: DistEnv = DistEnv()) -> None:  # noqa: B008
        config, source, reading = inputs.open_model(config)
        data = inputs.open_data(config, reading)
        self.source = source = replace(source, with_media=data.has_media)
        self.processor = reading.processor if data.has_media else None
        check_extra_losses(config, source)
        kind = load.model_class(source, config.method == "reward", config.mtp.layers)
        self._meta_model = load.build_meta_model(kind, source.config)
        freeze(self._meta_model, config, source)
        config = resolved(config, source, self._meta_model, data, device, world)
        config = laid_out(config, self._meta_model, data.longest, device, world)
        self.flops_per_token = flops_per_weight(config) * ParameterCounts.of(self._meta_model).active
        self._placement = Placement(config, source, self._meta_model, data.longest, device, world.size)
        self._stored, self._memory_options = StoredWeights(source, config.allow_pickle), config.memory
        super().__init__(with_rate(config, not self._stored), data, self._stored.fingerprint(), device, world, place)

    def _load(self, stack: ExitStack) -> None:
        mesh = self._placement.mesh(self.world)
        config = fitted(self.config, self._meta_model, self.data.longest, self.device, mesh)
        budget = min(config.micro_tokens or 0, self.run.budget_that_fits(self._setting()))
        config = self.config = updated(config, {"micro_tokens": budget})
        placed = self._placement.load(config, self._stored, mesh)
        self.trainee = placed.trainee
        self.trainee.warn_of_unlearnable(self.data.stop_ids)
        owner = fingerprint([self.contents["model"], config.precision, config.model_config])
        self._reference = ReferenceCache(self.run.reference, owner, self.run.storage)
        objective = assemble.choose_objective(config, self.data.kind, self._reference.__getitem__)
        self.engine = self.engines[""] = assemble.build_engine(
            config, placed.decoder, placed.divided, objective, self.device, self.processor
        )
        self._begin(self.trainee.model)
        self._prepare(stack)

    def _setting(self) -> str:
        """What a token budget that was found by running out of memory holds for."""
        return fingerprint([self._placement.layout, self._memory_options, self.device.name()])

    @contextmanager
    def shrinking(self) -> Iterator[None]:
        try:
            yield
        except RankOutOfMemory as error:
            self.run.note_budget(self._setting(), error.tokens)
            raise OutOfMemoryRestart(
                f"rank {self.world.rank} ran out of memory. The same command goes on from the last checkpoint, "
                f"with --micro-tokens {error.tokens}."
            ) from None

    def _prepare(self, stack: ExitStack) -> None:
        """While the model is still the one that the run started from: the reference pass of DPO."""
        config, began, reference = self.config, time.perf_counter(), self._reference
        if config.method != "dpo":
            return
        ahead = chain(self._training_steps(), self._validation_steps())
        with self.world.long_task():
            wanted = (reference.missing(self.engine.objective.needs_reference(samples)) for samples in ahead)
            needs = list(filter(None, wanted))
        if not needs:
            return
        with ProgressBar("reference", len(needs)) as bar:
            for needed in needs:
                start = time.perf_counter()
                if sequences := reference.missing(needed):  # an earlier epoch may have brought them
                    reference.add(sequences, self.engine.measure(sequences).tolist())
                bar.advance(sum(map(len, needed)), time.perf_counter() - start)
        self.reference_seconds = time.perf_counter() - began

    def learned(self) -> Iterator[tuple[str, torch.Tensor]]:
        """What training changes, whole and on every rank, a tensor at a time."""
        for name, parameter in self.trainee.model.named_parameters():
            if parameter.requires_grad:
                yield name, self.engine.shards.all_gather(name)
        yield from biases(self.engine.decoder.model)

    def explain_export(self) -> None:
        self.trainee.explain_export(self.data.stop_ids)

    def export(self, target: Path, integers: str = "none") -> None:
        self._check_finite()
        world, shards = self.world, self.engine.shards
        buffers = dict(self.engine.decoder.model.named_buffers(remove_duplicate=False))
        first = {x: name for name, x in self.trainee.model.named_parameters()}

        def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
            if name in buffers:
                return buffers[name].to("cpu", dtype)
            with world.pause_long_task():
                return shards.gather(first[self.trainee.model.get_parameter(name)], dtype)

        if world.rank == 0:
            with world.long_task(), new_folder(target) as folder:
                self.trainee.export(folder, self.data.stop_ids, fetch, world.size, integers)
                if self.processor:
                    self.processor.save(folder)
        else:
            for name, dtype in self.trainee.exported(integers).items():
                fetch(name, dtype)
        world.all_gather_object()
