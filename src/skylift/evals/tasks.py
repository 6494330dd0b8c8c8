"""The built-in tasks: how a record becomes a question, and how an answer is graded. The prompts are lm-eval's."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any

from skylift.data.templates.thoughts import Thoughts
from skylift.evals.chinese_subjects import CEVAL, CMMLU
from skylift.evals.records import MMLU_COLUMNS, Record
from skylift.rl.answers import untagged

_LETTERS = ("A", "B", "C", "D")
_YES_NO = {"false": "no", "no": "no", "0": "no", "true": "yes", "yes": "yes", "1": "yes"}
_END_OF_FUNCTION = ("\nclass", "\ndef", "\n#", "\nif", "\nprint")
_NUMBER = r"-?\d[\d,]*(?:\.\d+)?"
_ANY_MODEL = Thoughts()


@dataclass(frozen=True)
class Question:
    text: str
    expected: str  # The right choice or final answer. For code, it is the tests.
    solution: str = ""  # What follows `text` when the question is a few-shot example.
    name: str = ""  # Its id in the benchmark, if it has one.


@dataclass(frozen=True)
class Task:
    parse: Callable[[Record], Question]
    columns: tuple[str, ...]
    splits: tuple[str, ...]  # The splits to evaluate on, in order of preference.
    fewshot_split: str | None = None
    shots: int = 0
    by_subject: bool = False
    heading: Callable[[str], str] = lambda subject: ""
    # The model either ranks `choices` by log-likelihood, or generates a completion for `grade`, which
    # takes that, the expected answer and the model's `Thoughts`.
    choices: tuple[str, ...] = ()
    grade: Callable[..., dict[str, Any]] | None = None
    stops: tuple[str, ...] = ()
    max_new: int = 0


def _label(record: Record, labels: dict[str, str], allowed: str) -> str:
    given = next((x for name in ("answer", "label") if (x := record.fields.get(name)) is not None), "")
    if (label := str(given).strip().lower()) in ("", "-1"):
        raise record.error("the question has no answer. If this split's are withheld, give the validation split.")
    if label not in labels:
        raise record.error(f"the answer is {str(given)[:40]!r}. Make it {allowed}.")
    return labels[label]


def _four_choices(cue: str, record: Record) -> Question:
    labels = {letter.lower(): letter for letter in _LETTERS}
    if (listed := record.fields.get("choices")) is not None:  # The Hub's MMLU numbers its choices from 0.
        if not isinstance(listed, list) or len(listed) != len(_LETTERS):
            raise record.error("its choices are not a list of four. Make them one.")
        record = replace(record, fields=record.fields | dict(zip(labels, listed, strict=True)))
        labels |= {str(index): letter for index, letter in enumerate(_LETTERS)}
    lines = [record.text("question").strip(), *(f"{x}. {record.text(x.lower(), blank=True)}" for x in _LETTERS), cue]
    answer = _label(record, labels, "A, B, C or D")
    return Question("\n".join(lines), answer, f" {answer}")


def _boolq(record: Record) -> Question:
    text = f"{record.text('passage')}\nQuestion: {record.text('question')}?\nAnswer:"
    answer = _label(record, _YES_NO, "true or false")
    return Question(text, answer, f" {answer}")


def _gsm8k(record: Record) -> Question:
    text, solution = f"Question: {record.text('question')}\nAnswer:", record.text("answer")
    if not re.fullmatch(_NUMBER, final := solution.rpartition("####")[2].strip()):
        raise record.error("its answer does not end in a number. End it as in `#### 72`.")
    return Question(text, final, f" {solution}")


def _grade_number(completion: str, expected: str, thoughts: Thoughts = _ANY_MODEL) -> dict[str, Any]:
    """The answer is the number after ####, or else the last number. Only the former counts as `strict`."""
    reply = untagged(thoughts.reply(completion))
    marked = re.findall(f"#### ({_NUMBER})", reply)
    answer = next(iter(marked or reversed(re.findall(_NUMBER, reply))), None)
    correct = answer is not None and Decimal(answer.replace(",", "")) == Decimal(expected.replace(",", ""))
    return {"answer": answer, "correct": correct, "strict": correct and bool(marked)}


def _bbh(record: Record) -> Question:
    return Question(f"Q: {record.text('input')}\nA:", record.text("target").strip())


def _grade_conclusion(completion: str, expected: str, thoughts: Thoughts = _ANY_MODEL) -> dict[str, Any]:
    """The answer is what follows "the answer is", or else the whole reply."""
    reply = untagged(thoughts.reply(completion))
    concluded = re.search("the answer is (.*)", reply)
    answer = (concluded[1] if concluded else reply).strip().removesuffix(".")
    return {"answer": answer, "correct": answer == expected.removesuffix(".")}


def _humaneval(record: Record) -> Question:
    tests = f"{record.text('test')}\ncheck({record.text('entry_point')})"
    return Question(record.text("prompt"), tests, name=str(record.fields.get("task_id") or ""))


def _mmlu_style(cue: str, split: str, template: str, names: dict[str, str]) -> Task:
    def heading(subject: str) -> str:
        return template.format(names.get(subject, subject.replace("_", " "))) + "\n\n"

    return Task(partial(_four_choices, cue), MMLU_COLUMNS, (split,), "dev", 5, True, heading, _LETTERS)


TASKS = {
    "mmlu": _mmlu_style("Answer:", "test", "The following are multiple choice questions (with answers) about {}.", {}),
    "ceval": _mmlu_style("答案：", "val", "以下是中国关于{}的单项选择题，请选出其中的正确答案。", CEVAL),
    "cmmlu": _mmlu_style("答案：", "test", "以下是关于{}的单项选择题，请直接给出正确答案的选项。", CMMLU),
    "boolq": Task(_boolq, ("passage", "question", "answer"), ("val", "dev"), "train", choices=("no", "yes")),
    "gsm8k": Task(
        _gsm8k, ("question", "answer"), ("test",), "train", 5, grade=_grade_number, stops=("Question:",), max_new=256
    ),
    "bbh": Task(
        _bbh, ("input", "target"), ("test",), None, 3, True, grade=_grade_conclusion, stops=("\n\n", "Q:"), max_new=1024
    ),
    "humaneval": Task(_humaneval, ("prompt", "test", "entry_point"), ("test",), stops=_END_OF_FUNCTION, max_new=1024),
}
