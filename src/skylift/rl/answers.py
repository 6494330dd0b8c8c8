"""Finding the final answer in a reply, and the answers that a row's ground truth accepts."""

import json
import math
import re
from decimal import Decimal
from typing import Any

from skylift.data.templates.thoughts import Thoughts

# R1's prompt asks for the first pair. GLM's vision models write the second, and OpenThoughts has the third.
_ANSWER_TAGS = (
    ("<answer>", "</answer>"),
    ("<|begin_of_box|>", "<|end_of_box|>"),
    ("<|begin_of_solution|>", "<|end_of_solution|>"),
)
# Where a truth that is an object keeps its answers: veRL's search tasks, TriviaQA and SQuAD.
_ANSWER_KEYS = ("ground_truth", "target", "answer", "answers", "value", "aliases", "text")
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_LIST_AS_TEXT = re.compile(rf"\[\s*(?:(?:{_QUOTED})\s*(?:,\s*)?)+\]")
_NUMBER = r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
CURRENCY = r"\\\$|[€£¥￥₹₩₽]"  # A bare dollar sign is not here, since it may also delimit LaTeX.


def tagged_answer(reply: str) -> str | None:
    """What the last answer tags hold. One tag is enough, since the prompt or a stop text may have the other."""
    answer = None
    for opening, closing in _ANSWER_TAGS:
        text = reply if answer is None else answer
        if opening in text or closing in text:
            closed = text.rpartition(closing)[0] if closing in text else text
            answer = closed.rpartition(opening)[2].strip()
    return answer


def untagged(reply: str) -> str:
    """What the answer tags hold, or else the whole reply."""
    return reply if (answer := tagged_answer(reply)) is None else answer


def accepted_answers(truth: Any, thoughts: Thoughts) -> list[Any]:
    """The texts, numbers and objects of which a right answer is any one. A worked solution loses its thought."""
    if truth is None or (isinstance(truth, float) and not math.isfinite(truth)):
        return []
    if isinstance(truth, list):
        answers = [answer for item in truth for answer in accepted_answers(item, thoughts)]
        is_tuple = len(truth) > 1 and all(type(item) in (int, float) for item in truth)  # or a point, or an interval
        return [*answers, str(truth)] if is_tuple else answers
    if isinstance(truth, dict):
        return accepted_answers([truth.get(key) for key in _ANSWER_KEYS], thoughts) or [truth]
    if not isinstance(truth, str):
        return [truth]
    text = untagged(thoughts.reply(truth) or truth.strip())
    return [*_listed(text), text]


def _listed(text: str) -> list[str]:
    """The items of a list that was saved as text, by JSON, Python or numpy. [1, 2] is not one: it is an interval."""
    if re.fullmatch(rf"\[\s*{_NUMBER}\s*\]", text) and "," not in text:
        return [text[1:-1].strip()]
    if not _LIST_AS_TEXT.fullmatch(text):
        return []
    # Only these escapes are undone, because LaTeX such as \frac is often saved with a single backslash.
    escape = r"""\\([\\"'/])|(?:\\u[0-9a-fA-F]{4})+"""
    items = (item[1:-1] for item in re.findall(_QUOTED, text))
    return [re.sub(escape, lambda found: found[1] or json.loads(f'"{found[0]}"'), item).strip() for item in items]


def amount(text: str) -> Decimal | None:
    """The value of a text that is one number, with or without a currency sign and separators of thousands."""
    bare = re.sub(rf"\s*(?:{CURRENCY}|\$)\s*|\\!", "", text.strip()).replace("{,}", ",")
    return Decimal(bare.replace(",", "")) if re.fullmatch(_NUMBER, bare) else None
