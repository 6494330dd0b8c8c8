"""The rewards that come with Skylift. They have the signature that a user's own has."""

import logging
import re
from typing import Any


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _final(text: Any) -> str:
    """What follows a thought, and GSM8K's mark for the answer."""
    return str(text).rpartition("</think>")[2].rpartition("####")[2].strip()


def math(completions: list[Any], ground_truth: list[Any]) -> list[float]:
    """math-verify's own time limits score a slow check as wrong, so they are off, and ours leaves the sample out."""
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    scores = []
    for completion, truth in zip(completions, ground_truth, strict=True):
        text = _final(truth)
        wanted = parse(text if "$" in text or "\\boxed" in text else f"${text}$", parsing_timeout=None)
        if truth is None or not wanted:
            raise ValueError(f"the row has no answer to compare with: {truth!r}")
        given = parse(_text(completion).rpartition("</think>")[2], parsing_timeout=None)
        scores.append(float(verify(wanted, given, timeout_seconds=None)))
    return scores


def exact(completions: list[Any], ground_truth: list[Any]) -> list[float]:
    if None in ground_truth:
        raise ValueError("the row has no answer to compare with")
    return [float(_final(_text(x)) == _final(truth)) for x, truth in zip(completions, ground_truth, strict=True)]


def format(completions: list[Any], skylift_options: dict[str, Any]) -> list[float]:
    return [float(bool(re.fullmatch(skylift_options["format"], _text(x).strip(), re.DOTALL))) for x in completions]


def length(completion_ids: list[list[int]], skylift_options: dict[str, Any]) -> list[float]:
    return [1 - len(ids) / skylift_options["max_new_tokens"] for ids in completion_ids]
