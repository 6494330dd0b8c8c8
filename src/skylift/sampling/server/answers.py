"""A sample as OpenAI's API shows it: one choice of a response, whole or in chunks."""

import hashlib
import json
from bisect import bisect_right
from functools import cache
from itertools import accumulate
from typing import Any

from skylift.data.templates.replies import Reply, ReplyParser, held_back
from skylift.models.hf_compat import bytes_to_unicode
from skylift.sampling.base import Completion, SamplingParams
from skylift.sampling.server.prompts import Exchange, Prompt

_CONTEXT = 8  # tokens before a completion, by which a tokenizer knows to keep its leading space
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class _Choice:
    """The engine's thread adds to `completion` while this reads it, so `length` says how much of it counts."""

    def __init__(
        self, index: int, prompt: Prompt, completion: Completion, sampling: SamplingParams, tokenizer: Any
    ) -> None:
        self.index, self.prompt, self.completion = index, prompt, completion
        self._sampling, self._tokenizer = sampling, tokenizer
        self.length, self.is_final = 0, False
        self._sent, self._sent_length = Reply(), 0

    def _decode(self, tokens: list[int]) -> str:
        raise NotImplementedError

    def _parse(self, text: str) -> Reply:
        return Reply(text)

    def _said(self) -> tuple[list[int], str]:
        """The tokens without a stop token, and their text up to a stop string."""
        tokens, stops = self.completion.tokens[: self.length], self._sampling.stop_texts
        tokens = tokens[:-1] if tokens and tokens[-1] in self._sampling.stop_ids else tokens
        text = self._decode(tokens)
        text = text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
        # A replacement character at the end may be half of one whose rest is still to come.
        return tokens, text if self.is_final else held_back(text.rstrip("\ufffd"), stops)

    def reply(self) -> Reply:
        return self._parse(self._said()[1])

    def exchange(self) -> Exchange:
        tokens, text = self._said()
        if self._decode(tokens) != text:  # A stop string has cut it, perhaps within a token.
            count = bisect_right(range(len(tokens) + 1), len(text), key=lambda n: len(self._decode(tokens[:n]))) - 1
            rest = text[len(self._decode(tokens[:count])) :]
            tokens = tokens[:count] + self._tokenizer.encode(rest, add_special_tokens=False)
        return Exchange(self.prompt, tokens, self._parse(text))

    def _finish_reason(self, reply: Reply) -> str | None:
        if not self.is_final:
            return None
        return "length" if not self.completion.stopped else "tool_calls" if reply.tool_calls else "stop"

    def _unsent(self) -> tuple[Reply, range]:
        """What has come since the last call, and the positions of its tokens."""
        now, before, span = self.reply(), self._sent, range(self._sent_length, self.length)
        self._sent, self._sent_length = now, self.length
        return Reply(now.content[len(before.content) :], now.reasoning[len(before.reasoning) :], now.tool_calls), span

    def _top(self, position: int) -> list[tuple[int, float]]:
        return self.completion.top_logprobs[position] if self._sampling.top_logprobs else []

    def _bytes(self, token: int) -> bytes:
        """A token may be a part of a character, which its text cannot show."""
        name = self._tokenizer.convert_ids_to_tokens(token) or ""
        text = self._tokenizer.decode([token], clean_up_tokenization_spaces=False)
        if "\ufffd" in text and name.startswith("<0x"):
            return bytes([int(name[3:5], 16)])
        if "\ufffd" in text and set(name) <= _byte_level_alphabet().keys():
            return bytes(map(_byte_level_alphabet().__getitem__, name))
        return (" " + text.removeprefix(" ") if name.startswith("▁") else text).encode()


