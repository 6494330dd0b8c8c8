"""Asking an OpenAI-style server. Beyond OpenAI's API it uses vLLM's `return_token_ids` and llama.cpp's own routes,
where the server has them, since only those show a prompt's tokens."""

import json
import re
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from http.client import HTTPException
from typing import Any, TypeVar

from skylift.errors import SkyliftError, first_line
from skylift.tools.verify.probes import Probe

T = TypeVar("T")
Token = int | bytes  # its id if the server gives that, and otherwise its text
_ADDRESS = re.compile(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(?P<path>(/[\w.~%-]*)*)", re.ASCII)
_MAX_REPLY_BYTES = 2**26
_TOP = 5  # the most that OpenAI's /completions gives


class Refused(SkyliftError):
    """The server has answered a request with an error."""

    def __init__(self, url: str, status: int, detail: str) -> None:
        hint = " Give its key with --api-key, or in SKYLIFT_API_KEY." * (status in (401, 403))
        super().__init__(f"{url} answers with {status}: {detail.rstrip('.')}.{hint}")
        self.status, self.detail = status, detail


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
        if not (parts := _ADDRESS.fullmatch(url)):
            raise SkyliftError(f"--server takes an address such as http://127.0.0.1:8080/v1, not {url!r}.")
        if not (key.isascii() and key.isprintable()):
            raise SkyliftError("--api-key has a character that no HTTP header may hold.")
        self.url = url.rstrip("/") + ("" if parts["path"].strip("/") else "/v1")
        self._root, self._key, self._timeout = self.url.removesuffix("/v1"), key, timeout
        self._extras = [{"return_token_ids": True}, {}]  # A strict server refuses the first.
        names = self._call(f"{self.url}/models", None, lambda reply: [str(model["id"]) for model in reply["data"]])
        if (name and name not in names) or (not name and len(names) != 1):
            listed = ", ".join(names[:8]) or "no model"
            raise SkyliftError(f"{self.url} serves {listed}. Name one that it has with --served-model-name.")
        self.name = name or names[0]

    @cached_property
    def properties(self) -> dict[str, Any]:
        """llama.cpp's /props. It is empty on other servers."""
        try:
            found = self._call(f"{self._root}/props", None, dict)
        except SkyliftError:
            return {}
        return found if "chat_template" in found else {}

    def ask(self, probe: Probe, max_tokens: int, forced: int | None = None) -> Reply:
        """The greedy answer. With `forced`, a bias makes that token the likeliest at every step."""
        body = {"model": self.name, **probe.body(), "max_tokens": max_tokens, "temperature": 0}
        body |= {} if forced is None else {"logit_bias": {str(forced): 100}}
        logprobs = {"logprobs": True, "top_logprobs": _TOP} if probe.messages else {"logprobs": _TOP}
        route, refusals = f"{self.url}/{'chat/' * bool(probe.messages)}completions", []
        for extras in [x | y for y in (logprobs, {}) for x in self._extras]:
            try:
                reply = self._call(route, body | extras, _parse)
            except Refused as error:
                refusals.append(error)
            else:
                return self._with_prompt(reply, probe) if self.properties and forced is None else reply
        raise refusals[-1]

    def _with_prompt(self, reply: Reply, probe: Probe) -> Reply:
        """llama.cpp shows the prompt by two routes of its own."""
        text = probe.text
        if probe.messages:
            body = {"model": self.name, **probe.body()}
            text = self._call(f"{self._root}/apply-template", body, lambda found: str(found["prompt"]))
        body = {"model": self.name, "content": text, "add_special": True}
        ids = self._call(f"{self._root}/tokenize", body, lambda found: list(map(int, found["tokens"])))
        # They are the tokens of the request itself only if they are as many.
        return replace(reply, prompt_ids=ids, prompt_text=text) if reply.prompt_count in (None, len(ids)) else reply

    def _call(self, url: str, body: Any, parse: Callable[[Any], T]) -> T:
        request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as reply:
                return parse(json.loads(reply.read(_MAX_REPLY_BYTES)))
        except urllib.error.HTTPError as error:
            raise Refused(url, error.code, _detail(error.read(2000).decode(errors="replace"))) from None
        except (HTTPException, OSError) as error:
            reason = getattr(error, "reason", None) or first_line(error)
            raise SkyliftError(f"{url} does not answer: {reason}. Check --server, and that it has started.") from None
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise SkyliftError(f"the reply of {url} is not OpenAI's ({first_line(error)}). Check --server.") from None


def _detail(body: str) -> str:
    try:
        body = str(json.loads(body)["error"]["message"])
    except (LookupError, TypeError, ValueError):
        body = body or "no reason given"
    return " ".join(body.split())[:300]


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
