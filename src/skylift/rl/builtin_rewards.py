"""The rewards that come with Skylift. They have the signature that a user's own has.

Their `completions` are the texts of the last turn, each from the mark on with which its prompt opened a thought.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from skylift.data.templates.thoughts import Thoughts
from skylift.rl import math_answers
from skylift.rl.answers import CURRENCY, accepted_answers, amount, untagged

Options = dict[str, Any]


def math(completions: list[str], ground_truth: list[Any], skylift_options: Options) -> list[float]:
    return _graded(math_answers.is_right, completions, ground_truth, skylift_options)


def exact(completions: list[str], ground_truth: list[Any], skylift_options: Options) -> list[float]:
    return _graded(_is_exact, completions, ground_truth, skylift_options)


def _graded(
    is_right: Callable[[str, list[Any]], bool | None], completions: list[str], truths: list[Any], options: Options
) -> list[float]:
    """`is_right` takes a reply and the answers that its row accepts, and gives None if it can read none of those."""
    thoughts, scores = Thoughts(**options["thoughts"]), []
    for completion, truth in zip(completions, truths, strict=True):
        if (verdict := is_right(thoughts.reply(completion), accepted_answers(truth, thoughts))) is None:
            raise ValueError(f"the row has no answer to compare with: {truth!r}")
        scores.append(float(verdict))
    return scores


def _is_exact(reply: str, answers: list[Any]) -> bool | None:
    return any(_is_same(_after_mark(untagged(reply)), answer) for answer in answers) if answers else None


def _after_mark(text: str) -> str:
    """GSM8K's solutions end in #### and the answer."""
    return text.rpartition("####")[2].strip()


def _is_same(text: str, answer: Any) -> bool:
    """Numbers and money are compared by value. Other text is not, even if it is all digits: 007 is not 7."""
    wanted = _after_mark(str(answer))
    if type(answer) in (int, float) or (re.search(rf"{CURRENCY}|\$", wanted) and amount(wanted) is not None):
        return amount(text) == amount(wanted)
    return text == wanted or (not isinstance(answer, str) and text == json.dumps(answer, ensure_ascii=False))


def format(completions: list[str], skylift_options: Options) -> list[float]:
    """A pattern may describe the whole turn, in the model's own marks or as <think>, or only what was sampled."""
    pattern, thoughts = re.compile(skylift_options["format"], re.DOTALL), Thoughts(**skylift_options["thoughts"])
    return [
        float(any(pattern.fullmatch(x.strip()) for x in (text, thoughts.with_think_tags(text), text[len(opened) :])))
        for text, opened in zip(completions, skylift_options["opened"], strict=True)
    ]


def length(skylift_options: Options) -> list[float]:
    return [1 - tokens / skylift_options["max_new_tokens"] for tokens in skylift_options["lengths"]]
