"""The training loop."""

import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from skylift import devices
from skylift.config import Config
from skylift.console import say
from skylift.engine.schedule import learning_rate
from skylift.errors import Interrupted, SkyliftError
from skylift.options.rules import checked
from skylift.runs.metrics import Metrics
from skylift.runs.progress import Bar
from skylift.training.job import Job
from skylift.training.progress import remaining_steps

T = TypeVar("T")


def run(config: Config) -> Path:
    config = checked(config)
    device = devices.select(config.device)
    with _out_of_memory_explained(device):
        job = Job(config, device)
        with job.run.locked():
            job.run.check(job.config, job.planned_steps, job.contents)
            if job.run.is_finished(job.planned_steps):
                say("This run has already finished. Raise --steps or --epochs to train on.")
            else:
                job.start()
                _train(job)
                job.export()
    say(f"The model is in {job.run.model}")
    return job.run.model


def _train(job: Job) -> None:
    config, engine, progress = job.config, job.engine, job.progress
    assert config.lr is not None
    extras = {"reference_seconds": job.reference_seconds} if job.reference_seconds else {}
    with Metrics(job.run, progress.step) as metrics, Bar("step", job.steps, progress.step) as bar, _signals() as caught:
        began = time.perf_counter()
        for step in _one_ahead(map(engine.plan, remaining_steps(config, job.data, progress))):
            lr = learning_rate(progress.step + 1, job.steps, config.lr, config.optim)
            terms = engine.train(step, lr)
            values = dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True))  # the one wait
            seconds = time.perf_counter() - began
            progress.advance(len(step.samples), values["loss"], values["grad_norm"])
            bar.advance(step.tokens, seconds, f"loss {values['loss']:.4f}")
            last = progress.step == job.steps
            if config.eval_every and (last or progress.step % config.eval_every == 0):
                extras |= job.validate()
            if progress.skipped:
                extras["skipped_steps"] = progress.skipped
            counts = {"tokens": step.tokens, "computed_tokens": step.computed_tokens}
            metrics.write({"step": progress.step, **values, "lr": lr, "seconds": seconds, **counts, **extras})
            progress.check(config.optim.max_bad_steps, last)
            if last or caught or (config.checkpoint.every and progress.step % config.checkpoint.every == 0):
                job.save()
            if caught and not last:
                raise Interrupted(f"stopped and saved after step {progress.step}. The same command resumes.", caught[0])
            began, extras = time.perf_counter(), {}


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Make each item on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


@contextmanager
def _signals() -> Iterator[list[int]]:
    """Note the first Ctrl-C or SIGTERM, so that the loop can save. A second one acts at once."""
    caught: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        caught.append(number)
        restore()
        say("Stopping after this step. Repeat the signal to stop now, without saving.")

    if threading.current_thread() is threading.main_thread():
        previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        restore()


@contextmanager
def _out_of_memory_explained(device: devices.Device) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not device.is_out_of_memory(error):
            raise
        raise SkyliftError(
            f"out of memory on {device.name()}. Lower --micro-tokens, which does not change the result; "
            "or lower --max-length, or train an adapter with --lora.rank 16."
        ) from None
