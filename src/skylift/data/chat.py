"""The loss mask of a chat: finding the assistant's turns in the rendered text, without generation markers.

A turn is the difference between the chat rendered up to its generation prompt and the chat rendered through the turn.
Turns share one text as long as the later rendering starts with the earlier one. Where it does not (Qwen3 drops old
reasoning), the earlier turn gets a text of its own, and so is trained in the context that it has at inference.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from skylift.data.messages import Message
from skylift.data.template import MARK, Template
from skylift.errors import RowError

_FIX = "Use a model whose template supports that, or supply one with --data.chat-template."


@dataclass
class Rendering:
    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)  # the supervised characters
    notes: set[str] = field(default_factory=set)  # warnings about the row


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)


def _reasoning(message: Message) -> str:
    """The reasoning, whether it has a field of its own or is written into the text as DeepSeek-R1 does."""
    inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    return message.get("reasoning_content", inline).strip()


class Chat:
    def __init__(self, template: Template, messages: list[Message], tools: list[Any], kwargs: dict[str, Any]) -> None:
        self._template, self._messages, self._tools = template, messages, tools
        self._render: Callable[..., str] = partial(template.render, tools=tools, **kwargs)

    def prompt(self) -> Rendering:
        """The chat with its generation prompt, as a model sees it at inference."""
        text = self._render(self._messages, True)
        self._check_context_kept(text, len(self._messages))
        return Rendering(text)

    def training_texts(self, first: int) -> list[Rendering]:
        """The texts that train the assistant's turns from message `first` on. There are none if those are empty."""
        messages = self._messages
        turns = [
            index
            for index in range(max(first, 1), len(messages))
            if messages[index]["role"] == "assistant"
            and messages[index].get("weight", 1)
            and _says_something(messages[index])
        ]
        if not turns:
            return []
        texts = [Rendering(self._render(messages))] if turns[-1] < len(messages) - 1 else []
        for index in reversed(turns):
            text, start, end = self._turn(index)
            if index == turns[-1]:
                self._check_context_kept(text, index)
            self._check_answer_kept(index, text[start:end])
            if not texts or not texts[-1].text.startswith(text[:end]):
                texts.append(Rendering(text))
            texts[-1].spans.insert(0, (start, end))
            if _reasoning(messages[index]) not in text:
                texts[-1].notes.add("the chat template leaves out the reasoning, so it is not trained.")
        return [text for text in reversed(texts) if text.spans]

    def _turn(self, index: int) -> tuple[str, int, int]:
        """A text that ends with turn `index`, and where in it the assistant starts and stops."""
        template, before = self._template, self._messages[:index]
        prompt, text = self._render(before, True), self._render(self._messages[: index + 1])
        start = len(prompt)
        if not text.startswith(prompt):
            start = _common_length(
                prompt, text
            )  # the generation prompt may open a thought that this turn does not have
            if start < _common_length(prompt, self._render(before)):
                # The context itself has changed: Mistral shows the system prompt only in the last user turn.
                marked = self._render([*before, {"role": "assistant", "content": MARK}])
                text, start = (
                    prompt + text[_common_length(text, marked[: marked.rfind(MARK)].rstrip(" ")) :],
                    len(prompt),
                )
        if text.startswith(template.late_header, start):
            start += len(template.late_header)
        if not template.ends_turns:
            text += template.stop_token(self._messages[index])
        return text, start, len(text.removesuffix(template.trailer).rstrip())

    def _check_answer_kept(self, index: int, turn: str) -> None:
        message = self._messages[index]
        for call in message.get("tool_calls", ()):
            if call["function"]["name"] not in turn:
                raise RowError(f"the chat template drops the call of the tool {call['function']['name']}. {_FIX}")
        if message["content"].strip() not in turn and not self._is_rendered(index, index + 1, generate=False):
            raise RowError(f"the chat template drops the text of assistant turn {index + 1}. {_FIX}")

    def _check_context_kept(self, text: str, count: int) -> None:
        """Fail if the tools, or one of the first `count` messages, would never reach the model."""
        context = self._messages[:count]
        if self._tools and self._render(context, True) == self._render(context, True, tools=None):
            raise RowError(f"the row has tools, and the chat template drops them. {_FIX}")
        for index, message in enumerate(context):
            if message["role"] == "assistant" or message["content"].strip() in text:
                continue
            if not self._is_rendered(index, count, generate=True):
                raise RowError(f"the chat template drops the {message['role']} turn (turn {index + 1}). {_FIX}")

    def _is_rendered(self, index: int, count: int, generate: bool) -> bool:
        """Whether a message's text is rendered at all. Templates also escape, trim and split it."""
        messages = self._messages[:count]
        messages[index] = messages[index] | {"content": MARK}
        return MARK in self._render(messages, generate)
