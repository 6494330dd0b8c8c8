"""Calls to an OpenAI-style server, such as a judge, a teacher, or one that `skylift verify` checks."""

import json
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from http.client import HTTPException
from typing import Any

from skylift.errors import SkyliftError, first_line

_MAX_REPLY_BYTES = 2**28


class Refused(SkyliftError):
    """The server has answered a request with an error."""

    def __init__(self, message: str, status: int = 0, detail: str = "") -> None:
        super().__init__(message)
        self.status, self.detail = status, detail


class OpenAIClient:
    def __init__(self, address: str, role: str, seconds: float, key: str | None = None) -> None:
        """`address` is the base URL, and then #MODEL if the server has several.

        `key` is what --api-key gave. For a role that has no such flag, the key is in $SKYLIFT_ROLE_KEY.
        """
        url, _, self._named_model = address.partition("#")
        self._url = url.rstrip("/") + ("" if urllib.parse.urlsplit(url).path.strip("/") else "/v1")
        self.name, self._seconds = f"the {role} at {self._url}", seconds
        self._key_source = f"SKYLIFT_{role.upper()}_KEY" if key is None else "--api-key"
        self._key = os.environ.get(self._key_source, "") if key is None else key
        if not (self._key.isascii() and self._key.isprintable()):
            raise SkyliftError(f"{self._key_source} has a character that no HTTP header may hold. Remove it.")

    @cached_property
    def model(self) -> str:
        if self._named_model:
            return self._named_model
        names = self.call("/models", None, lambda reply: [model["id"] for model in reply["data"]])
        if len(names) != 1:
            raise SkyliftError(f"{self.name} has {len(names)} models. Name one: {self._url}#MODEL.")
        return names[0]

    def call(self, path: str, body: Any, parse: Callable[[Any], Any], at_root: bool = False) -> Any:
        """A server's own routes are `at_root`, beside /v1."""
        url = self._url.removesuffix("/v1") if at_root else self._url
        request = urllib.request.Request(url + path, body and json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urllib.request.urlopen(request, timeout=self._seconds) as reply:
                return parse(json.loads(reply.read(_MAX_REPLY_BYTES)))
        except urllib.error.HTTPError as error:
            detail = _detail(error.read(2000).decode(errors="replace"))
            hint = f" Set {self._key_source} to its key." * (error.code == 401)
            raise Refused(f"{self.name} answers with {error.code}: {detail}{hint}", error.code, detail) from None
        except (HTTPException, OSError) as error:
            raise SkyliftError(f"{self.name} does not answer: {first_line(error)}") from None
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise SkyliftError(f"the reply of {self.name} is not OpenAI's: {first_line(error)}") from None


def _detail(body: str) -> str:
    """The message of an error in OpenAI's form, or else the start of whatever was sent."""
    with suppress(LookupError, RecursionError, TypeError, ValueError):
        body = str(json.loads(body)["error"]["message"])
    return " ".join(body.split())[:300]
