"""An evaluation, read and tokenised before any weight is, and then taken as often as wanted."""

import math
from typing import Any, Protocol

import numpy as np

from skylift.config import DataConfig
from skylift.config.eval_tasks import EvalTask
from skylift.errors import SkyliftError
from skylift.evals import papers, programs
from skylift.evals.encoding import Encoder
from skylift.evals.eval_model import EvalModel, spread
from skylift.evals.perplexity import Perplexity
from skylift.evals.results import Answer, Results, accuracy
from skylift.evals.tasks import TASKS
from skylift.sampling.base import SamplingParams


class Benchmark(Protocol):
    name: str
    longest: int  # tokens
    writes: bool  # whether it needs a generator

    def take(self, examinee: EvalModel) -> Results: ...


def prepare(wanted: EvalTask, encoder: Encoder, options: DataConfig) -> Benchmark:
    return (Perplexity if wanted.name == "perplexity" else Questions)(wanted, encoder, options)


class Questions:
    def __init__(self, wanted: EvalTask, encoder: Encoder, options: DataConfig) -> None:
        self.name, self._wanted, self._task = wanted.name, wanted, TASKS[wanted.name]
        self.writes, (found, shots) = not self._task.choices, papers.read(wanted, options)
        self._asked = [(paper, index, x) for paper in found for index, x in enumerate(paper.questions)]
        self._settings: dict[str, Any] = {"task": wanted.name, "data": wanted.path, "shots": shots}
        self._settings |= {"limit": wanted.limit, "max_length": encoder.length}
        prompts = [paper.prefix + question.text for paper, _, question in self._asked]
        if self.writes:
            self._max_new = wanted.max_new_tokens or min(self._task.max_new, encoder.length // 2)
            self._settings["max_new_tokens"] = self._max_new
            self._prompts = encoder.prompts(prompts, self._max_new)
            self.longest = max(map(len, self._prompts)) + self._max_new
        else:
            self._spans = encoder.spans([(prompt, f" {choice}") for prompt in prompts for choice in self._task.choices])
            self.longest = max(span.size for span in self._spans)
        self._settings["prefixes"] = {paper.subject: paper.prefix for paper in found}

    def take(self, examinee: EvalModel) -> Results:
        answers = []
        marks = self._written(examinee) if self.writes else self._chosen(examinee)
        for (paper, index, question), mark in zip(self._asked, marks, strict=True):
            about = {"subject": paper.subject, "index": index} | ({"name": question.name} if question.name else {})
            answers.append(about | {"question": question.text, "expected": question.expected} | mark)
        return Results.of(self._settings, answers, accuracy)

    def _chosen(self, examinee: EvalModel) -> list[Answer]:
        choices, marks = self._task.choices, []
        table = np.reshape([score.logprob for score in examinee.score(self.name, self._spans)], (-1, len(choices)))
        for (_, _, question), logprobs in zip(self._asked, table.tolist(), strict=True):
            answer = None if any(map(math.isnan, logprobs)) else choices[int(np.argmax(logprobs))]
            by_choice = dict(zip(choices, logprobs, strict=True))
            marks.append({"logprobs": by_choice, "answer": answer, "correct": answer == question.expected})
        return marks

    def _written(self, examinee: EvalModel) -> list[Answer]:
        task, seconds = self._task, self._wanted.code_seconds
        written = examinee.write(self.name, self._prompts, self._max_new, SamplingParams(0.0, stop_texts=task.stops))
        pairs = [(question, text) for (_, _, question), (text, _) in zip(self._asked, written, strict=True)]
        if task.mark:
            marks = [task.mark(text, question.expected) for question, text in pairs]
        elif seconds:
            code = [f"{question.text}{text}\n{question.expected}\n" for question, text in pairs]
            faults = spread(examinee.world, lambda own: programs.faults(own, seconds), code)
            marks = [{"fault": fault, "correct": fault is None} for fault in faults]
        else:
            raise SkyliftError(f"{self.name} runs the code that the model writes. Allow that with --allow-code true.")
        return [{"completion": text, "stopped": ended} | x for (text, ended), x in zip(written, marks, strict=True)]
