"""Whether the server turns a request into the tokens that training does, and if not, which step is to blame."""

import os
import re

from skylift.openai_client import Refused
from skylift.tools.verify.client import Reply
from skylift.tools.verify.finding import Finding
from skylift.tools.verify.probes import Probe
from skylift.tools.verify.reference import Reference

_TEMPLATE_FIX = (
    "Give the server the model's chat_template.jinja: llama.cpp's --chat-template-file, or vLLM's --chat-template. "
    "For Ollama, write it as the Modelfile's TEMPLATE."
)
_TOKENIZER_FIX = "Convert or serve the model with its own tokenizer files."
_CONTEXT_FIX = "Raise the server's context size, or lower --long-prompt."
_LONG = 100  # tokens: more than a default system prompt, and less than any server's context
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]{2,8} \d{4}|[A-Z][a-z]{2,8} \d\d?, \d{4}")
_BEFORE, _AFTER = 20, 50  # characters to show around the first difference


def check(reference: Reference, probe: Probe, ours: list[int], reply: Reply) -> Finding:
    subject, theirs = f"prompt, {probe.name}", reply.prompt_ids
    if theirs == ours:
        return Finding("ok", subject, f"the same {len(ours):,} tokens")
    if theirs is None:
        return _by_count(subject, probe, len(ours), reply.prompt_count)
    if any(reference.id_of(token) is None for token in theirs):
        return Finding("differs", subject, "the server has ids that this model lacks", "tokenizer", _TOKENIZER_FIX)
    start = reference.tokenizer.bos_token_id
    if theirs == [start, *ours] or ours == [start, *theirs]:
        text = f"the server {'adds' if len(theirs) > len(ours) else 'leaves out'} {reference.spell(start)} at the start"
        return Finding("differs", subject, text, "begin-of-text token", "Set add_bos_token as the tokenizer has it.")
    trained, served = reference.decode(ours), reference.decode(theirs)
    if served != trained and reply.prompt_text != trained:
        if _DATE.sub("", served) == _DATE.sub("", trained):
            return Finding("note", subject, f"only the date differs: {_text_difference(trained, served)}")
        if _is_cut(ours, theirs):
            text = f"the server keeps {len(theirs):,} of {len(ours):,} tokens"
            return Finding("differs", subject, text, "context length", _CONTEXT_FIX)
        if probe.messages and (reply.prompt_text is not None or _has_a_word(probe, served)):
            return Finding("differs", subject, _text_difference(trained, served), "chat template", _TEMPLATE_FIX)
    text = _split_difference(reference, ours, theirs)
    if probe.has_blank_runs and served == trained:
        return Finding("note", subject, f"{text}. Only prompts with such runs are affected")
    return Finding("differs", subject, text, "tokenizer", _TOKENIZER_FIX)


def refusal(probe: Probe, error: Refused) -> Finding:
    """For a request that the model's own template takes."""
    subject, text = f"prompt, {probe.name}", f"the server answers with {error.status}: {error.detail}"
    if "context" in error.detail.lower():
        return Finding("differs", subject, text, "context length", _CONTEXT_FIX)
    if probe.tools:
        fix = "Turn tool calls on: llama.cpp's --jinja, or vLLM's --enable-auto-tool-choice and --tool-call-parser."
        return Finding("differs", subject, text, "tool support", fix)
    return Finding("differs", subject, text, "refused request")


def _by_count(subject: str, probe: Probe, ours: int, theirs: int | None) -> Finding:
    if theirs is None:
        return Finding("skipped", subject, "the server shows neither its tokens nor their number")
    if theirs == ours:
        return Finding("ok", subject, f"as many tokens, {ours:,}; the server does not show which")
    text = f"the server counts {theirs:,} tokens, and training has {ours:,}"
    if probe.has_blank_runs:
        return Finding("note", subject, text)
    if theirs < ours / 2 and theirs > _LONG:
        return Finding("differs", subject, text, "context length", _CONTEXT_FIX)
    if not probe.messages:
        return Finding("differs", subject, text, "tokenizer", _TOKENIZER_FIX)
    return Finding("differs", subject, f"{text}. It does not show which", "chat template or tokenizer", _TEMPLATE_FIX)


def _is_cut(ours: list[int], theirs: list[int]) -> bool:
    """Whether `theirs` is `ours` with one long piece taken out."""
    head, tail = (_common(ours[::way], theirs[::way]) for way in (1, -1))
    return head + tail >= len(theirs) and min(len(theirs), len(ours) - len(theirs)) > _LONG


def _common(first: list[int], second: list[int]) -> int:
    return next(
        (n for n, (x, y) in enumerate(zip(first, second, strict=False)) if x != y), min(len(first), len(second))
    )


def _has_a_word(probe: Probe, served: str) -> bool:
    """Ids of another vocabulary decode to nonsense here."""
    return any(max(x["content"].split(), key=len) in served for x in probe.messages if x["content"].strip())


def _text_difference(trained: str, served: str) -> str:
    at = len(os.path.commonprefix([trained, served]))  # noqa: RUF071
    place = f"after {trained[max(at - _BEFORE, 0) : at]!r}" if at else "at the start"
    return f"{place}, training has {trained[at : at + _AFTER]!r} and the server has {served[at : at + _AFTER]!r}"


def _split_difference(reference: Reference, ours: list[int], theirs: list[int]) -> str:
    at = _common(ours, theirs)
    trained, served = ([reference.decode([token]) for token in tokens[at : at + 3]] for tokens in (ours, theirs))
    return f"at token {at:,}, training has {trained} and the server has {served}"
