"""Whether the server's log-probs, or failing those its greedy text, are the model's.

To name the cause of a gap, the model is run again with each usual mistake made on purpose. The one that closes the gap
is the server's.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from skylift.tools.verify.answers import Answer
from skylift.tools.verify.finding import Finding
from skylift.tools.verify.reference import Reference

_USUAL_BASES = (1e3, 1e4, 1e5, 5e5, 1e6, 1e7)
_BASE_RANGE = 1e1, 1e9
_REFINEMENTS = 4  # each halves the range of the base's logarithm
_LINEAR_FACTORS = (2.0, 4.0)
_EXPLAINED = 0.5  # A mistake explains a gap if it leaves no more than this share of it.
_ROUNDING = 0.02  # nats a token, which half precision stays below
_SUSPICIOUS = 0.04  # From this gap on a cause is looked for, even within the tolerance.
_PENALISED = 0.01  # nats by which a greedy token may be below the server's own likeliest


def check(reference: Reference, answers: list[Answer], tolerance: float) -> Iterator[Finding]:
    gaps = [(answer, answer.gap(answer.table)) for answer in answers if answer.tokens]
    if not gaps:
        yield Finding("skipped", "log-probs", "the server gave no answer that can be compared")
        return
    worst = max(gap if math.isfinite(gap) else math.inf for _, gap in gaps)
    cause = None
    if worst > min(tolerance, _SUSPICIOUS):
        # The search runs the model many times, so it takes the shortest prompt that shows the gap clearly.
        clear = [(answer, gap) for answer, gap in gaps if not gap < worst / 3]
        cause = _rope_mistake(reference, *min(clear, key=lambda pair: len(pair[0].prompt)))
    # A wrong RoPE is a fault however small its gap is here, since it grows with the length.
    allowed, cause = (min(tolerance, _SUSPICIOUS), cause) if cause else (tolerance, _unexplained(answers))
    for answer, gap in gaps:
        what = "log-probs" if answer.top else "greedy text"
        text = f"{gap:.2g} nats a token from the model's, over {len(answer.tokens)} tokens"
        if not gap <= allowed:
            yield Finding("differs", f"{what}, {answer.name}", text, *cause)
        else:
            yield Finding("ok", f"{what}, {answer.name}", text)
    for answer in answers:
        pairs = zip(answer.tokens, answer.top, strict=False)
        if odd := [x for x, top in pairs if x in top and top[x] < max(top.values()) - _PENALISED]:
            text = f"at temperature 0 the server takes {reference.spell(odd[0])}, which is not its own likeliest token"
            fix = "Turn off its repetition penalty, which may be its own default or generation_config.json's."
            yield Finding("differs", f"greedy text, {answer.name}", text, "sampling settings", fix)


def _unexplained(answers: list[Answer]) -> tuple[str, str]:
    fix = (
        "The server may have a quantised copy, another checkpoint or the base model without the adapter, "
        "or may ignore a field of config.json. For a quantised copy, raise --tolerance."
    )
    if all(answer.reply.prompt_ids is None for answer in answers):
        fix += " It does not show its prompts, so those may differ too."
    return "weights", fix


def _rope_mistake(reference: Reference, answer: Answer, gap: float) -> tuple[str, str] | None:
    """The cause and the fix, if other RoPE parameters give the server's numbers."""
    own = reference.rope
    if not (own.get("rope_theta") and math.isfinite(gap)):
        return None

    def gap_with(parameters: dict[str, Any]) -> float:
        with reference.with_rope(parameters):
            return answer.gap(reference.logprobs(answer.prompt, answer.tokens))

    @cache
    def gap_at(base: float) -> float:
        return gap if base == own["rope_theta"] else gap_with(own | {"rope_theta": base})

    enough = min(_ROUNDING, gap / 4)
    base = _search(gap_at, sorted({*_USUAL_BASES, own["rope_theta"]}), enough)
    fix = f"Set rope_theta, or llama.cpp's --rope-freq-base, to {own['rope_theta']:,.0f}."
    found = [(gap_at(base), "RoPE base", f"a base of about {base:,.0f}", fix)]
    plain = {key: own[key] for key in ("rope_theta", "partial_rotary_factor") if key in own} | {"rope_type": "default"}
    scalings = {f"linear scaling by {x:g}": plain | {"rope_type": "linear", "factor": x} for x in _LINEAR_FACTORS}
    for name, parameters in ({"no scaling": plain} | scalings).items() if gap_at(base) > enough else ():
        if parameters != own:
            found.append((gap_with(parameters), "RoPE scaling", name, "Give it the RoPE fields of config.json."))
    left, cause, mistake, fix = min(found)
    explanation = f"The server's numbers are those of {mistake}, to within {left:.2g}."
    return (cause, f"{explanation} {fix}") if left <= gap * _EXPLAINED else None


def _search(gap_at: Callable[[float], float], bases: list[float], enough: float) -> float:
    """The base with the least gap: the best of `bases`, and then of what lies between it and its neighbours."""
    for base in bases:
        if gap_at(base) <= enough:
            return base
    for _ in range(_REFINEMENTS):
        at = bases.index(best := min(bases, key=gap_at))
        if gap_at(best) <= enough:
            break
        low, _, high = [_BASE_RANGE[0], *bases, _BASE_RANGE[1]][at : at + 3]
        bases = sorted({*bases, *(float(f"{math.sqrt(best * x):.2g}") for x in (low, high))})
    return min(bases, key=gap_at)
