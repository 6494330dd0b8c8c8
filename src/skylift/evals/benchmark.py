"""Benchmarks. Each is read and tokenised before any weight is loaded, and can then be evaluated any number of times."""

import math
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from skylift.config import DataConfig
from skylift.config.eval_tasks import EvalTask
from skylift.data.templates.thoughts import Thoughts
from skylift.errors import SkyliftError
from skylift.evals.encoding import Encoder
from skylift.evals.eval_model import EvalModel, map_over_ranks
from skylift.evals.perplexity import Perplexity
from skylift.evals.programs import run_programs
from skylift.evals.results import Answer, Results, accuracy
from skylift.evals.subjects import read_subjects
from skylift.evals.tasks import TASKS
from skylift.sampling.base import SamplingParams


class Benchmark(Protocol):
    name: str
    longest: int  # The tokens in its longest sequence.
    generates: bool  # Whether the model must generate text, and so needs a sampler.

    def evaluate(self, model: EvalModel) -> Results: ...


def load_benchmark(spec: EvalTask, encoder: Encoder, options: DataConfig) -> Benchmark:
    return (Perplexity if spec.name == "perplexity" else QuestionBenchmark)(spec, encoder, options)


class QuestionBenchmark:
    """A few-shot benchmark, either multiple choice by log-likelihood or free generation."""

    def __init__(self, spec: EvalTask, encoder: Encoder, options: DataConfig) -> None:
        self.name, self._task, self._code_seconds = spec.name, TASKS[spec.name], spec.code_seconds
        self.generates = not self._task.choices
        self._subjects, shots = read_subjects(spec, options)
        self._questions = [question for subject in self._subjects for question in subject.questions]
        self._settings: dict[str, Any] = {"task": spec.name, "data": spec.path, "shots": shots}
        self._settings |= {"limit": spec.limit, "max_length": encoder.length}
        prompts = [subject.prefix + question.text for subject in self._subjects for question in subject.questions]
        if self.generates:
            max_new = spec.max_new_tokens or min(self._task.max_new, encoder.length // 2)
            self._settings["max_new_tokens"] = max_new
            self._prompts = encoder.prompts(prompts, max_new)
            self.longest = max(map(len, self._prompts)) + max_new
        else:
            self._spans = encoder.spans([(prompt, f" {choice}") for prompt in prompts for choice in self._task.choices])
            self.longest = max(span.size for span in self._spans)
        self._settings["prefixes"] = {subject.name: subject.prefix for subject in self._subjects}

    def evaluate(self, model: EvalModel) -> Results:
        answers, grades = [], iter(self._grade_completions(model) if self.generates else self._grade_choices(model))
        for subject in self._subjects:
            for index, question in enumerate(subject.questions):
                ids = {"subject": subject.name, "index": index} | ({"name": question.name} if question.name else {})
                answers.append(ids | {"question": question.text, "expected": question.expected} | next(grades))
        return Results.of(self._settings, answers, accuracy)

    def _grade_choices(self, model: EvalModel) -> list[Answer]:
        choices, grades = self._task.choices, []
        table = np.reshape([score.logprob for score in model.score(self.name, self._spans)], (-1, len(choices)))
        for question, logprobs in zip(self._questions, table.tolist(), strict=True):
            answer = None if any(map(math.isnan, logprobs)) else choices[int(np.argmax(logprobs))]
            by_choice = dict(zip(choices, logprobs, strict=True))
            grades.append({"logprobs": by_choice, "answer": answer, "correct": answer == question.expected})
        return grades

    def _grade_completions(self, model: EvalModel) -> list[Answer]:
        task, seconds, greedy = self._task, self._code_seconds, SamplingParams(0.0, stop_texts=self._task.stops)
        thoughts = Thoughts.of(model.tokenizer) if task.grade else Thoughts()
        model = replace(model, thought_ids=frozenset(thoughts.token_ids(model.tokenizer)))
        completions = model.generate(self.name, self._prompts, self._settings["max_new_tokens"], greedy)
        pairs = [(question, text) for question, (text, _) in zip(self._questions, completions, strict=True)]
        if task.grade:
            grades = [task.grade(text, question.expected, thoughts) for question, text in pairs]
        elif seconds:
            programs = [f"{question.text}{text}\n{question.expected}\n" for question, text in pairs]
            errors = map_over_ranks(model.world, lambda own: run_programs(own, seconds), programs)
            grades = [{"fault": error, "correct": error is None} for error in errors]
        else:
            raise SkyliftError(f"{self.name} runs the code that the model writes. Allow that with --allow-code true.")
        return [{"completion": text, "stopped": end} | x for (text, end), x in zip(completions, grades, strict=True)]
