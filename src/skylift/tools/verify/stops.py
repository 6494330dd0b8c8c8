"""Whether the server stops where the model ends its turn, and nowhere else."""

from collections.abc import Iterator

from skylift.openai_client import Refused
from skylift.tools.verify.answers import NEAR_TIE, Answer
from skylift.tools.verify.client import Server
from skylift.tools.verify.finding import Finding
from skylift.tools.verify.probes import Probe
from skylift.tools.verify.reference import Reference

_CAUSE = "end token"
_FORCED_TOKENS = 3


def check(reference: Reference, server: Server, probe: Probe, answers: list[Answer], agrees: bool) -> Iterator[Finding]:
    """`agrees` is whether the server's log-probs are the model's. If not, its answers may rightly end elsewhere."""
    ends = " and ".join(map(reference.spell, reference.turn_ends))
    fix = f"Make {ends} the server's end token: eos_token_id in generation_config.json, or in the GGUF's metadata."
    declared, allowed = server.properties.get("eos_token"), {reference.decode([x]) for x in reference.stop_ids}
    if declared and declared not in allowed:
        yield Finding("differs", "stop, as declared", f"the server has {declared!r}, and training {ends}", _CAUSE, fix)
    for token in reference.turn_ends:
        subject, stops = f"stop at {reference.spell(token)}", _stops_at(reference, server, probe, token)
        if stops is None:
            yield Finding("skipped", subject, "the server does not apply logit_bias, by which that token is forced")
        elif stops:
            yield Finding("ok", subject, "the server stops there")
        else:
            yield Finding("differs", subject, "the server goes on after it", _CAUSE, fix)
    faults = [(answer.name, fault) for answer in answers if (fault := _fault(reference, answer, agrees))]
    for name, fault in faults:
        yield Finding("differs", f"stop, {name}", fault, _CAUSE, fix)
    if answers and not faults:
        ended = sum(answer.reply.stopped for answer in answers)
        yield Finding("ok", "stop, in answers", f"{ended} of {len(answers)} ended, none early or late")


def _stops_at(reference: Reference, server: Server, probe: Probe, token: int) -> bool | None:
    """None if the token cannot be forced."""
    try:
        reply = server.ask(probe, _FORCED_TOKENS, forced=token)
    except Refused:
        return None
    if reply.stopped and (reply.completion_count or len(reply.tokens)) <= 1:
        return True
    if reply.tokens:
        return False if reference.id_of(reply.tokens[0]) == token else None
    # A server shows a special token as its text, or not at all.
    return False if not reply.stopped and not reply.text.replace(reference.decode([token]), "") else None


def _fault(reference: Reference, answer: Answer, agrees: bool) -> str | None:
    tokens, table, reply = answer.tokens, answer.table, answer.reply
    passed = tokens[:-1] if reply.stopped else tokens
    if ends := [token for token in passed if token in reference.turn_ends]:
        return f"the server goes on after {reference.spell(ends[0])}"
    if not reply.tokens:  # Its text leaves special tokens out, so a missed one shows as an unlikely next token.
        for likeliest, regret in zip(table.argmax(axis=1).tolist(), answer.regrets(table), strict=False):
            if regret > NEAR_TIE:
                is_end = likeliest in reference.turn_ends
                return f"the server goes on where the model gives {reference.spell(likeliest)}" if is_end else None
    if not (reply.stopped and answer.is_whole) or (tokens and tokens[-1] in reference.stop_ids):
        return None
    if reply.tokens and len(tokens) == reply.completion_count:  # so the token that stopped it is among them
        return f"the server stops at {reference.spell(tokens[-1])}, which ends no turn"
    if agrees and table[-1].max() - table[-1, list(reference.stop_ids)].max(initial=-1e9) > NEAR_TIE:
        return f"the server stops where the model goes on with {reference.spell(int(table[-1].argmax()))}"
    return None
