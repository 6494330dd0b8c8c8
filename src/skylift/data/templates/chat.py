"""The loss mask of a chat: finding the assistant's turns in the rendered text, without generation markers.

A turn is the difference between the chat rendered up to its generation prompt and the chat rendered through the turn.
Turns share one text as long as the later rendering starts with the earlier one. Where it does not (Qwen3 drops old
reasoning), the earlier turn gets a text of its own, and so is trained in the context that it has at inference.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from skylift.data.rows.messages import Message
from skylift.data.templates import coverage
from skylift.data.templates.calls import one_call_a_turn, results_are_in_order
from skylift.data.templates.coverage import Render, turn_number
from skylift.data.templates.template import MARK, Template
from skylift.data.templates.thinking import SWITCHES
from skylift.errors import RowError

# Rendering every turn in its full context takes quadratic time, so longer chats are rendered in excerpts.
_SHORT_CHAT = 8  # trained turns
MAX_RENDERED = 2**28  # characters in all of a chat's renderings, where excerpts will not do


@dataclass
class Rendering:
    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)  # the supervised characters
    notes: set[str] = field(default_factory=set)  # warnings about the row


class _Turn(NamedTuple):
    text: str  # the chat through this turn
    start: int  # where in `text` the assistant starts
    end: int  # and where it stops
    notes: set[str]


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)


class Chat:
    def __init__(self, template: Template, messages: list[Message], tools: list[Any], kwargs: dict[str, Any]) -> None:
        """`kwargs` are the row's variables for the template."""
        self._template, self._tools = template, tools
        unread = template.unread_variables(kwargs, tools)
        self._notes = {f"the chat template does not read the variable {name!r}, so it is unused." for name in unread}
        variables = {name: value for name, value in kwargs.items() if name not in unread}
        self._render: Render = partial(template.render, tools=tools, variables=variables)
        self.messages = self._fit_calls(messages) if any("tool_calls" in x for x in messages) else messages

    def _fit_calls(self, messages: list[Message]) -> list[Message]:
        if self._template.drops_parallel_calls and any(len(x.get("tool_calls", ())) > 1 for x in messages):
            self._notes.add(
                "a turn has several tool calls, and the chat template writes only one. "
                "Each call is trained as a turn of its own, followed by its result."
            )
            messages = one_call_a_turn(messages)
        elif not self._template.shows_call_ids and not results_are_in_order(messages):
            self._notes.add(
                "tool results are in another order than their calls, and the chat template leaves out the "
                "'tool_call_id' that pairs them. Put them in the calls' order."
            )
        return self._template.with_call_ids(messages)  # now, so that a call has the same id in every excerpt

    def prompt(self) -> Rendering:
        """The chat with its generation prompt, as a model sees it at inference."""
        text = self._render(self.messages, True)
        notes = coverage.check_context(self._render, self.messages, self._tools, text, trained=())
        return Rendering(text, [], self._notes | notes)

    def trained_turns(self, first: int) -> list[int]:
        """The indices of the assistant's messages, from message `first` on, that are trained."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant"
            and turn_number(self.messages, index) > max(first, 1)
            and message.get("weight", 1)
            and _says_something(message)
        ]

    def training_texts(self, first: int) -> list[Rendering]:
        """The texts that train the assistant's turns from message `first` on. There are none if those are empty."""
        messages, turns = self.messages, self.trained_turns(first)
        if not turns:
            return []
        last = self._turn(messages, turns[-1])
        notes = coverage.check_context(self._render, messages[: turns[-1]], self._tools, last.text, set(turns))
        texts = self._in_one_text(turns, last) if len(turns) > _SHORT_CHAT else None
        texts = texts or self._in_own_contexts(turns, last)
        if trailing := messages[turns[-1] + 1 :]:
            if (whole := self._render(messages)).startswith(last.text[: last.end]):
                texts[-1].text = whole
            notes |= coverage.check_trailing(trailing, texts[-1].text[last.end :])
        texts[-1].notes |= self._notes | notes
        return texts

    def _in_own_contexts(self, turns: list[int], last: _Turn) -> list[Rendering]:
        if len(last.text) * (len(turns) - 1) // 2 > MAX_RENDERED:
            raise RowError(
                f"the chat template renders each of the {len(turns):,} answers in a context of its own, and together "
                f"those pass the limit of {MAX_RENDERED:,} characters. Split the chat."
            )
        texts: list[Rendering] = []
        for index in reversed(turns):
            turn = last if index == turns[-1] else self._turn(self.messages, index)
            if not texts or not texts[-1].text.startswith(turn.text[: turn.end]):
                texts.append(Rendering(turn.text))
            texts[-1].spans.insert(0, (turn.start, turn.end))
            texts[-1].notes |= turn.notes
        return texts[::-1]

    def _in_one_text(self, turns: list[int], last: _Turn) -> list[Rendering] | None:
        """Find every turn in the text of the last, in linear time. None if the template rewrites earlier turns.

        An excerpt shows what a turn adds to the one before it, and that must be what the whole text has next. Turns 1,
        2, 4, 8 and so on, and the last two, are still rendered in full, to catch a template that looks further back.
        """
        messages, result, budget = self.messages, Rendering(last.text), MAX_RENDERED
        question = next(index for index, x in enumerate(messages) if x["role"] not in ("system", "developer"))
        opening = messages[: question + (messages[question]["role"] == "user")]
        for number, index in enumerate(turns, 1):
            turn, shift = None, 0
            if number & (number - 1) and number < len(turns) - 1:
                turn, shift = self._from_excerpt(opening, messages[turns[number - 2] : index + 1], result)
            if turn is None:
                turn = last if index == turns[-1] else self._turn(messages, index)
                budget -= len(turn.text)
                if budget < 0 or not last.text.startswith(turn.text[: turn.end]):
                    return None
            result.spans.append((turn.start + shift, turn.end + shift))
            result.notes |= turn.notes
        return [result]

    def _from_excerpt(
        self, opening: list[Message], excerpt: list[Message], whole: Rendering
    ) -> tuple[_Turn | None, int]:
        """The turn that ends `excerpt`, and its shift into `whole`. The excerpt starts with the turn before it."""
        messages, at = opening + excerpt, whole.spans[-1][1]
        try:
            previous, turn = self._turn(messages, len(opening)), self._turn(messages, len(messages) - 1)
        except RowError:  # the full context will tell whether the row is at fault
            return None, 0
        is_continued = turn.text.startswith(previous.text[: previous.end])
        if is_continued and whole.text.startswith(turn.text[previous.end : turn.end], at):
            return turn, at - previous.end
        return None, 0

    def _turn(self, messages: list[Message], index: int) -> _Turn:
        template, messages = self._template, messages[: index + 1]
        prompt, text = self._render(messages[:-1], True), self._render(messages)
        start, notes = len(prompt), set[str]()
        if not text.startswith(prompt):
            text, start, notes = self._after_another_prompt(messages, prompt, text)
        if text.startswith(template.late_header, start):
            start += len(template.late_header)
        if not template.ends_turns:
            text += template.stop_token(messages[-1])
        end = len(text.removesuffix(template.trailer).rstrip())
        return _Turn(text, start, end, notes | coverage.check_answer(self._render, messages, text[start:end]))

    def _after_another_prompt(self, messages: list[Message], prompt: str, text: str) -> tuple[str, int, set[str]]:
        """The text to train, the turn's start and the warnings, where `text` does not start with `prompt`."""
        start = _common_length(prompt, text)
        prompt_end = start
        if start < _common_length(prompt, self._render(messages[:-1])):  # the context itself has changed
            prompt_end, start = self._align_after_context(messages, prompt, text)
            if coverage.loses_context(messages[:-1], prompt, text[:start]):
                # Mistral writes the system prompt only into a last user turn, so its own text would train without it.
                text, start = prompt[:prompt_end] + text[start:], prompt_end
        token_start = self._template.start_of_special(text, start)
        start, prompt_end = token_start, prompt_end - (start - token_start)
        notes = set()
        if prompt[:prompt_end] != text[:start]:
            notes.add(
                "the chat template changes earlier turns once an answer follows them. That answer is trained in the "
                "template's own text, and not after the prompt that inference would give it."
            )
        if missing := prompt[prompt_end:][:60]:
            switches = [x for x in SWITCHES if x in self._template.variables(self._tools)]
            notes.add(
                f"the generation prompt ends in {missing!r}, which the chat template does not write before the "
                "answer. It is trained in the template's own text, and not after the prompt that inference would give."
                + "".join(
                    f" Try setting {name} in chat_template_kwargs, or --data.thinking, to match the answer."
                    for name in switches[:1]
                )
            )
        return text, start, notes

    def _align_after_context(self, messages: list[Message], prompt: str, text: str) -> tuple[int, int]:
        """Where the prompt and the text part for the last time: after the last turn of context and the role header."""
        context = [*messages[:-2], messages[-2] | {"content": MARK}]
        header = self._template.answer_header
        in_prompt = in_text = _common_length(prompt, text)
        with suppress(RowError):  # GPT-OSS refuses a text beside both a thought and a call
            marked = self._render(context, True), self._render([*context, messages[-1]])
            if all(MARK in each for each in marked):
                in_prompt = len(prompt) - len(marked[0].rpartition(MARK)[2])
                in_text = len(text) - len(marked[1].rpartition(MARK)[2])
        if header and header in prompt[in_prompt:] and header in text[in_text:]:
            in_prompt, in_text = prompt.rindex(header), text.index(header, in_text)
        shared = _common_length(prompt[in_prompt:], text[in_text:])
        return in_prompt + shared, in_text + shared
