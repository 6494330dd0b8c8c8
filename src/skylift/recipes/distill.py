"""Distillation: a divergence from a teacher, as a mean over the supervised tokens.

The answers are the data's, the student's own (on-policy distillation, as in GKD), or a mix.
"""

from __future__ import annotations

import math
import time
from dataclasses import replace
from itertools import chain
from typing import Any, Final

import skylift

OPTIONS = {"distill": ["distill"]}
VIEW: Final = "supervised"


def configure(config: skylift.Config) -> skylift.Config:
    options = config.distill
    if not options.teacher:
        raise skylift.SkyliftError("--method distill needs --distill.teacher: a model, or the URL of a server.")
    if config.loss:
        config.refuse_changed(["distill.divergence", "distill.beta"], "is for the built-in loss, which --loss replaces")
    if options.divergence != "jsd":
        config.refuse_changed(["distill.beta"], "needs --distill.divergence jsd")
    if not options.on_policy:
        config.refuse_changed(["distill.max_new_tokens"], "needs --distill.on-policy")
    if options.teacher_is_server:
        config.refuse_changed(["distill.temperature"], "needs a model as the teacher, since a server's is always 1")
    else:
        config.refuse_changed(["distill.tokenizer"], "needs a server as the teacher")
        if options.on_policy:
            config.refuse_changed(
                ["distill.top_k"], "makes a cache beforehand, and --distill.on-policy has new answers"
            )
    return config


def train(config: skylift.Config, rows: Any, loss: skylift.LossFunction | None, callbacks: list[Any]) -> None:
    options, data = config.distill, skylift.load_data(config, rows, view=VIEW)
    if data.kind == "prompts" and options.on_policy < 1:
        raise skylift.SkyliftError("the data has no answers. Let the student write all, with --distill.on-policy 1.")
    if data.kind == "prompts":
        data = skylift.load_data(config, rows, view="prompts")
    kinds = ["chats", "pairs", "labelled", *(["prompts"] if options.on_policy else ["documents", "captions"])]
    data.require(kinds, "on-policy distillation" if options.on_policy else "distill")
    student = skylift.Trainer(config, data)
    teacher = skylift.Teacher(student)
    objective: dict[str, Any] = {"loss": loss or teacher.loss, "teacher": teacher.in_step, "keep_together": False}
    objective["temperature"] = options.temperature

    def with_own_answers(samples: dict[int, skylift.Sample], seed: int) -> dict[int, skylift.Sample]:
        """The keys are positions in the data, which with the seed decide the randomness."""
        prompts = {key: skylift.Sample([sample[-1].prompt()]) for key, sample in samples.items()}

        def generate(sampler: skylift.Sampler) -> list[list[skylift.Episode]]:
            lengths: dict[str, Any] = {"max_new_tokens": options.max_new_tokens, "temperature": options.temperature}
            return sampler.gather(sampler.generate(prompts, seed=seed, **lengths))

        episodes = chain(*student.submit(generate, wait=True).result())
        return {
            x.group: skylift.Sample([replace(x.sample[0], metadata=prompts[x.group][0].metadata)]) for x in episodes
        }

    def evaluate(batch: list[skylift.Sample]) -> skylift.Metrics:
        """On the data's answers where it has any, since those stay the same from one validation to the next."""
        if data.kind == "prompts":
            batch = list(with_own_answers(dict(enumerate(batch)), seed=0).values())
        return student.evaluate(teacher.annotate(batch), **objective)

    with skylift.Run(
        config.output,
        student,
        data=data,
        state={"teacher": teacher.model} if teacher.model else {},
        validate=lambda: data.validation_metrics(evaluate),
        callbacks=callbacks,
        export=True,
    ) as run:
        if not run.is_finished:
            teacher.prepare(lambda: chain(data.remaining_batches(run.step), data.validation_batches()))
        for batch in run.batches(keep_together=False):
            samples = dict(enumerate(batch, data.position - len(batch)))
            if own := {key: x for key, x in samples.items() if is_on_policy(key, options.on_policy)}:
                began = time.perf_counter()
                batch = list((samples | with_own_answers(own, config.seed)).values())
                run.log({"rollout_seconds": time.perf_counter() - began})
            metrics = student.forward_backward(teacher.annotate(batch), **objective, normalize="tokens")
            run.log(metrics | student.optim_step(run.lr))


def is_on_policy(position: int, share: float) -> bool:
    """Spreads the student's own answers evenly over the stream of samples."""
    return math.floor((position + 1) * share) > math.floor(position * share)
