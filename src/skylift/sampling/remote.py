"""Generators outside this process. Their weights come through a folder."""

import base64
import json
import os
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from skylift.errors import SkyliftError, first_line
from skylift.sampling.base import Completion, Request, SamplingParams
from skylift.types import MediaItem
from skylift.worker_process import WorkerProcess

_AT_ONCE = 256  # requests that vLLM is given to batch


class SubprocessSampler:
    """The built-in engine in a process of its own, and so with its own threads or its own device."""

    def __init__(
        self, helper: WorkerProcess, options: dict[str, Any], device_index: int | None, with_media: bool
    ) -> None:
        self._helper = helper
        helper.call("start", options, device_index, with_media)

    def load(self, weights: Path) -> None:
        self._helper.call("load", str(weights))

    def generate(self, requests: list[Request], sampling: SamplingParams) -> list[list[Completion]]:
        groups = self._helper.call("generate", list(map(as_record, requests)), asdict(sampling))
        return [[Completion(*sample) for sample in group] for group in groups]


def as_record(request: Request) -> list[Any]:
    def source(medium: MediaItem) -> Any:
        return [base64.b64encode(medium.source).decode()] if isinstance(medium.source, bytes) else str(medium.source)

    media = [(x.kind, x.digest, source(x), x.start, x.end) for x in request.media]
    return [request.prompt, request.seeds, request.max_new, media]


def from_record(prompt: list[int], seeds: list[int], max_new: int, media: list[Any]) -> Request:
    def medium(kind: str, digest: str, source: Any, start: int, end: int) -> MediaItem:
        where = Path(source) if isinstance(source, str) else base64.b64decode(source[0])
        return MediaItem(kind, digest, where, start, np.array(prompt[start:end]))

    return Request(prompt, seeds, max_new, media=tuple(medium(*each) for each in media))


class VllmSampler:
    """A client of `vllm serve`, by the schemas in vllm/entrypoints/openai/completion/protocol.py."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address, self._timeout = address.rstrip("/"), timeout
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # it is inside the cluster
        self._model = self._ask("/v1/models", None, lambda reply: reply["data"][0]["id"])

    def load(self, weights: Path) -> None:
        self._ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}})
        self._ask("/reset_prefix_cache", {})

    def generate(self, requests: list[Request], sampling: SamplingParams) -> list[list[Completion]]:
        """One request for each sample, so that each has its own seed. vLLM's prefix cache shares the prompt."""
        options = {
            "model": self._model,
            "temperature": sampling.temperature,
            "stop": list(sampling.stop_texts),
            "stop_token_ids": list(sampling.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
            # Or the server would take these from the model's generation_config.json.
            **{"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0},
        }

        def one(request: Request, seed: int) -> Completion:
            body = options | {"prompt": request.prompt, "max_tokens": request.max_new, "seed": seed}
            return self._ask("/v1/completions", body, _completion)

        with ThreadPoolExecutor(_AT_ONCE) as threads:
            groups = [[threads.submit(one, request, seed) for seed in request.seeds] for request in requests]
            return [[sample.result() for sample in group] for group in groups]

    def _ask(self, path: str, body: Any, read: Any = None) -> Any:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = urllib.request.Request(
            self._address + path, None if body is None else json.dumps(body).encode(), headers
        )
        try:
            with self._opener.open(request, timeout=self._timeout) as reply:
                return read(json.load(reply)) if read else None
        except urllib.error.HTTPError as error:
            hint = " Start it with VLLM_SERVER_DEV_MODE=1." if error.code == 404 and not read else ""
            said = error.read(300).decode(errors="replace")
            raise SkyliftError(f"vLLM at {self._address} answers {path} with {error.code}: {said}{hint}") from None
        except OSError as error:
            raise SkyliftError(f"--rl.server {self._address} does not answer: {first_line(error)}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise SkyliftError(f"the reply of {self._address} to {path} is not vLLM's: {first_line(error)}") from None


def _completion(reply: dict[str, Any]) -> Completion:
    (choice,) = reply["choices"]
    tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    if not 0 < len(tokens) == len(logprobs) or choice["finish_reason"] not in ("stop", "length"):
        raise ValueError(f"it ends with {choice['finish_reason']}, {len(tokens)} tokens and {len(logprobs)} log-probs")
    return Completion(list(map(int, tokens)), list(map(float, logprobs)), choice["finish_reason"] == "stop")