class ChatChoice(_Choice):
    def __init__(self, *arguments: Any, parser: ReplyParser, parallel_calls: bool, name: str) -> None:
        """`name` makes the ids of its calls unique."""
        super().__init__(*arguments)
        self._parser, self._parallel_calls, self._name = parser, parallel_calls, name

    def _decode(self, tokens: list[int]) -> str:
        return self._parser.decode(tokens)

    def _parse(self, text: str) -> Reply:
        reply = self._parser.parse(self.prompt.written + text, self.prompt.tools, self.is_final)
        return reply if self._parallel_calls else Reply(reply.content, reply.reasoning, reply.tool_calls[:1])

    def shown(self, is_chunk: bool, with_logprobs: bool) -> dict[str, Any]:
        is_first, (new, span) = not self._sent_length, self._unsent()
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        if new.content or is_first:
            message["content"] = new.content or (None if new.tool_calls else "")
        if new.reasoning:
            message["reasoning_content"] = new.reasoning
        if new.tool_calls:
            message["tool_calls"] = [self._call(n, x["function"], is_chunk) for n, x in enumerate(new.tool_calls)]
        logprobs = {"content": list(map(self._logprobs, span))} if with_logprobs else None
        shown = {"index": self.index, "delta" if is_chunk else "message": message, "logprobs": logprobs}
        return shown | {
            "finish_reason": self._finish_reason(new),
            "token_ids": self.completion.tokens[span.start : span.stop],
        }

    def _call(self, number: int, function: dict[str, Any], is_chunk: bool) -> dict[str, Any]:
        earlier = sum(len(message.get("tool_calls", ())) for message in self.prompt.messages)
        unique = hashlib.sha256(f"{self._name}/{number}".encode()).hexdigest()[:24]
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        call = {"id": self._parser.call_id(function["name"], earlier + number, unique), "type": "function"}
        return call | {"function": function | {"arguments": arguments}} | ({"index": number} if is_chunk else {})

    def _logprobs(self, position: int) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            data = self._bytes(token)
            return {
                "token": data.decode(errors="replace"),
                "logprob": max(logprob, _LEAST_LOGPROB),
                "bytes": list(data),
            }

        drawn = entry(self.completion.tokens[position], self.completion.logprobs[position])
        return drawn | {"top_logprobs": [entry(*pair) for pair in self._top(position)]}


class TextChoice(_Choice):
    def __init__(self, *arguments: Any, echo: bool, scored_prompt: Completion | None, as_ids: bool) -> None:
        """With `echo` it starts with the prompt. With `as_ids`, log-probabilities name their tokens by id."""
        super().__init__(*arguments)
        self._echo, self._scored_prompt, self._as_ids = echo, scored_prompt, as_ids

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="replace")

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._text(token)

    def _decode(self, tokens: list[int]) -> str:
        context, options = self.prompt.tokens[-_CONTEXT:], {"skip_special_tokens": True}
        before, whole = (
            self._tokenizer.decode(x, clean_up_tokenization_spaces=False, **options)
            for x in (context, context + tokens)
        )
        if whole.startswith(before) and not before.endswith("\ufffd"):
            return whole[len(before) :]
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False, **options)

    def shown(self, is_chunk: bool, with_logprobs: bool) -> dict[str, Any]:
        echoes, (new, span), tokens = self._echo and not self._sent_length, self._unsent(), self.completion.tokens
        prompt = self.prompt.text or (self._tokenizer.decode(self.prompt.tokens) if self._echo else "")
        rows: list[Any] = []  # for each token: its id, its log-probability, the likeliest, and its place in the text
        if echoes and (scored := self._scored_prompt):
            offsets = accumulate((len(self._text(x)) for x in self.prompt.tokens), initial=0)
            rows += zip(
                self.prompt.tokens, [None, *scored.logprobs], [None, *scored.top_logprobs], offsets, strict=False
            )
        for n in span if with_logprobs else ():
            rows.append((tokens[n], self.completion.logprobs[n], self._top(n), len(prompt + self._decode(tokens[:n]))))
        logprobs = {
            "tokens": [self._name(row[0]) for row in rows],
            "token_logprobs": [row[1] and max(row[1], _LEAST_LOGPROB) for row in rows],
            "top_logprobs": [
                None if row[2] is None else {self._name(x): max(y, _LEAST_LOGPROB) for x, y in row[2][::-1]}
                for row in rows
            ],
            "text_offset": [row[3] for row in rows],
        }
        shown = {
            "index": self.index,
            "text": prompt * echoes + new.content,
            "logprobs": logprobs if with_logprobs else None,
        }
        return shown | {"finish_reason": self._finish_reason(new), "token_ids": tokens[span.start : span.stop]}


@cache
def _byte_level_alphabet() -> dict[str, int]:
    return {character: byte for byte, character in bytes_to_unicode().items()}
