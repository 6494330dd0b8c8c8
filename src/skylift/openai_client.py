"""Calls to an OpenAI-style server that a run depends on, such as a judge or a teacher."""

import json
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from functools import cached_property
from http.client import HTTPException
from typing import Any

from skylift.errors import SkyliftError, first_line

_MAX_REPLY_BYTES = 2**28


class OpenAIClient:
    def __init__(self, address: str, role: str, seconds: float) -> None:
        """`address` is the base URL, and then #MODEL if the server has several. Its key is in $SKYLIFT_ROLE_KEY."""
        url, _, self._named_model = address.partition("#")
        self._url = url.rstrip("/") + ("" if urllib.parse.urlsplit(url).path.strip("/") else "/v1")
        self.name, self._variable, self._seconds = f"the {role} at {self._url}", f"SKYLIFT_{role.upper()}_KEY", seconds

    @cached_property
    def model(self) -> str:
        if self._named_model:
            return self._named_model
        names = self.call("/models", None, lambda reply: [model["id"] for model in reply["data"]])
        if len(names) != 1:
            raise SkyliftError(f"{self.name} has {len(names)} models. Name one: {self._url}#MODEL.")
        return names[0]

    def call(self, path: str, body: Any, parse: Callable[[Any], Any]) -> Any:
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if key := os.environ.get(self._variable):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=self._seconds) as reply:
                return parse(json.loads(reply.read(_MAX_REPLY_BYTES)))
        except urllib.error.HTTPError as error:
            detail = " ".join(error.read(300).decode(errors="replace").split())
            hint = f" Set {self._variable} to its key." * (error.code == 401)
            raise SkyliftError(f"{self.name} answers with {error.code}: {detail}{hint}") from None
        except (HTTPException, OSError) as error:
            raise SkyliftError(f"{self.name} does not answer: {first_line(error)}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise SkyliftError(f"the reply of {self.name} is not OpenAI's: {first_line(error)}") from None
