"""Rows whose text already has some of what the tokenizer or the chat template adds."""

import re
from typing import Any

from skylift.data.rows.messages import Message
from skylift.data.rows.record import Record
from skylift.data.templates.chat import Rendering
from skylift.data.templates.template import MARK, Template
from skylift.errors import RowError

_OPEN, _CLOSE = "<tool_response>", "</tool_response>"
_PROBE: list[Message] = [
    {"role": "user", "content": "Hello"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}],
    },
    {"role": "tool", "content": MARK},
]


def unwrap_results(record: Record, template: Template) -> None:
    """Hermes's rows hold each tool result between tags. Remove those if the template writes them itself."""
    if any(map(_results, [*record.prompt, *(turn for answer in record.answers for turn in answer)])):
        try:
            text = template.render(_PROBE, True, record.tools)
        except RowError:  # the row's own rendering will say what is wrong
            return
        if _OPEN in text.partition(MARK)[0].rpartition(_CLOSE)[2].rpartition("Hello")[2]:
            record.prompt, *record.answers = map(_unwrapped, [record.prompt, *record.answers])


def _results(turn: Message) -> list[str]:
    """The results in a tool turn that is made of wrapped ones and nothing else."""
    text = turn["content"].strip() if turn["role"] == "tool" else ""
    if not (text.startswith(_OPEN) and text.endswith(_CLOSE)):
        return []
    return [each.strip() for each in re.split(rf"{_CLOSE}\s*{_OPEN}", text[len(_OPEN) : -len(_CLOSE)])]


def _unwrapped(turns: list[Message]) -> list[Message]:
    result = []
    for turn in turns:
        texts = _results(turn) or [turn["content"]]
        if "media" in turn:  # they are counted by turn, so it stays one
            texts = ["\n".join(texts)]
        result += [turn | {"content": text} for text in texts]
    return result


def drop_doubled_bos(rendering: Rendering, turns: list[Message], bos: str | None) -> None:
    """A template that starts with the first turn's text puts a second begin-of-text token before the row's own."""
    if bos and rendering.text.startswith(2 * bos) and any(turn["content"].startswith(bos) for turn in turns[:1]):
        rendering.text = rendering.text.removeprefix(bos)
        rendering.spans = [(start - len(bos), end - len(bos)) for start, end in rendering.spans]


def doubled_markers(turns: list[Message], text: str, tokenizer: Any) -> set[str]:
    """Warnings about the markers that `text` has twice: once from `turns`, and once from the template."""
    bos, eos, notes = tokenizer.bos_token, tokenizer.eos_token, set()
    for turn in turns:
        content = turn["content"].strip()
        if bos and content.startswith(bos) and not text.startswith(content):
            notes.add(
                f"a turn starts with {bos}, so a chat template seems to have been applied already. "
                "To take such text as it is, add --data.chat-template none."
            )
        if eos and turn["role"] == "assistant" and content.endswith(eos):
            notes.add(f"an answer ends with {eos}, and is ended a second time. Remove that token from the rows.")
    return notes
