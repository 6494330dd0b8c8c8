"""A run: the folder in which a training loop resumes, saves and logs. docs/runs.md describes its files."""

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from skylift.checkpoint import checkpoints, fork, imported, state
from skylift.checkpoint.inputs import RunInputs
from skylift.checkpoint.reference_cache import ReferenceCache
from skylift.checkpoint.run_folder import RunFolder
from skylift.checkpoint.run_state import RunState
from skylift.config.no_effect import warn_for_run
from skylift.config.rules import listed_steps
from skylift.console import say, warn
from skylift.data.loader import DataLoader
from skylift.data.locate import absolute
from skylift.distributed.signals import STOP_SIGNALS, catch_stop_signals
from skylift.engine.base_trainer import BaseTrainer
from skylift.engine.engine import RankOutOfMemory
from skylift.errors import Interrupted, OutOfMemoryRestart, SkyliftError
from skylift.evals.validation import Validation
from skylift.files import fingerprint, step_name
from skylift.models import model_card
from skylift.monitoring.divergence import DivergenceCheck
from skylift.monitoring.metrics import MetricsWriter
from skylift.monitoring.progress_bar import ProgressBar
from skylift.monitoring.trackers import Tracker, trackers_of
from skylift.monitoring.usage import StepMonitor
from skylift.optim.lr_schedule import describe_longer_schedule, learning_rate
from skylift.types import Sequence

Callback = Callable[["Run", dict[str, float]], Mapping[str, float] | None]
"""Called on every rank after each step as `callback(run, metrics)`, before the metrics are written.

It may return further metrics to log, and may call `run.stop()`. If it has a `state_dict`, checkpoints save that.
"""
_WRITE_FAILED = 100  # above any signal's number, as 1, for `stop()`, is below
_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")  # A restarted job must not overwrite itself.
_STOPPING = "Stopping after this step. Repeat the signal to stop now, without saving."
_BENCHMARK = "this is a benchmark. Its speed counts and its loss does not, so it saves no checkpoint and no model."


