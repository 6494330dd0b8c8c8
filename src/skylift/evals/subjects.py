"""Reading a benchmark's files into subjects, each with its questions and the few-shot prefix that they all share."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from skylift.config import DataConfig
from skylift.config.eval_tasks import EvalTask
from skylift.console import warn
from skylift.errors import SkyliftError
from skylift.evals import records, splits
from skylift.evals.tasks import TASKS, Question


class Subject(NamedTuple):
    name: str
    prefix: str
    questions: list[Question]


def read_subjects(spec: EvalTask, options: DataConfig) -> tuple[list[Subject], int]:
    """Return the subjects, and the number of few-shot examples in each prefix."""
    task, files = TASKS[spec.name], {}
    questions: dict[str, list[Question]] = defaultdict(list)
    for file in splits.question_files(spec.path, task.splits):
        if not (found := _read_questions(spec.name, file.path, options)):
            raise SkyliftError(f"{file.path} has no questions. Copy it again, or remove it.")
        for subject, question in found:
            questions[subject].append(question)
            files[subject] = file
    shots = task.shots if spec.shots is None else spec.shots
    examples: dict[str, list[str]] = {subject: [] for subject in questions}
    headings = {subject: task.heading(subject) for subject in questions}
    for file in dict.fromkeys(files.values()) if shots else ():
        if spec.name == "bbh":
            headings[file.subject], examples[file.subject] = _chains_of_thought(file, options)
        for path in splits.fewshot_files(file, task.fewshot_split, task.by_subject) if task.fewshot_split else ():
            for subject, example in _read_questions(spec.name, path, options, None if task.by_subject else shots):
                if files.get(subject) == file:
                    examples[subject].append(example.text + example.solution)
    source = f"the {task.fewshot_split} split" if task.fewshot_split else "cot-prompts/"
    if shots and spec.shots is None and not any(examples.values()):
        warn(f"{spec.name} is run without its usual {shots} examples: {source} does not lie beside {spec.path}.")
        shots = 0
    subjects, cue = [], " Let's think step by step.\n" if spec.name == "bbh" and shots else ""
    for subject, own in sorted(questions.items()):
        if (count := len(examples[subject])) < shots:
            raise SkyliftError(
                f"{files[subject].path}: {source} beside it has {count} examples for {subject}, and {shots} are "
                "wanted. Add them, or ask for fewer shots."
            )
        prefix = headings[subject] + "".join(f"{example}\n\n" for example in examples[subject][:shots])
        subjects.append(Subject(subject, prefix, [replace(x, text=x.text + cue) for x in own[: spec.limit]]))
    return subjects, shots


def _read_questions(name: str, path: Path, options: DataConfig, limit: int | None = None) -> list[tuple[str, Question]]:
    """Return each question with its subject, which is the row's own if it names one and otherwise the file's."""
    task, questions = TASKS[name], []
    default = splits.parse_path(path).subject if task.by_subject else name
    for record in islice(records.read(path, options, task.columns), limit):
        has_subject = task.by_subject and task.choices and record.fields.get("subject")
        questions.append((record.text("subject") if has_subject else default, task.parse(record)))
    return questions


def _chains_of_thought(file: splits.SplitFile, options: DataConfig) -> tuple[str, list[str]]:
    """Return the heading and the examples in BBH's `cot-prompts/SUBJECT.txt`, without the canary that opens it."""
    for folder in file.path.absolute().parents[:2]:
        if (path := folder / "cot-prompts" / f"{file.subject}.txt").is_file():
            content = records.Record(str(path), {"text": records.read_text(path, options)}).text("text")
            heading, *examples = content.split("\n-----\n", 1)[-1].strip().split("\n\nQ: ")
            return f"{heading}\n\n", [f"Q: {example}" for example in examples]
    return "", []
