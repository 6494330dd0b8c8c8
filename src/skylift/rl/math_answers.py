"""Comparing a reply with a mathematical answer. math-verify does that, once each is in a form that it reads."""

import logging
import re
from decimal import Decimal
from typing import Any

from skylift.rl.answers import CURRENCY, amount, tagged_answer

_DELIMITED = re.compile(r"\$.*\$|\\boxed|(?<!\\)\\[(\[]", re.DOTALL)
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{2,}|[\u3000-\u9fff]")
_EXPONENT = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}(?![\w]|\.\d)")
_MARKED_NUMBER = re.compile(r"####[ \t]*([-$\\]*\d[\d,./]*)[ \t]*$", re.MULTILINE)
# These words change a number's value, so they are not its unit.
_NO_UNIT = "hundred|thousand|[mb]illion|trillion|dozen|sin|cos|tan|log|sqrt|squared|cubed|factorial"
_WITH_UNIT = re.compile(rf"(?:[A-Z]{{3}} )?(-?[\d,.]*\d)(?: ?[元円]|(?: (?!(?:{_NO_UNIT})\b)[A-Za-z]{{3,}})*)\.?")
_DECIMALS = 6  # how many math-verify compares by default
_LONGEST_FORMULA = 200  # characters. LaTeX's parser takes seconds on a paragraph of prose.


def _parse(text: str) -> list[Any]:
    """math-verify's own time limits score a slow check as wrong, so they are off, and ours leaves the sample out."""
    from math_verify import parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return parse(text, parsing_timeout=None)


def _without_currency(text: str) -> str:
    text = re.sub(CURRENCY, "", text)
    return text.replace("$", "") if text.count("$") == 1 else text


def _spellings(text: str) -> list[str]:
    """5e-3 is a small number to a program and a multiple of e to LaTeX, so both readings are tried."""
    return list(dict.fromkeys([_EXPONENT.sub(lambda number: f"{Decimal(number[0]):f}", text), text]))


def _read_truth(truth: Any) -> list[Any]:
    if isinstance(truth, dict):
        return []
    if type(truth) in (int, float):
        return _parse(f"${Decimal(str(truth)):f}$")
    text = str(truth)
    # In a worked solution with a boxed answer, #### is a Markdown heading.
    text = _without_currency(text if "\\boxed" in text else text.rpartition("####")[2]).strip()
    if _DELIMITED.search(text) or re.search(r"(?i)\banswer(?: is|:)", text):
        return _parse(text) or _parse(f"${text}$")
    quantity = _WITH_UNIT.fullmatch(text)
    formulas = dict.fromkeys([*_spellings(" ".join(text.split())), *([quantity[1]] if quantity else [])])
    return [value for formula in formulas if formula for value in _parse(f"${formula}$")]


def _read_reply(reply: str) -> list[Any]:
    tagged = tagged_answer(reply)
    text = reply if tagged is None else tagged
    if "\\boxed" not in text and (marked := _MARKED_NUMBER.findall(text)):
        text = marked[-1]
    values = []
    for spelling in _spellings(_without_currency(text).strip()):
        # As prose, 2\pi would be read as 2. Tags hold a bare formula more often than not.
        is_bare = 0 < len(spelling) <= _LONGEST_FORMULA and not _DELIMITED.search(spelling)
        as_formula = f"${' '.join(spelling.removesuffix('.').split())}$"
        if is_bare and tagged is not None:
            formula = _parse(as_formula)
            is_read = any(not isinstance(value, str) for value in formula) and not _WORD.search(spelling)
            values += formula if is_read else [*formula, *_parse(spelling)]
        else:
            values += _parse(spelling) or (_parse(as_formula) if is_bare and " " not in spelling else [])
    return values


def is_right(reply: str, answers: list[Any]) -> bool | None:
    """Whether `reply` gives one of `answers`, or None if none of those can be read."""
    from math_verify import verify

    wanted = []
    for answer in answers:
        # Rounded to a fixed number of decimals, a small answer would equal zero.
        size = amount(str(answer))
        decimals = _DECIMALS + max(0, -size.adjusted() - 3) if size else _DECIMALS
        wanted += [(value, decimals) for value in _read_truth(answer)]
    if not wanted:
        return None
    given = _read_reply(reply)
    return any(verify(value, given, float_rounding=decimals, timeout_seconds=None) for value, decimals in wanted)
