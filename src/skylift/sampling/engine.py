"""The generation engine. A step is: schedule, run the model, draw a token for each sample, and free what has ended."""

from itertools import groupby
from typing import Any

import numpy as np
import torch

from skylift.sampling import gumbel
from skylift.sampling.base import Job
from skylift.sampling.prompt_logprobs import score_prompt
from skylift.sampling.runner import ModelRunner
from skylift.sampling.scheduler import SampleState, Scheduler


class BatchingEngine:
    """An `Engine` with continuous batching: a job that is added joins those in flight at the next step."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, tokenizer: Any) -> None:
        self.runner, self._scheduler, self._tokenizer = runner, scheduler, tokenizer

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def add(self, job: Job) -> None:
        score_prompt(self.runner.packer, job)
        self._scheduler.add(job)

    def may_close(self, is_done: bool) -> bool:
        return is_done

    def step(self) -> None:
        scheduler, runner = self._scheduler, self.runner
        self._release()  # Jobs may have been cancelled.
        if not self.busy:
            return
        scheduler.preempt()
        groups, samples = scheduler.admit()
        runner.reserve(scheduler.needed())
        if samples:
            runner.prefill(groups)
            runner.start(samples)
            logits = torch.stack([sample.group.next_logits for sample in samples])
        else:
            logits = runner.decode(samples := scheduler.running)
        self._draw(logits, samples)
        self._release()

    def _draw(self, logits: torch.Tensor, samples: list[SampleState]) -> None:
        """Neighbours with the same parameters are drawn together."""
        for sampling, numbered in groupby(enumerate(samples), lambda pair: pair[1].group.job.sampling):
            rows, own = zip(*numbered, strict=True)
            completions, rngs = [x.completion for x in own], [x.rng for x in own]
            gumbel.extend(completions, logits[rows[0] : rows[-1] + 1], sampling, rngs, self._tokenizer)
            for sample in own:
                sample.group.job.on_token(sample.completion)

    def _release(self) -> None:
        if not (samples := self._scheduler.finished()):
            return
        self.runner.keep_completions(samples)
        for sample in samples:
            if sample.number < sample.group.job.request.routed and sample.group.prompt_routes is not None:
                sample.completion.routes = np.concatenate([sample.group.prompt_routes, *sample.routes])
        self._scheduler.release(samples)
        for job in (sample.group.job for sample in samples):
            job.unfinished -= 1
            if not job.unfinished:
                job.on_done()
