"""A model's chat template, whose conventions are found by rendering probe chats through it."""

import json
import os
import re
from collections.abc import Collection
from functools import cached_property
from itertools import product
from typing import Any

from skylift.data.media.markers import as_parts
from skylift.data.rows.messages import Message
from skylift.data.templates.calls import with_ids
from skylift.errors import RowError, SkyliftError, first_line
from skylift.models.hf_compat import render_jinja_template, template_variables

# For `--data.chat-template none`: the turns' texts one after another, and the end-of-text token after each answer.
VERBATIM = (
    "{{ opening }}{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)
MARK = "Zq7Mark7qZ"  # a sentinel that no template holds by itself
_USER: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": MARK}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "probe", "arguments": {"key": MARK}}}],
}
_RESULT: Message = {"role": "tool", "content": "Done"}
_OPENAI_ID = "call_" + "a" * 24
# Skylift sets these itself, or they steer transformers' rendering and are not variables.
_RESERVED = {"messages", "tools", "add_generation_prompt", "chat_template", "conversations", "continue_final_message"}
_RESERVED |= {"return_assistant_tokens_mask"}


def opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text, such as a begin-of-text token."""
    full = tokenizer("a")["input_ids"]
    return full[: full.index(tokenizer("a", add_special_tokens=False)["input_ids"][0])]


def verbatim_template(tokenizer: Any) -> str:
    return VERBATIM.replace("{{ opening }}", "{{ bos_token }}" if opening_tokens(tokenizer) else "")


class Template:
    def __init__(self, tokenizer: Any, source: str | None = None) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._special_tokens = tokenizer.special_tokens_map
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._longest_special = len(added[0]) if added else 0
        self._as_parts = self._calls_as_text = self._call_ids = self._short_ids = False
        if MARK not in self._try_render([_USER, _ANSWER]):
            self._as_parts = True  # multimodal templates take only lists of typed parts
        if MARK not in (text := self._try_render([_USER, _ANSWER])):
            self._as_parts = False
            try:
                self.render([_USER, _ANSWER])
            except RowError as error:
                raise SkyliftError(f"even on a two-turn chat, {error}") from None
            raise SkyliftError("the chat template leaves out the answers. Supply another with --data.chat-template.")
        self._probe_turn_format(text)
        for self._calls_as_text, self._call_ids in product((False, True), repeat=2):
            text = self._try_render([_USER, _CALL, _RESULT])
            if MARK in text and f"'{MARK}'" not in text:  # not as Python would print a dict
                break
        else:
            self._calls_as_text = self._call_ids = False
        self._short_ids = self._call_ids and not self._try_render(_call_with_id(_OPENAI_ID))

    def _probe_turn_format(self, text: str) -> None:
        before, _, after = text.partition(MARK)
        match = self._special.search(after)
        self.ends_turns = match is not None  # GLM does not: the next role's header is what stops it
        self.trailer = after[match.end() :] if match else ""  # what follows the end-of-turn token
        # Command R closes the answer, then the turn. Phi's end-of-text token looks alike, but ends only the last turn.
        end = self._tokenizer.eos_token
        if match and end and self.trailer.startswith(end) and MARK + after in self._try_render([_USER, _ANSWER, _USER]):
            self.trailer = self.trailer.removeprefix(end)
        # A template that ignores add_generation_prompt writes the role header only as part of the answer.
        prompt = self.render([_USER], generate=True)
        ignores = prompt == self.render([_USER]) and before.startswith(prompt)
        self.late_header = before[len(prompt) :] if ignores and before[len(prompt) :].strip() else ""
        # The role header, which the generation prompt and an answer have in common.
        question = os.path.commonprefix([prompt, self.render([_USER])])  # noqa: RUF071
        common = os.path.commonprefix([prompt, before])  # noqa: RUF071
        self.answer_header = common[self.start_of_special(common, len(question)) :].partition("\n")[0]

    @cached_property
    def drops_parallel_calls(self) -> bool:
        """Whether the template writes one of a turn's tool calls, and skips the others without an error."""
        counts = [
            self._try_render([_USER, _CALL | {"tool_calls": _CALL["tool_calls"] * n}]).count(MARK) for n in (1, 2)
        ]
        return counts[0] == counts[1] > 0

    @cached_property
    def shows_call_ids(self) -> bool:
        return self._try_render(_call_with_id("a" * 9)) != self._try_render(_call_with_id("b" * 9))

    def with_call_ids(self, messages: list[Message]) -> list[Message]:
        """The messages, with the ids that the template asks of tool calls and their results."""
        return with_ids(messages, self._short_ids) if self._call_ids else messages

    def variables(self, tools: Any = None) -> frozenset[str]:
        """The variables that the template reads."""
        return template_variables(self._tokenizer.get_chat_template(self._source, tools or None))

    def unread_variables(self, names: Collection[str], tools: Any) -> list[str]:
        if reserved := _RESERVED.intersection(names):
            raise RowError(f"'chat_template_kwargs' sets {min(reserved)}, which Skylift sets itself. Remove it.")
        return [name for name in names if name not in self.variables(tools)]

    def start_of_special(self, text: str, at: int) -> int:
        """Where the special token starts that position `at` of `text` lies inside, or else `at`."""
        near = self._special.finditer(text, max(at - self._longest_special, 0), at + self._longest_special)
        return next((match.start() for match in near if match.start() < at < match.end()), at)

    def end_of_special(self, text: str) -> int:
        """Where the first special token in `text` ends, or 0."""
        return match.end() if (match := self._special.search(text)) else 0

    def _try_render(self, messages: list[Message]) -> str:
        try:
            return self.render(messages)
        except RowError:
            return ""

    def stop_token(self, message: Message) -> str:
        """For a template that ends no turns: the token that should stop the model after `message`."""
        return self._stop_tokens[bool(message.get("tool_calls"))]

    @cached_property
    def _stop_tokens(self) -> tuple[str, str]:
        def after_mark(messages: list[Message]) -> str | None:
            match = self._special.match(self._try_render(messages).rpartition(MARK)[2].lstrip())
            return match.group() if match else None

        plain = after_mark([_USER, _ANSWER, _USER]) or self._tokenizer.eos_token
        if not plain:
            raise SkyliftError("the chat template ends no turn, and the tokenizer has no eos_token. Give it one.")
        called, answered = self._try_render([_USER, _CALL]), self._try_render([_USER, _CALL, _RESULT])
        match = self._special.match(answered, len(called)) if called and answered.startswith(called) else None
        return plain, match.group() if match else plain

    def render(
        self,
        messages: list[Message],
        generate: bool = False,
        tools: Any = None,
        variables: dict[str, Any] | None = None,
    ) -> str:
        try:
            # What apply_chat_template calls, without the set-up that it repeats for every chat.
            return render_jinja_template(
                conversations=[self._adapt_messages(messages)],
                tools=tools or None,
                chat_template=self._tokenizer.get_chat_template(self._source, tools or None),
                add_generation_prompt=generate,
                **self._special_tokens | (variables or {}),
            )[0][0]
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(
                f"the chat template fails: {first_line(error).rstrip('.')}. "
                "Change the row, or supply another template with --data.chat-template."
            ) from None

    def _adapt_messages(self, messages: list[Message]) -> list[Message]:
        """The messages in the form that the probes showed this template to take."""
        result = []
        for message in self.with_call_ids(messages):
            message = {name: value for name, value in message.items() if name not in ("weight", "turn")}
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning"] = message["reasoning_content"]
            if "tool_calls" in message and self._calls_as_text:
                message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
            if media := message.pop("media", None):
                message["content"] = as_parts(message["content"], media)
            elif self._as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            result.append(message)
        return result


def _call_with_id(id: str) -> list[Message]:
    return [_USER, _CALL | {"tool_calls": [_CALL["tool_calls"][0] | {"id": id}]}, _RESULT | {"tool_call_id": id}]


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
