"""All the checks, in order."""

from collections.abc import Iterator
from itertools import chain, islice

from skylift.config import DataConfig
from skylift.data.locate import locate
from skylift.data.readers import read_rows
from skylift.data.readers.row import Passage
from skylift.data.rows.schemas import as_prompt
from skylift.errors import RowError, SkyliftError
from skylift.openai_client import Refused
from skylift.tools.verify import logprobs, probes, prompts, stops
from skylift.tools.verify.answers import Answer
from skylift.tools.verify.client import Reply, Server
from skylift.tools.verify.finding import Finding
from skylift.tools.verify.probes import Probe
from skylift.tools.verify.reference import Reference

NEW_TOKENS = 32
_TEMPLATE_ROOM = 256  # tokens that a template may add to the long prompt


def own_probes(options: DataConfig, limit: int) -> list[Probe]:
    """The prompts of the first rows of each --data entry."""
    found = []
    for entry in options.files:
        if not (files := locate(entry, options, training=False).files):
            raise SkyliftError(f"{entry} holds tokens, and a server takes text. Give the files that it was made from.")
        for row in islice(chain.from_iterable(read_rows(file, options, True) for file in files), limit):
            try:
                if row.problem or isinstance(row.value, Passage):
                    raise RowError(row.problem or "it is plain text. Give rows with a prompt or a chat.")
                record = as_prompt(row.value, options.columns)
                if any("media" in turn for turn in record.prompt):
                    raise RowError("it has media, and verify compares text. Give rows without.")
            except RowError as error:
                raise SkyliftError(f"{row.place}: {error}") from None
            found.append(probes.of_row(row.place, record.prompt, record.tools, record.template_kwargs))
    return found


def run(
    reference: Reference, server: Server, own: list[Probe], long_prompt: int, tolerance: float
) -> Iterator[Finding]:
    asked: list[tuple[Probe, list[int], Reply]] = []
    expected = [(probe, _rendered(reference, probe)) for probe in own]
    built_in = _built_in(reference, long_prompt)
    for probe, ours in [*_renderable(reference, built_in), *expected]:
        try:
            reply = server.ask(probe, NEW_TOKENS if probe.answered else 1)
        except Refused as error:
            if probe is built_in[0]:
                raise
            yield prompts.refusal(probe, error)
            continue
        yield (finding := prompts.check(reference, probe, ours, reply))
        is_known = finding.level != "differs" or (reply.prompt_ids and finding.cause != "tokenizer")
        if probe.answered and is_known:
            asked.append((probe, reply.prompt_ids or ours, reply))
    reference.longest = max((len(prompt) for _, prompt, _ in asked), default=0) + 2 * NEW_TOKENS
    answers = [Answer.of(reference, probe.name, prompt, reply) for probe, prompt, reply in asked]
    compared = list(logprobs.check(reference, answers, tolerance))
    yield from stops.check(reference, server, built_in[0], answers, all(x.level == "ok" for x in compared))
    yield from compared


def _built_in(reference: Reference, long_prompt: int) -> list[Probe]:
    length = min(long_prompt, reference.positions - NEW_TOKENS - _TEMPLATE_ROOM)
    text = probes.story(max(1, length * 100 // len(reference.tokenizer.encode(probes.story(100)))))
    if not reference.tokenizer.chat_template:
        return probes.for_text(text)
    template = reference.encoder.template
    return probes.for_chat(text, template.variables(), template.variables([{}]))


def _rendered(reference: Reference, probe: Probe) -> list[int]:
    try:
        return reference.prompt(probe)
    except SkyliftError as error:
        raise SkyliftError(f"{probe.name}: {error}") from None


def _renderable(reference: Reference, built_in: list[Probe]) -> Iterator[tuple[Probe, list[int]]]:
    """Some templates have no place for a system prompt or a tool's result, and then training had none either."""
    yield built_in[0], _rendered(reference, built_in[0])
    for probe in built_in[1:]:
        try:
            yield probe, reference.prompt(probe)
        except SkyliftError:
            continue