class Run:
    """A context manager around a training loop. It resumes from `output`, saves, logs, and stops on a signal.

    Checkpoints hold the trainer, the position of `data`, and each value of `state`: a further trainer, or anything with
    `state_dict` and `load_state_dict`, of which rank 0's is saved. The trainer's options `checkpoint`, `early_stop`,
    `fork`, `overwrite`, `profile`, `record`, and those for validation and trackers apply. With `checkpoint.best` or
    `early_stop`, the trainer leaves the run with the weights of its best validation.

    `validate` returns metrics, which are logged as eval_NAME every `eval_every` steps and at the last. With
    `loss_should_fall`, a loss far above the first counts as a bad step, as a non-finite one always does. With `export`,
    the run is a whole job: it ends by writing `output/model`, and once it has, it loads nothing and has no steps left.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        trainer: BaseTrainer,
        *,
        checkpoint_every: int | None = None,
        data: DataLoader | None = None,
        state: Mapping[str, Any] | None = None,
        validate: Callable[[], Mapping[str, float]] | None = None,
        callbacks: Iterable[Callback] = (),
        loss_should_fall: bool = False,
        export: bool = False,
    ) -> None:
        self.trainer: Any = trainer
        self.output, self.data = Path(absolute(os.fspath(output))), data
        self.step = 0  # the step in progress, counted from 1; between steps, the last one done
        self.total_steps = 0
        every = trainer.config.checkpoint.every if checkpoint_every is None else checkpoint_every
        self._changes = {"output": str(self.output), "checkpoint.every": every}
        self._world, self._config = trainer._world, trainer.config.updated(self._changes)
        self._validate = validate
        callbacks, self._saves = [*trackers_of(self._config), *callbacks], not self._config.is_benchmark
        self._trackers = [x for x in callbacks if isinstance(x, Tracker) and trainer.rank == 0]
        self._callbacks = [x for x in callbacks if not isinstance(x, Tracker)]
        self._loss_should_fall, self._exports = loss_should_fall and self._saves, export and self._saves
        stateful = {f"callback {n}": x for n, x in enumerate(self._callbacks) if hasattr(x, "state_dict")}
        self._state = RunState(trainer, {**(state or {}), **stateful})
        self._folder = RunFolder(self.output, self._world)
        self._planned = data._steps_left(0, 0) if data and export else None
        self._divergence, self._line = DivergenceCheck(), dict[str, float]()
        self._position = self._saved_step = self._forked_at = 0
        self._steps_before = 0  # the length that the run had when it wrote the checkpoint
        self._finished = self._stop_requested = self._is_open = False
        self._loop: Generator[int, bool | None, None] | None = None

    def __enter__(self) -> "Run":
        self._session = self._opened()
        return self._session.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._session.__exit__(*error)

    @property
    def lr(self) -> float:
        """This step's learning rate, by the trainer's `lr` and its `optim` schedule."""
        return learning_rate(self.step, self.total_steps, self._config.lr or 0.0, self._config.optim)

    @property
    def is_finished(self) -> bool:
        """Whether an earlier start has already ended this job with its export, so that nothing is loaded."""
        return self._finished

    def steps(self, count: int | None = None) -> Iterator[int]:
        """The steps up to `count` that are not done yet, counted from 1. By default, as many as `data` has.

        After each step's body the run validates, calls the callbacks, writes the metrics and, when due or at the last
        step, saves. After Ctrl-C or SIGTERM it saves and raises `Interrupted`.
        """
        if not self._is_open:
            raise SkyliftError("a Run must be entered first: `with skylift.Run(...) as run:`.")
        if count is None and not self.data:
            raise SkyliftError("steps() needs a count, unless the Run is given `data`.")
        self._leave_loop()
        if not self._finished:
            self._loop = self._steps(count)
            # Not `yield from`: a `break` would close the loop with its step unfinished, before the run can end that.
            for step in self._loop:  # noqa: UP028
                yield step

    def batches(self, prepare: Callable[[list[Any]], Any] = list, *, keep_together: bool = True) -> Iterator[Any]:
        """`steps()`, yielding each step's batch of `data`. `prepare` and the packing run a step ahead, on a thread."""
        steps, data = self.steps(), self.data
        remaining = map(prepare, data.remaining_batches(self.step) if data else ())
        with closing(self.trainer.prefetch(remaining, keep_together=keep_together)) as upcoming:
            for step in steps:
                assert data
                data.position += data._next_size(step - 1, data.position)
                with self._monitor.timing("wait"):
                    batch = next(upcoming)
                yield batch

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add numbers to this step's line of metrics.jsonl. Between steps, they go to the next line."""
        for name, value in metrics.items():
            try:
                self._line[str(name)] = value if type(value) is int else float(value)
            except (RuntimeError, TypeError, ValueError):
                raise SkyliftError(f"the metric {name} must be one number, not {str(value)[:60]!r}.") from None

    def stop(self) -> None:
        """End the loop after this step, with a checkpoint. One rank's call stops all."""
        self._stop_requested = True

    def cache_reference(self, batches: Iterable[list[Sequence]]) -> Callable[[Sequence], float]:
        """Compute these sequences' summed log-probabilities under the starting weights, and return their look-up.

        They are kept in the run's folder, so a further epoch or a resume computes none again.
        """
        trainer, began = self.trainer, time.perf_counter()
        owner = fingerprint([trainer._fingerprint, self._config.precision, self._config.model_config])
        cache = ReferenceCache(self._folder.reference, owner, self._folder.storage)
        with self._world.propagate_errors():
            needed = [] if self._finished else list(filter(None, map(cache.missing, batches)))
        if needed:
            starting_weights = trainer._reference.in_place() if trainer.version else nullcontext()
            with starting_weights, ProgressBar("reference", len(needed)) as bar:
                for sequences in needed:
                    start = time.perf_counter()
                    if missing := cache.missing(sequences):  # an earlier epoch may have had them
                        cache.add(missing, trainer._engine.sequence_logprobs(missing).tolist())
                    bar.advance(sum(map(len, sequences)), time.perf_counter() - start)
            trainer._reference.release()
            self.log({"reference_seconds": time.perf_counter() - began})
        return cache.__getitem__

    @contextmanager
    def _opened(self) -> Iterator["Run"]:
        trainer, folder, config = self.trainer, self._folder, self._config
        with self._world.propagate_errors():
            self._check_reached(self._planned)
            self._validation = Validation(trainer, self.data, self._validate, folder)
            warn_for_run(config, self._planned, self._world.size)
            self._state.check()
            self._inputs = RunInputs.of(config, self._state.models, self.data)
        with folder.locked(), trainer._device.explaining_out_of_memory(trainer._oom_advice), ExitStack() as stack:
            if config.overwrite and not any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS):
                folder.clear(config)
            folder.check(config, self._planned, self._inputs)
            self._finished = self._exports and folder.is_finished(config.quant.export)
            if self._finished:
                patience = ", and --early-stop," * bool(config.early_stop)
                say(f"This run has already finished. Raise --steps or --epochs{patience} to train on.")
            else:
                stack.enter_context(self._restarting_on_oom())
                self._start(stack)
            self._is_open = True
            stack.callback(setattr, self, "_is_open", False)
            stack.callback(lambda: self._loop.close() if self._loop else None)
            yield self
            if not self._finished:
                self._finish()
        if self._exports:
            say(f"The model is in {folder.model}")

    def _start(self, stack: ExitStack) -> None:
        """Load the weights, bring everything to where the run stands, and open its files."""
        trainer, folder = self.trainer, self._folder
        checkpoint = checkpoints.latest_intact(folder.checkpoints, folder.storage)
        is_fork = self._config.fork and not checkpoint
        parent = fork.open_parent(self._config, self._inputs, folder.storage) if is_fork else None
        with self._world.propagate_errors():
            supervised = bool(self.data and self.data._opened and self.data._opened[1].view == "supervised")
            start = None if checkpoint or parent else imported.starting_state(self._config, self._planned, supervised)
        for each in self._state.trainers.values():
            each.load()
        limit = folder.budget_that_fits(self._memory_setting())
        for each in self._state.trainers.values() if limit < trainer.config.micro_tokens else ():
            each._limit_micro_tokens(limit)
        self._config = trainer.config.updated(self._changes)
        if self._validation.tasks:
            self._validation.tasks.check_room()
        if checkpoint:  # first, so that inputs which do not fit it are never recorded as the run's
            self._restore(checkpoint)
            self._resume(checkpoint.progress)
        elif parent:
            self._restore(parent.checkpoint)
            self._fork(parent)
        folder.begin(self._config, self._planned, self._inputs)
        if start:
            state.restore_imported(trainer._engine, start)
            self.step, self._position = start.position.step, start.position.samples
        if self.step:
            say(f"Forking {parent.folder} after step {self.step}." if parent else f"Resuming after step {self.step}.")
        if self.data and self.step:
            self.data.position = self._position
        self._saved_step, trainer._run_folder = self.step, folder
        stack.callback(setattr, trainer, "_run_folder", None)
        stack.callback(trainer.close)
        self._metrics = stack.enter_context(MetricsWriter(folder, self.step))
        with self._world.propagate_errors():
            for tracker in self._trackers:
                stack.enter_context(tracker._opened(folder.run_id, folder.path, self._config))
        self._writer = stack.enter_context(
            checkpoints.CheckpointWriter(
                folder.checkpoints, folder.storage, self._config.checkpoint.keep, trainer._device
            )
        )
        self._monitor = stack.enter_context(
            StepMonitor(folder, trainer._engine, self._config.profile, self._config.record)
        )

    def _restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        progress = checkpoint.progress
        self._state.restore(checkpoint)
        self.step, self._position = progress["step"], progress["position"]
        if "trainers" not in progress:
            self._check_position(checkpoint.folder / checkpoints.MANIFEST)
        self._divergence = DivergenceCheck(**{x.name: progress[x.name] for x in fields(DivergenceCheck)})

    def _resume(self, progress: dict[str, Any]) -> None:
        self._steps_before = self._folder.recorded_steps
        if self.data and self.data._stream and "stream" in progress:
            self.data._stream.resume(progress["stream"])
        if not self._validation.best.resume(progress.get("best")):
            warn(f"the steps up to {self.step:,} were not kept by --checkpoint.best, so it takes a later one.")

    def _fork(self, parent: fork.Parent) -> None:
        data, skip = self.data, self._config.fork_skip
        self._forked_at, self._divergence.bad_in_a_row = self.step, 0
        if data and data._stream and (record := parent.checkpoint.progress.get("stream")):
            data._stream.fork(record, self.step, self._position, skip)
        elif not parent.has_same_data or parent.options["data.weights"] != list(self._config.data.weights):
            warn(f"the checkpoint does not say how far each source was read. All go on from sample {self._position:,}.")
        self._position += skip
        if data and self._exports and not data._steps_left(self.step, self._position):
            raise SkyliftError(
                f"the fork starts after step {self.step:,} and {self._position:,} samples, and this run would be over "
                "by then. Raise --steps or --epochs, which count from the parent's start."
            )

    def _check_position(self, manifest: Path) -> None:
        """Version 1 has no checksum. But its steps took a batch each, less at an epoch's end, and more under DAPO."""
        if not self.data or imported.has_imported_state(Path(self._config.model)):
            return
        size = self.data._batching.batch_size
        shortfall, epochs = self.step * size - self._position, self._position // len(self.data)
        if shortfall > epochs * (size - 1) or (shortfall < 0 and self.data.kind != "prompts"):
            warn(
                f"{manifest} has taken {self._position:,} samples in {self.step:,} steps of {size:,}. Unless a step "
                "was short, it is damaged: remove that checkpoint to resume from the one before."
            )

    def _steps(self, count: int | None) -> Generator[int, bool | None, None]:
        """Sending True tells it that the caller has left the loop."""
        trainer, self._stop_requested = self.trainer, False
        self._count_steps(count)
        self._check_reached(self.total_steps)
        if count is not None and count < self.step:
            warn(f"the run in {self.output} is already at step {self.step}, so it takes none of these {count}.")
        if self.step >= self.total_steps or self._validation.stops_early():
            return
        if count is not None:
            self._folder.begin(self._config, count, self._inputs)
        weights = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
        ranks = f"{self._world.size} ranks ({trainer._engine.mesh.layout.describe()}) of " * (self._world.size > 1)
        where = f"{ranks}{trainer._device.name()}, in {self._config.precision}"
        say(f"Training {weights:,} weights for {self.total_steps:,} steps on {where}.")
        if not self._saves:
            warn(_BENCHMARK)
        if self._forked_at and self._exports:
            first = learning_rate(self.step + 1, self.total_steps, self._config.lr or 0.0, self._config.optim)
            say(f"The fork's first step has a learning rate of {first:.3g}.")
        elif self._exports and 0 < self.step <= self._steps_before < (self._planned or 0):
            say(describe_longer_schedule(self.step, self._steps_before, self.total_steps, self._config))
        with (
            ProgressBar("step", self.total_steps, self.step) as self._bar,
            catch_stop_signals(ignore_repeats=self._world.size > 1, message=_STOPPING) as self._signals,
        ):
            while self.step < self.total_steps and not self._stop_requested:
                self.step, began, trainer._last_metrics = self.step + 1, time.perf_counter(), {}
                with self._monitor.observing(self.step):
                    left_early = yield self.step
                    seconds = time.perf_counter() - began
                if left_early and not (trainer._last_metrics or self._line):
                    self.step -= 1
                    return
                self._stop_requested |= bool(left_early)
                self._count_steps(count)
                self._end_step(seconds)

    def _leave_loop(self) -> None:
        """After a `break`, the step in progress counts if it has updated the weights or logged anything."""
        loop, self._loop = self._loop, None
        if loop:
            with suppress(StopIteration):
                loop.send(True)

    def _count_steps(self, count: int | None) -> None:
        """Dynamic sampling takes more samples than planned, and so may leave an epoch fewer steps."""
        self._position = self.data.position if self.data else 0
        left = self.data._steps_left(self.step, self._position) if self.data else 0
        self.total_steps = self.step + left if count is None else count

    def _end_step(self, seconds: float) -> None:
        config, step, last = self._config, self.step, self.step == self.total_steps
        values = self.trainer._last_metrics | self._line
        if "loss" in values:
            self._divergence.observe(step, values["loss"], values.get("grad_norm", 0.0), self._loss_should_fall)
        shown = next((f"{name} {values[name]:.4f}" for name in ("reward", "loss") if name in values), "")
        self._bar.advance(values.get("tokens", 0), seconds, shown)
        self.log(
            {"seconds": seconds} | ({"skipped_steps": self._divergence.skipped} if self._divergence.skipped else {})
        )
        if validates := self._validation.is_due(step, last):
            with self._monitor.timing("validation"):
                self._validation.run(step, self.log)
        for callback in self._callbacks:
            with self._world.long_task():
                more = callback(self, self._line)
            self.log(more if isinstance(more, Mapping) else {})
        line = self._write_line()
        self._divergence.check(step, config.optim.max_bad_steps, last)
        if validates and (fault := self._validation.compare_with_best(step, line)):
            self._save(background=False)
            raise SkyliftError(fault)
        self._stop_requested |= not last and self._validation.stops_early()
        # Each of these may have reached only some ranks. All act on the most serious that any has.
        reason = self._world.barrier(
            max(_WRITE_FAILED * self._writer.has_failed, int(self._stop_requested), *self._signals)
        )
        signal, self._stop_requested = reason if reason in STOP_SIGNALS else 0, reason > 0
        if reason == _WRITE_FAILED:
            self._writer.wait()
        with self._monitor.timing("save"):
            if config.checkpoint.export_every and step % config.checkpoint.export_every == 0:
                self._export(self._folder.exports / step_name(step), step)  # first, or a kill could skip it
            ending = last or self._stop_requested
            is_best = self._validation.best.is_kept and self._validation.best.step == step
            if ending or is_best or (config.checkpoint.every and step % config.checkpoint.every == 0):
                self._save(background=config.checkpoint.background and not ending)
        self._monitor.write(step, values.get("computed_tokens", 0) * self.trainer._flops_per_token)
        if signal and not last:
            self.trainer._wait_for_sampling()
            saved = f"stopped and saved after step {step}. The same command resumes."
            raise Interrupted(saved if self._saves else f"stopped the benchmark after step {step}.", signal)

    def _write_line(self) -> dict[str, float]:
        line, self._line = self._line, {}
        self.log(line)  # which checks what callbacks have added in place
        line, self._line = {"step": self.step} | self._line | {"step": self.step}, {}
        self._metrics.write(line)
        for tracker in self._trackers:
            tracker(self, line)
        return line

    def _save(self, background: bool) -> None:
        if not self._saves:
            return
        tensors, progress = self._state.collect()
        progress |= {"step": self.step, "position": self._position, **asdict(self._divergence)}
        progress["best"] = asdict(self._validation.best)
        if self.data and self.data._stream:
            progress["stream"] = self.data._stream.record(self.step, self._position)
        self._writer.save(tensors, progress, background)
        self._saved_step = self.step

    def _finish(self) -> None:
        trainer, folder, integers = self.trainer, self._folder, self._config.quant.export
        self._leave_loop()
        if self._line and self.step:
            self._write_line()
        if self._saved_step < self.step:
            self._save(background=False)
        trainer._wait_for_sampling()
        self._writer.wait()
        model_step = self._validation.take_best(self.step)
        if self._exports:
            for kind, target in folder.final_exports(integers).items():
                # Mending a finished run's export must keep the files that the user has put beside it.
                self._export(target, model_step, kind, replace=not folder.was_exported)
            is_over = self.step >= self.total_steps or self._validation.has_run_out_of_patience
            folder.mark_exported(self._planned if is_over else None, integers, model_step)
            trainer._explain_export()

    def _export(self, target: Path, step: int, integers: str = "none", replace: bool = True) -> None:
        self.trainer._export(target, integers, replace)
        with self._world.propagate_errors():
            if self.trainer.rank == 0:
                model_card.write(target, self._config, self.data, self._folder.metrics, step)

    def _check_reached(self, last: int | None) -> None:
        for name in ("profile", "record") if last else ():
            if any(span.start > (last or 0) for span in listed_steps(getattr(self._config, name))):
                raise SkyliftError(f"--{name} names a step beyond the run's {last}. Lower it.")

    def _memory_setting(self) -> str:
        """What a token budget that was found by running out of memory holds for."""
        return fingerprint([self.trainer._engine.mesh.layout, self.trainer._asked_memory, self.trainer._device.name()])

    @contextmanager
    def _restarting_on_oom(self) -> Iterator[None]:
        try:
            yield
        except RankOutOfMemory as error:
            self._folder.note_budget(self._memory_setting(), error.tokens)
            raise OutOfMemoryRestart(
                f"rank {self._world.rank} ran out of memory. The same command goes on from the last checkpoint, "
                f"with --micro-tokens {error.tokens}."
            ) from None
