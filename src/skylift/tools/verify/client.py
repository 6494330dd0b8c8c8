"""Asking an OpenAI-style server for a greedy answer.

OpenAI's API does not show a prompt's tokens. vLLM's `return_token_ids` and llama.cpp's own routes do, so they are used
where the server has them.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from skylift.errors import SkyliftError
from skylift.openai_client import OpenAIClient, Refused
from skylift.tools.verify.probes import Probe

Token = int | bytes  # its id if the server gives that, and otherwise its text
_ADDRESS = re.compile(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[\w.~%-]*)*", re.ASCII)
_TOP = 5  # the most that OpenAI's /completions gives


@dataclass(frozen=True)
class Reply:
    text: str
    stopped: bool  # by the server's choice, and not at `max_tokens`
    prompt_count: int | None
    completion_count: int | None
    prompt_ids: list[int] | None
    tokens: list[Token]  # of the answer; empty if the server shows none
    top: list[dict[Token, float]]  # for each of those, the log-probs of the likeliest tokens; or empty
    prompt_text: str | None = None


class Server:
    def __init__(self, url: str, key: str, name: str | None, timeout: float) -> None:
        """Fails unless it answers, and has the model `name` or only one model."""
        if not _ADDRESS.fullmatch(url):
            raise SkyliftError(f"--server takes an address such as http://127.0.0.1:8080/v1, not {url!r}.")
        self.url, self._call = url, OpenAIClient(url, "server", timeout, key).call
        names = self._call("/models", None, lambda reply: [str(model["id"]) for model in reply["data"]])
        if (name and name not in names) or (not name and len(names) != 1):
            listed = ", ".join(names[:8]) or "no model"
            raise SkyliftError(f"{self.url} serves {listed}. Name one that it has with --served-model-name.")
        self.name = name or names[0]

    @cached_property
    def properties(self) -> dict[str, Any]:
        """llama.cpp's /props. It is empty on other servers."""
        try:
            found = self._call("/props", None, dict, at_root=True)
        except SkyliftError:
            return {}
        return found if "chat_template" in found else {}

    def ask(self, probe: Probe, max_tokens: int, forced: int | None = None) -> Reply:
        """The greedy answer. With `forced`, a bias makes that token the likeliest at every step."""
        try:
            reply = self._generate(probe, max_tokens, forced)
        except Refused as error:
            # llama.cpp fails on an answer that it cannot parse, such as one that ends in half a character.
            if error.status != 500 or forced is not None or not self.properties:
                raise
            if max_tokens > 1:
                return self.ask(probe, max_tokens // 2)
            reply = Reply("", False, None, None, None, [], [])
        return self._with_prompt(reply, probe) if self.properties and forced is None else reply

    def _generate(self, probe: Probe, max_tokens: int, forced: int | None) -> Reply:
        body = {"model": self.name, **probe.body(), "max_tokens": max_tokens, "temperature": 0}
        body |= {} if forced is None else {"logit_bias": {str(forced): 100}}
        logprobs = {"logprobs": True, "top_logprobs": _TOP} if probe.messages else {"logprobs": _TOP}
        route = f"/{'chat/' * bool(probe.messages)}completions"
        for extras in (logprobs | {"return_token_ids": True}, logprobs):  # A strict server refuses what it lacks.
            try:
                return self._call(route, body | extras, _parse)
            except Refused as error:
                if error.status not in (400, 422):
                    raise
        return self._call(route, body, _parse)

    def _with_prompt(self, reply: Reply, probe: Probe) -> Reply:
        """llama.cpp shows the prompt by two routes of its own."""
        text = probe.text
        if probe.messages:
            body = {"model": self.name, **probe.body()}
            text = self._call("/apply-template", body, lambda found: str(found["prompt"]), at_root=True)
        body = {"model": self.name, "content": text, "add_special": True}
        ids = self._call("/tokenize", body, lambda found: list(map(int, found["tokens"])), at_root=True)
        # They are the tokens of the request itself only if they are as many.
        return replace(reply, prompt_ids=ids, prompt_text=text) if reply.prompt_count in (None, len(ids)) else reply


def _parse(reply: dict[str, Any]) -> Reply:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    logprobs, message = choice.get("logprobs") or {}, choice.get("message") or {}
    if entries := logprobs.get("content"):
        tokens = list(map(_token, entries))
        top = [{_token(x): x["logprob"] for x in (*(entry.get("top_logprobs") or ()), entry)} for entry in entries]
    else:  # the older form, of /completions
        tokens = [token.encode() for token in logprobs.get("tokens") or ()]
        top = [{token.encode(): x for token, x in (each or {}).items()} for each in logprobs.get("top_logprobs") or ()]
    prompt = reply.get("prompt_token_ids") or choice.get("prompt_token_ids")
    counts = (usage.get(f"{name}_tokens") for name in ("prompt", "completion"))
    prompt_count, completion_count = (None if count is None else int(count) for count in counts)
    # Text alone cannot be compared once the server has taken a thought out of it.
    has_thought = message.get("reasoning_content") or message.get("reasoning")
    return Reply(
        "" if has_thought else str(message.get("content") or choice.get("text") or ""),
        choice.get("finish_reason") in ("stop", "tool_calls"),
        prompt_count,
        completion_count,
        prompt and list(map(int, prompt)),
        list(map(int, choice.get("token_ids") or ())) or tokens,
        [{token: float(x) for token, x in each.items() if x is not None} for each in top],
    )


def _token(entry: dict[str, Any]) -> Token:
    if isinstance(entry.get("id"), int):
        return entry["id"]
    return bytes(list(entry["bytes"])) if entry.get("bytes") else entry["token"].encode()
