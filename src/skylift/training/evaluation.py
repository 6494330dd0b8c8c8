"""Putting a model before an exam: one that is loaded for it, or the one under training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from skylift.config import Config, DataConfig
from skylift.config.eval_tasks import HARNESS, EvalTask
from skylift.config.values import updated
from skylift.console import say
from skylift.devices import Device
from skylift.distributed.world import World
from skylift.engine import memory
from skylift.errors import SkyliftError
from skylift.evals.benchmark import Benchmark, prepare
from skylift.evals.encoding import Encoder
from skylift.evals.eval_model import EvalModel, Score, Span, spread
from skylift.evals.forward import Forward
from skylift.evals.harness import Harness
from skylift.evals.results import Results
from skylift.files import step_name
from skylift.models import load, support
from skylift.models.model_with_adapter import DTYPES
from skylift.models.overrides import for_training
from skylift.models.source import DEFAULT_LENGTH
from skylift.models.weights import StoredWeights
from skylift.sampling.local import LocalSampler
from skylift.training import whole
from skylift.training.inputs import open_model
from skylift.training.language_job import LanguageJob
from skylift.types import Sequence


class Standalone:
    """Under torchrun, each rank holds the whole model and takes a part of the questions."""

    def __init__(self, config: Config, wanted: EvalTask, device: Device) -> None:
        opened, self._source, _ = open_model(config)
        if self._source.is_scorer:
            raise SkyliftError(f"{config.model} is a reward model, which predicts no tokens. Give a language model.")
        length = opened.max_length if wanted.name == "perplexity" else config.max_length
        encoder = Encoder(self._source.tokenizer, length or self._source.positions or DEFAULT_LENGTH)
        by_harness = wanted.name.startswith(HARNESS)
        self._exam: Benchmark = Harness(wanted, encoder) if by_harness else prepare(wanted, encoder, config.data)
        precision = device.precision(config.precision)
        if precision == "fp8":
            raise SkyliftError("--precision fp8 is for training. Use bf16.")
        self._config = updated(opened, {"precision": precision, "max_length": max(2, self._exam.longest)})
        self._device, self.settings = device, {"model": opened.model, "precision": precision}

    def run(self, world: World) -> Results:
        source = self._source
        advice = "Evaluation holds the whole model there. If that fits, lower --micro-tokens or --max-length."
        with self._device.explaining_out_of_memory(advice):
            with world.propagate_errors():
                generator = whole.generator(self._config, source, self._device)
            generator.decoder.model.eval()
            forward = Forward(generator.decoder, self._device, self._config)

            def scorer(spans: list[Span]) -> list[Score]:
                return [Score(*score) for score in spread(world, forward, spans)]

            return self._exam.take(EvalModel(source.tokenizer, source.stop_ids(), world, scorer, lambda: generator))


class DuringTraining:
    """Choices and perplexity go through the run's own engine, in its layout. Generating needs a whole model."""

    def __init__(self, job: LanguageJob) -> None:
        """Reads and checks everything, before the run has begun."""
        self._job, config, source = job, job.config, job.source
        limit = source.positions or DEFAULT_LENGTH

        def exam(wanted: EvalTask) -> Benchmark:
            own_text = wanted.name == "perplexity"  # a benchmark's files are not in the encoding of the run's
            length = config.max_length if own_text and config.max_length else limit
            encoder = Encoder(source.tokenizer, length - (length == limit))  # the engine also runs a span's last token
            return prepare(wanted, encoder, config.data if own_text else DataConfig())

        self._exams = [exam(EvalTask.parse(entry)) for entry in config.eval_tasks]
        self._meta_model = load.build_meta_model(load.model_class(source, False), source.config)
        self._in_place = job.world.size == 1 and config.precision != "fp8"
        for each in self._exams:
            if each.longest > job.data.longest and (self._in_place or not each.writes):
                self._check_length(each)

    def _check_length(self, exam: Benchmark) -> None:
        """The model's fast path was chosen for the run's own samples, and may be wrong for longer ones."""
        job, text = self._job, self._job.source.text_config
        lengths = job.data.longest, exam.longest
        before, after = (support.packing_ruled_out(text, length) for length in lengths)
        if lengths[0] <= (getattr(text, "sliding_window", None) or 0) < lengths[1] and not after:
            model = load.probe_model(self._meta_model, for_training(job.source.config, False), job.device)
            before, after = (support.probe(model, text, job.device, x, False, False).no_packing_reason for x in lengths)
        if after and not before:
            raise SkyliftError(
                f"--eval-tasks {exam.name} has {exam.longest:,} tokens at once, and this model is set up for the run's "
                f"{lengths[0]:,}: {after}. Ask for fewer shots, or run `skylift eval` on its exports."
            )

    def check_room(self) -> None:
        """Once the layout is known."""
        job, world = self._job, self._job.world
        if self._in_place or not (writing := [exam.name for exam in self._exams if exam.writes]):
            return
        copy = sum(x.numel() for x in self._meta_model.parameters()) * DTYPES[job.config.precision].itemsize
        total = job.device.total_bytes() // job.device.sharers(world.local_size)
        room = min(world.all_gather_object(total)) - memory.fixed_bytes(
            job.config, self._meta_model, job.engine.mesh.layout
        )
        if copy > room:
            raise SkyliftError(
                f"--eval-tasks {writing[0]} generates, for which each rank needs the whole model: {copy / 2**30:,.1f} "
                f"GiB, and {max(room, 0) / 2**30:,.1f} are left. Keep to perplexity and multiple choice."
            )

    def run(self) -> dict[str, float]:
        job, step, figures = self._job, self._job.progress.step, {}
        stop_ids = [*job.source.stop_ids(), *job.data.stop_ids]
        examinee = EvalModel(job.source.tokenizer, stop_ids, job.world, self._score, cache(self._generator))
        with self._undisturbed():
            for exam in self._exams:
                results = exam.take(examinee)
                with job.world.propagate_errors():
                    if job.run.storage.is_writer:
                        folder = job.run.path / "evals" / step_name(step) / exam.name
                        results.save(folder, model=job.config.model, precision=job.config.precision, step=step)
                name, found = f"eval_{exam.name}", results.overall
                figures[name] = found["perplexity" if "perplexity" in found else "accuracy"]
                figures |= {} if found["stderr"] is None else {f"{name}_stderr": found["stderr"]}
                say(f"step {step}  {name} {figures[name]:.4f}")
        del examinee  # and its copy of the model
        job.device.release_cache()
        return figures

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Dropout is off, and afterwards draws what it would have drawn."""
        model, device = self._job.engine.decoder.model, self._job.device
        training, on_host, on_device = model.training, torch.get_rng_state(), device.random_state()
        model.train(training and not self._in_place)
        try:
            yield
        finally:
            model.train(training)
            torch.set_rng_state(on_host)
            device.set_random_state(on_device)

    def _score(self, spans: list[Span]) -> list[Score]:
        engine = self._job.engine
        sequences = [Sequence(np.concatenate(span), np.arange(span.size) >= len(span.context)) for span in spans]
        untempered = replace(engine, head=engine.decoder.head)  # RL's has the sampling temperature
        return list(map(Score, untempered.measure(sequences).tolist()))

    def _generator(self) -> LocalSampler:
        job, engine, config = self._job, self._job.engine, self._job.config
        made: Any = partial(LocalSampler, tokenizer=job.source.tokenizer, processor=None, device=job.device)
        made = partial(made, dtype=engine.dtype, graphs=not config.rl.staleness)
        if self._in_place:
            return made(engine.decoder)
        with job.world.propagate_errors():
            longest = max(exam.longest for exam in self._exams if exam.writes)
            stored = StoredWeights(job.source, config.allow_pickle)
            generator = made(whole.replica(config, job.source, self._meta_model, stored, longest, job.device))
        generator.decoder.model.eval()
        generator.load(job.learned())
        return generator
