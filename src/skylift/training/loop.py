"""The training loop."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from skylift import devices
from skylift.checkpoint.checkpoints import CheckpointWriter
from skylift.config import RL_METHODS, Config
from skylift.config.rules import checked
from skylift.console import say
from skylift.distributed import env, signals
from skylift.distributed.join import process_group
from skylift.errors import Interrupted
from skylift.files import step_name
from skylift.monitoring.metrics import Metrics
from skylift.monitoring.progress_bar import ProgressBar
from skylift.optim.lr_schedule import learning_rate
from skylift.training import state
from skylift.training.diffusion_job import DiffusionJob
from skylift.training.evaluation import DuringTraining
from skylift.training.job import Job
from skylift.training.language_job import LanguageJob
from skylift.training.rl_job import RlJob
from skylift.training.watch import Watch

_STOPPING = "Stopping after this step. Repeat the signal to stop now, without saving."


def run(config: Config) -> Path:
    config, here = checked(config), env.current()
    device = devices.select(config.device, here.device_index)
    with (
        _deterministic(device) if config.deterministic else nullcontext(),
        process_group(here, device.backend, config.parallel.timeout) as world,
        device.explaining_out_of_memory(_kind(config).to_save_memory),
    ):
        with world.propagate_errors():
            job = _kind(config)(config, device, world, here)
            tasks = DuringTraining(job) if config.eval_tasks else None
        with job.run.locked(), job.shrinking(), ExitStack() as stack:
            job.run.check(job.config, job.planned_steps, job.contents)
            if job.run.is_finished(job.planned_steps, config.quant.export):
                say("This run has already finished. Raise --steps or --epochs to train on.")
            else:
                job.start(stack)
                if tasks:
                    tasks.check_room()
                _train(job, tasks)
                job.export(job.run.model)
                if config.quant.export != "none":
                    job.export(job.run.quantised(config.quant.export), config.quant.export)
                job.run.mark_exported(job.planned_steps)
                job.explain_export()
        say(f"The model is in {job.run.model}")
    return job.run.model


def _kind(config: Config) -> Any:
    if config.method == "diffusion":
        return DiffusionJob
    return RlJob if config.method in RL_METHODS else LanguageJob


def _train(job: Job, tasks: DuringTraining | None) -> None:
    config, progress = job.config, job.progress
    assert config.lr is not None
    extras = {"reference_seconds": job.reference_seconds} if job.reference_seconds else {}
    shown = "reward" if config.method in RL_METHODS else "loss"
    with (
        Metrics(job.run, progress.step, config, job.world.rank == 0) as metrics,
        ProgressBar("step", job.steps, progress.step) as bar,
        signals.catch_stop_signals(patient=job.world.size > 1, message=_STOPPING) as caught,
        CheckpointWriter(job.run.checkpoints, job.run.storage, config.checkpoint.keep) as saver,
        Watch(job) as watch,
        closing(job.upcoming()) as upcoming,  # type: ignore[type-var]
    ):
        began = time.perf_counter()
        while progress.step < job.steps:
            lr = learning_rate(progress.step + 1, job.steps, config.lr, config.optim)
            with watch.observing(progress.step + 1):
                with watch.timing("wait"):
                    step = next(upcoming)
                taken = job.take(step, lr, caught, alarm=saver.has_failed)
                seconds = time.perf_counter() - began
            values, stop = taken.values, taken.signal
            if taken.alarm:
                saver.wait()
            progress.advance(taken.samples, values["loss"], values["grad_norm"], falls=shown == "loss")
            bar.advance(values["tokens"], seconds, f"{shown} {values[shown]:.4f}")
            last = progress.step == job.steps
            if config.eval_every and (last or progress.step % config.eval_every == 0):
                with watch.timing("validation"):
                    extras |= job.validate() if config.eval_data or config.data.validation else {}
                    extras |= tasks.run() if tasks else {}
            if progress.skipped:
                extras["skipped_steps"] = progress.skipped
            metrics.write({"step": progress.step, **values, "lr": lr, "seconds": seconds, **extras})
            progress.check(config.optim.max_bad_steps, last)
            with watch.timing("save"):
                _save(job, saver, ending=bool(last or stop))
            watch.note(progress.step, values["computed_tokens"])
            if last or stop:
                job.settle()
            if stop and not last:
                raise Interrupted(f"stopped and saved after step {progress.step}. The same command resumes.", stop)
            began, extras = time.perf_counter(), {}


def _save(job: Job, saver: CheckpointWriter, ending: bool) -> None:
    saving, step = job.config.checkpoint, job.progress.step
    if saving.export_every and step % saving.export_every == 0:  # first, or a kill could skip it
        job.export(job.run.exports / step_name(step))
    if ending or (saving.every and step % saving.every == 0):
        saver.save(state.pieces(job.engines), asdict(job.progress), saving.background and not ending)


@contextmanager
def _deterministic(device: devices.Device) -> Iterator[None]:
    for name, value in device.deterministic_variables.items():
        os.environ.setdefault(name, value)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
