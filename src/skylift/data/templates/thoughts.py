"""Telling a reasoning model's thought from its reply, whichever marks its family sets around the thought."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from skylift.errors import SkyliftError

Marks = tuple[str, str]  # what opens a thought, and what closes it

THINK: Marks = ("<think>", "</think>")  # Qwen3, DeepSeek-R1, GLM, Kimi K2 and most others
_FINAL_CHANNEL = "<|channel|>final<|message|>"
# Many templates never write a thought, so their marks cannot be found by rendering one.
_KNOWN: tuple[Marks, ...] = (
    THINK,
    ("<seed:think>", "</seed:think>"),  # Seed-OSS
    ("[THINK]", "[/THINK]"),  # Magistral and Ministral
    ("◁think▷", "◁/think▷"),  # Kimi-VL and Kimi-Dev
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL_CHANNEL}"),  # gpt-oss
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    ("<|begin_of_thought|>", "<|end_of_thought|>"),  # These last four are what prompts and data sets ask for.
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
)
KNOWN_FRAMES = (_FINAL_CHANNEL, "<|START_RESPONSE|>", "<|END_RESPONSE|>")
_TAG = r"<[^<>]+>|\[[^\[\]]+\]"
_THOUGHT, _REPLY = "Zq7Thought7qZ", "Zq7Reply7qZ"


@dataclass(frozen=True)
class Thoughts:
    """How one model writes a thought. Without arguments, it knows only the marks that are in common use."""

    own: tuple[Marks, ...] = ()  # from the model's chat template or vocabulary
    frames: tuple[str, ...] = ()  # what the template writes just before and after a reply
    generation_prompt: str = ""

    @classmethod
    def of(cls, tokenizer: Any) -> "Thoughts":
        prompt, header, plain, reasoned = _probe_texts(tokenizer)
        added = tokenizer.get_added_vocab()
        own = _marks_in_template(prompt, reasoned) or [
            *(marks for marks in _KNOWN if marks[1] in added or marks[1] in str(tokenizer.chat_template)),
            *_marks_in_vocabulary(added),
        ]
        before, _, after = plain.partition(_REPLY)
        frames = [before[len(prompt) :].strip()] if before.startswith(prompt) else []
        frames += re.findall(f"^(?:{_TAG})", after)
        return cls(tuple(own), tuple(filter(None, frames)), header)

    def left_open(self, prompt: str) -> str:
        """The end of `prompt` from the mark on, if it opens a thought for the model to go on with.

        A mark that an instruction only mentions opens nothing, so it must be last, or in the template's own words.
        """
        header = self.generation_prompt if prompt.endswith(self.generation_prompt) else ""
        for opening, closing in (*self.own, *_KNOWN):
            if prompt.rstrip().endswith(opening) or (opening in header and closing not in header.split(opening)[-1]):
                return prompt[prompt.rindex(opening) :]
        return ""

    def reply(self, text: str) -> str:
        """What follows the last thought. It is empty if that thought never ends, as when it was cut off."""
        # Another family's marks may be ordinary text in the middle of a reply, so they count only at its start.
        closings = dict([THINK, *(marks for marks in _KNOWN if text.lstrip().startswith(marks[0])), *self.own])
        start, awaited = 0, None
        every_mark = sorted({*closings, *closings.values()}, key=len, reverse=True)
        for mark in re.finditer("|".join(map(re.escape, every_mark)), text):
            if mark[0] == awaited or not (awaited or mark[0] in closings):
                start, awaited = mark.end(), None
            elif not awaited:
                awaited = closings[mark[0]]
        reply = "" if awaited else text[start:].strip()
        for frame in (*self.frames, *KNOWN_FRAMES):
            reply = reply.removeprefix(frame).removesuffix(frame).strip()
        return reply

    def with_think_tags(self, text: str) -> str:
        """`text` with <think> and </think> in place of the model's own marks."""
        for opening, closing in self.own:
            text = text.replace(closing, THINK[1]).replace(opening, THINK[0])
        return text

    def token_ids(self, tokenizer: Any) -> set[int]:
        """The added tokens of which the model's own marks are made."""
        marks = "\n".join(mark for pair in self.own for mark in pair)
        return {index for token, index in tokenizer.get_added_vocab().items() if token.strip() and token in marks}


def _probe_texts(tokenizer: Any) -> tuple[str, str, str, str]:
    """A prompt, the generation prompt that ends it, and that chat with a reply, first without and then with a thought.

    All are empty for a model whose template cannot render them, which then has only its vocabulary to go by.
    """
    from skylift.data.templates.template import (
        Template,  # Reward workers import this module, and must not wait for torch.
    )

    if not tokenizer.chat_template:
        return "", "", "", ""
    user, answer = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}
    try:
        render = Template(tokenizer).render
        prompt, plain = render([user], generate=True), render([user, answer])
        header = prompt.removeprefix(render([user]))
        return prompt, header, plain, render([user, answer | {"reasoning_content": _THOUGHT}])
    except SkyliftError:
        return "", "", "", ""


def _marks_in_template(prompt: str, reasoned: str) -> list[Marks]:
    """What stands around the thought in the chat `reasoned`, if the template writes thoughts at all."""
    before, _, rest = reasoned.partition(_THOUGHT)
    between, has_reply, _ = rest.partition(_REPLY)
    if not (has_reply and between.strip()):
        return []
    if known := [marks for marks in _KNOWN if before.rstrip().endswith(marks[0]) and marks[1] in between]:
        return known
    opening = before[len(prompt) :].strip() if before.startswith(prompt) else ""
    # Where the generation prompt already opens the thought, the mark is its last tag, or else its last line.
    last_line = before.rstrip().rpartition("\n")[2]
    last_tag = re.search(rf"(?:{_TAG})[^<\[]*$", last_line)
    opening = opening or (last_tag[0] if last_tag else last_line)
    return [(opening, between.strip())] if opening else []


def _marks_in_vocabulary(added: Iterable[str]) -> list[Marks]:
    """Pairs of added tokens that are named for thinking, and differ only as a start differs from an end."""
    named = [token for token in added if re.search("think|thought|reason", token, re.IGNORECASE)]
    by_name = {token.lower(): token for token in named}
    return [
        (by_name[opening], closing)
        for closing in named
        for end, start in (("/", ""), ("end", "start"), ("end", "begin"))
        if end in closing.lower() and (opening := closing.lower().replace(end, start)) in by_name
    ]
