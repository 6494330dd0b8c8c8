"""--eval-tasks: benchmarks during training. Scoring runs in the model's own layout, and generating on a whole copy."""

from functools import cache

import numpy as np

from skylift.checkpoint.run_folder import RunFolder
from skylift.config import DataConfig
from skylift.config.eval_tasks import EvalTask
from skylift.console import say
from skylift.engine.model_loader import preserved_random_state
from skylift.errors import SkyliftError
from skylift.evals.benchmark import Benchmark, load_benchmark
from skylift.evals.encoding import Encoder
from skylift.evals.eval_model import EvalModel, Score, Span
from skylift.files import step_name
from skylift.models.source import DEFAULT_LENGTH
from skylift.sampling.local import LocalSampler
from skylift.trainer import Trainer
from skylift.types import Sequence


class DuringTraining:
    def __init__(self, trainer: Trainer) -> None:
        """Reads and checks every task, before any weight is loaded."""
        self._trainer, config, loader = trainer, trainer.config, trainer._loader
        limit = loader.source.positions or DEFAULT_LENGTH
        if loader.options.is_reward:
            config.refuse_changed(["eval_tasks"], "needs a model that predicts tokens, and a reward model gives scores")

        def benchmark(task: EvalTask) -> Benchmark:
            own_text = task.name == "perplexity"  # a benchmark's files are not in the encoding of the run's
            length = config.max_length if own_text and config.max_length else limit
            encoder = Encoder(trainer.tokenizer, length - (length == limit))  # the engine also runs a span's last token
            return load_benchmark(task, encoder, config.data if own_text else DataConfig())

        self._benchmarks = [benchmark(EvalTask.parse(entry)) for entry in config.eval_tasks]
        self._in_place = trainer.world_size == 1 and config.precision != "fp8"
        for each in self._benchmarks:
            on_trained_model = self._in_place or not each.generates
            if each.longest > loader.longest and on_trained_model and (reason := loader.why_not_longer(each.longest)):
                raise SkyliftError(
                    f"--eval-tasks {each.name} has {each.longest:,} tokens at once, and this model is set up for the "
                    f"run's {loader.longest:,}: {reason}. Ask for fewer shots, or run `skylift eval` on its exports."
                )

    def check_room(self) -> None:
        trainer, device, world = self._trainer, self._trainer._device, self._trainer._world
        if self._in_place or not (generating := [each.name for each in self._benchmarks if each.generates]):
            return
        copy, total = (
            trainer._peak.counts.total * trainer._engine.dtype.itemsize,
            device.total_bytes() // device.ranks_sharing_memory(world.local_size),
        )
        room = min(world.all_gather_object(total)) - trainer._peak.fixed(trainer._layout)
        if copy > room:
            raise SkyliftError(
                f"--eval-tasks {generating[0]} generates, for which each rank needs the whole model: "
                f"{copy / 2**30:,.1f} GiB, and {max(room, 0) / 2**30:,.1f} are left. "
                "Keep to perplexity and multiple choice."
            )

    def run(self, step: int, folder: RunFolder) -> dict[str, float]:
        trainer, metrics, training = self._trainer, {}, self._trainer.model.training
        stop_ids = [*trainer._loader.source.stop_ids(), *trainer._stop_ids]
        model = EvalModel(trainer.tokenizer, stop_ids, trainer._world, self._score, cache(self._sampler))
        trainer.model.train(training and not self._in_place)
        with preserved_random_state(trainer._device):
            for benchmark in self._benchmarks:
                results = benchmark.evaluate(model)
                with trainer._world.propagate_errors():
                    if folder.storage.is_writer:
                        target = folder.path / "evals" / step_name(step) / benchmark.name
                        results.save(target, model=trainer.config.model, precision=trainer.config.precision, step=step)
                name, found = f"eval_{benchmark.name}", results.overall
                metrics[name] = found["perplexity" if "perplexity" in found else "accuracy"]
                metrics |= {} if found["stderr"] is None else {f"{name}_stderr": found["stderr"]}
                say(f"step {step}  {name} {metrics[name]:.4f}")
        trainer.model.train(training)
        del model  # and its replica
        trainer._device.release_cache()
        return metrics

    def _score(self, spans: list[Span]) -> list[Score]:
        sequences = [Sequence(np.concatenate(span), np.arange(span.size) >= len(span.context)) for span in spans]
        return list(map(Score, self._trainer._engine.sequence_logprobs(sequences).tolist()))

    def _sampler(self) -> LocalSampler:
        trainer, engine = self._trainer, self._trainer._engine
        with trainer._world.propagate_errors():
            longest = max(each.longest for each in self._benchmarks if each.generates)
            decoder = engine.decoder if self._in_place else trainer._loader.load_replica(longest)
        graphs = not (trainer._service and trainer._service.in_background)
        sampler = LocalSampler(decoder, trainer.tokenizer, None, trainer._device, engine.dtype, graphs)
        if not self._in_place:
            decoder.model.eval()
            sampler.load(engine.unsharded_weights())
        return sampler
