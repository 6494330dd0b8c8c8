"""A benchmark's files as papers: for each subject, its questions and the one prefix that they all follow."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from skylift.config import DataConfig
from skylift.config.eval_tasks import EvalTask
from skylift.console import warn
from skylift.errors import SkyliftError
from skylift.evals import layout, records
from skylift.evals.tasks import TASKS, Question

_THINK = " Let's think step by step.\n"


@dataclass(frozen=True)
class Paper:
    subject: str
    prefix: str
    questions: list[Question]


def read(wanted: EvalTask, options: DataConfig) -> tuple[list[Paper], int]:
    """The papers, and how many examples each prefix has."""
    task, homes = TASKS[wanted.name], {}
    questions: dict[str, list[Question]] = defaultdict(list)
    for file in layout.asked(wanted.path, task.splits):
        if not (found := _questions(wanted.name, file.path, options)):
            raise SkyliftError(f"{file.path} has no questions. Copy it again, or remove it.")
        for subject, question in found:
            questions[subject].append(question)
            homes[subject] = file
    shots = task.shots if wanted.shots is None else wanted.shots
    examples: dict[str, list[str]] = {subject: [] for subject in questions}
    headings = {subject: task.heading(subject) for subject in questions}
    for file in dict.fromkeys(homes.values()) if shots else ():
        if wanted.name == "bbh":
            headings[file.subject], examples[file.subject] = _chains_of_thought(file, options)
        for path in layout.examples_for(file, task.examples, task.by_subject) if task.examples else ():
            for subject, x in _questions(wanted.name, path, options, None if task.by_subject else shots):
                if homes.get(subject) == file:
                    examples[subject].append(x.text + x.worked)
    source = f"the {task.examples} split" if task.examples else "cot-prompts/"
    if shots and wanted.shots is None and not any(examples.values()):
        warn(f"{wanted.name} is run without its usual {shots} examples: {source} does not lie beside {wanted.path}.")
        shots = 0
    papers = []
    for subject, own in sorted(questions.items()):
        if (count := len(examples[subject])) < shots:
            raise SkyliftError(
                f"{homes[subject].path}: {source} beside it has {count} examples for {subject}, and {shots} are "
                "wanted. Add them, or ask for fewer shots."
            )
        cue = _THINK if wanted.name == "bbh" and shots else ""
        prefix = headings[subject] + "".join(f"{example}\n\n" for example in examples[subject][:shots])
        papers.append(Paper(subject, prefix, [replace(x, text=x.text + cue) for x in own[: wanted.limit]]))
    return papers, shots


def _questions(name: str, path: Path, options: DataConfig, most: int | None = None) -> list[tuple[str, Question]]:
    task, of_file = TASKS[name], layout.described(path).subject

    def subject(record: records.Record) -> str:
        return record.text("subject") if task.choices and record.fields.get("subject") else of_file

    found = islice(records.read(path, options, task.columns), most)
    return [(subject(record) if task.by_subject else name, task.read(record)) for record in found]


def _chains_of_thought(file: layout.File, options: DataConfig) -> tuple[str, list[str]]:
    """The heading and examples in BBH's `cot-prompts/SUBJECT.txt`, which opens with a canary and a rule."""
    for folder in file.path.absolute().parents[:2]:
        if (path := folder / "cot-prompts" / f"{file.subject}.txt").is_file():
            whole = records.Record(str(path), {"text": records.whole_text(path, options)}).text("text")
            heading, *examples = whole.split("\n-----\n", 1)[-1].strip().split("\n\nQ: ")
            return f"{heading}\n\n", [f"Q: {example}" for example in examples]
    return "", []
