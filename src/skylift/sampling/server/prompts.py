"""From a request's messages or text to the tokens that the model reads, exactly as training renders them."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from skylift.data.media.expand import Expander
from skylift.data.read_options import ReadOptions
from skylift.data.rows.messages import Message
from skylift.data.spans import MAX_CHAT_BYTES, SpanTokenizer
from skylift.data.templates.chat import Chat
from skylift.data.templates.replies import Reply, ReplyParser
from skylift.data.templates.template import Template
from skylift.errors import RowError, SkyliftError
from skylift.sampling.server.protocol import ApiError, ChatMessage, ChatRequest, TextPart, Tool
from skylift.types import MediaItem

MAX_IMAGES = 64
_ANCHOR = "a"  # Some tokenizers treat the start of a text specially, so a later piece is tokenised after this.


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str = ""
    media: tuple[MediaItem, ...] = ()
    unexpanded: list[int] = field(default_factory=list)  # With one placeholder for each image. See `_as_sampled`.
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)  # those whose calls are to be read
    written: str = ""  # the start of the reply that is already in the prompt: an open thought, or a forced call


@dataclass(frozen=True)
class Exchange:
    """An earlier request of the same agent, and one of its answers."""

    prompt: Prompt
    tokens: list[int]  # without the stop token or stop string
    reply: Reply


class PromptEncoder:
    """It is for one thread at a time."""

    def __init__(self, reading: ReadOptions, stop_ids: Sequence[int], with_media: bool) -> None:
        self._reading, self._tokenizer, self._spans = reading, reading.tokenizer, SpanTokenizer(reading.tokenizer)
        self._expander = Expander(reading.processor) if reading.processor and with_media else None
        self._turn_end = re.compile("|".join(re.escape(self._tokenizer.decode([x])) for x in stop_ids) or r"\Z")
        self._max_characters = min(MAX_CHAT_BYTES, reading.max_length * max(map(len, self._tokenizer.get_vocab())))

    @cached_property
    def template(self) -> Template:
        if not self._tokenizer.chat_template:
            raise ApiError(400, "This model has no chat template. Use /v1/completions, or --data.chat-template.")
        return Template(self._tokenizer)

    @cached_property
    def parser(self) -> ReplyParser:
        return ReplyParser(self._tokenizer)

    def completion(self, prompt: str | list[int], earlier: Sequence[Exchange] = ()) -> Prompt:
        if not isinstance(prompt, str):
            if not all(0 <= token < self._reading.vocabulary for token in prompt):
                raise ApiError(400, f"Token ids must lie from 0 to {self._reading.vocabulary - 1}.", "prompt")
            return self._checked(Prompt(prompt))
        self._check_size(prompt)
        for x in reversed(earlier):
            if x.prompt.text and not x.prompt.messages and prompt.startswith(x.prompt.text + x.reply.content):
                rest = self._later(prompt[len(x.prompt.text + x.reply.content) :])
                return self._checked(Prompt(x.prompt.tokens + x.tokens + rest, prompt))
        return self._checked(Prompt(self._tokenizer.encode(prompt), prompt))

    def chat(self, request: ChatRequest, tools: list[Any], earlier: Sequence[Exchange] = ()) -> Prompt:
        """`tools` are as the client sent them. Where a message is one of the `earlier` answers, it gets its tokens."""
        messages = [self._message(x, number) for number, x in enumerate(request.messages)]
        refs = [ref for message in messages for ref in message.get("media", ())]
        if len(refs) > MAX_IMAGES * bool(self._expander):
            problem = f"A request may have {MAX_IMAGES} images." if self._expander else "This model takes no images."
            raise ApiError(400, problem, "messages")
        self._check_size("".join(message["content"] for message in messages))
        try:
            text = self._render(request, messages, tools)
            self._check_size(text)
            forced = self._forced_call(request, text)
            unforced = self._spliced(text, messages, earlier)
            unexpanded = unforced + self._later(forced)
            tokens, media = np.array(unexpanded, np.int64), list[MediaItem]()
            if refs and self._expander:
                items = self._expander.media(refs, Path())
                tokens, _, media = self._expander.expanded(tokens, np.zeros(len(tokens), bool), items)
                if len(media) < len(items):
                    raise RowError("the chat template drops an image.")
            tokens = np.where(tokens < 0, ~tokens, tokens)
            self._reading.check_vocabulary("the chat", tokens, {item.kind for item in media})
        except (RowError, SkyliftError) as error:
            raise ApiError(400, f"The messages cannot be read: {error}", "messages") from None
        written = self.parser.opened_thought([x if x >= 0 else ~x for x in unforced]) + forced
        read = tools if request.tool_choice != "none" else []
        return self._checked(Prompt(tokens.tolist(), text, tuple(media), unexpanded, messages, read, written))

    def _render(self, request: ChatRequest, messages: list[Message], tools: list[Any]) -> str:
        variables = request.chat_template_kwargs | ({"reasoning_effort": x} if (x := request.reasoning_effort) else {})
        if unread := self.template.unread_variables(variables, tools):
            raise ApiError(400, f"This model's chat template does not read {unread[0][:100]!r}.", unread[0][:100])
        if tools:
            self.parser.check_tool_calls()
        return Chat(self.template, messages, tools, variables).prompt().text

    def _forced_call(self, request: ChatRequest, text: str) -> str:
        if request.tool_choice in ("auto", "none"):
            return ""
        name = request.tool_choice.function.name if isinstance(request.tool_choice, Tool) else None
        if not any(name in (None, tool.function.name) for tool in request.tools):
            raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
        return self.parser.call_opening(text, name)

    def _message(self, given: ChatMessage, number: int) -> Message:
        role = "system" if given.role == "developer" else given.role
        message: Message = {"role": role, "content": given.content}
        if isinstance(given.content, list):
            message["content"] = "".join(x.text if isinstance(x, TextPart) else "<image>" for x in given.content)
            urls = [x.image_url.url for x in given.content if not isinstance(x, TextPart)]
            if not all(url.startswith("data:") for url in urls):
                problem = "This server reads no file and fetches no URL. Send the image as a data: URL."
                raise ApiError(400, problem, f"messages.{number}.content")
            if urls and message["content"].count("<image>") > len(urls):
                raise ApiError(400, "A message with images cannot spell <image>.", f"messages.{number}.content")
            message |= {"media": [("image", url) for url in urls]} if urls else {}
        calls = []
        for call in given.tool_calls:
            try:
                arguments = call.function.arguments
                arguments = dict(json.loads(arguments or "{}") if isinstance(arguments, str) else arguments)
            except (RecursionError, TypeError, ValueError):
                raise ApiError(400, "A call's arguments must be a JSON object.", f"messages.{number}") from None
            function = {"name": call.function.name, "arguments": arguments}
            calls.append({"type": "function", "function": function} | ({"id": call.id} if call.id else {}))
        optional = {"name": given.name, "tool_calls": calls, "tool_call_id": given.tool_call_id}
        optional["reasoning_content"] = given.reasoning_content or given.reasoning
        return message | {name: value for name, value in optional.items() if value}

    def _spliced(self, text: str, messages: list[Message], earlier: Sequence[Exchange]) -> list[int]:
        """The tokens of `text`, with those that were sampled wherever it holds an earlier answer."""
        tokens, at = list[int](), 0
        answers = [(n, x) for n, turn in enumerate(messages) for x in earlier if _is_answer(turn, x.reply)]
        for number, x in reversed(answers):  # The last that stands in its own context, with all that it thought.
            goes_on = len(x.prompt.messages) == number and text.startswith(x.prompt.text)
            end = self._turn_end.search(text, len(x.prompt.text)) if goes_on else None
            if end and x.reply.reasoning in text[len(x.prompt.text) : end.start()]:
                tokens, at = x.prompt.unexpanded + _as_sampled(x.tokens), end.start()
                answers = [(n, later) for n, later in answers if n > number]
                break
        for x in dict(answers).values():  # In a rewritten history, the template's text stands around them.
            content = x.reply.content.strip()
            found = content and re.compile(rf"{re.escape(content)}(?=\s*(?:{self._turn_end.pattern}))").search(text, at)
            if found and (run := self._run_that_spells(content, x.tokens)):
                tokens += (self._later if tokens else self._spans.ids)(text[at : found.start()]) + _as_sampled(run)
                at = found.end()
        return tokens + (self._later if tokens else self._spans.ids)(text[at:])

    def _run_that_spells(self, content: str, tokens: list[int]) -> list[int]:
        start = self.parser.decode(tokens).rfind(content)
        first, last = (
            bisect_left(range(len(tokens) + 1), at, key=lambda n: len(self.parser.decode(tokens[:n])))
            for at in (start, start + len(content))
        )
        runs = tokens[first:], tokens[first:last]  # The first is right where a last character takes several tokens.
        return next((run for run in runs if self.parser.decode(run) == content), [])

    def _later(self, text: str) -> list[int]:
        if not text or text[0].isalnum():
            return self._spans.ids(text)
        return self._spans.ids(_ANCHOR + text)[len(self._spans.ids(_ANCHOR)) :]

    def _check_size(self, text: str) -> None:
        if len(text) > self._max_characters:
            raise self._too_long(f"{len(text):,} characters")
        if re.search("[\ud800-\udfff]", text):  # A call's arguments are JSON within JSON, and may spell one.
            raise ApiError(400, "The messages hold half of a surrogate pair.", "messages")

    def _checked(self, prompt: Prompt) -> Prompt:
        if not prompt.tokens:
            raise ApiError(400, "The prompt is empty.", "prompt")
        if len(prompt.tokens) >= self._reading.max_length:
            raise self._too_long(f"{len(prompt.tokens):,} tokens")
        return prompt

    def _too_long(self, size: str) -> ApiError:
        message = f"This model's maximum context length is {self._reading.max_length} tokens. The prompt has {size}."
        return ApiError(400, message, "messages", "context_length_exceeded")


def _as_sampled(tokens: list[int]) -> list[int]:
    """Negative until the images are expanded, so that a sampled placeholder is not taken for one of theirs."""
    return [~token for token in tokens]


def _is_answer(turn: Message, reply: Reply) -> bool:
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    is_same = turn["content"].strip() == reply.content.strip() and calls == [x["function"] for x in reply.tool_calls]
    return turn["role"] == "assistant" and is_same
