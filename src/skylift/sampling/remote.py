"""Samplers that run outside this process. They load new weights from a folder."""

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

_MAX_CONCURRENT_REQUESTS = 256  # vLLM batches the requests that are open at the same time.


class SubprocessSampler:
    """The local sampler in a worker process, where it has its own threads or its own device."""

    def __init__(self, worker: WorkerProcess, options: dict[str, Any], device: int | None, with_media: bool) -> None:
        self._worker = worker
        worker.call("start", options, device, with_media)

    def load(self, weights: Path) -> None:
        self._worker.call("load", str(weights))

    def generate(self, requests: list[Request], sampling: SamplingParams) -> list[list[Completion]]:
        groups = self._worker.call("generate", list(map(request_to_json, requests)), asdict(sampling))
        return [[Completion(*sample) for sample in group] for group in groups]


def request_to_json(request: Request) -> list[Any]:
    """The request as JSON values. The source of a media item is its path, or its bytes in base64 inside a list."""
    media = []
    for item in request.media:
        source = [base64.b64encode(item.source).decode()] if isinstance(item.source, bytes) else str(item.source)
        media.append((item.kind, item.digest, source, item.start, item.end))
    return [request.prompt, request.seeds, request.max_new, media]


def request_from_json(prompt: list[int], seeds: list[int], max_new: int, media: list[Any]) -> Request:
    items = []
    for kind, digest, source, start, end in media:
        source = Path(source) if isinstance(source, str) else base64.b64decode(source[0])
        items.append(MediaItem(kind, digest, source, start, np.array(prompt[start:end])))
    return Request(prompt, seeds, max_new, media=tuple(items))


class VllmSampler:
    """A client of `vllm serve`. It follows the schemas in vllm/entrypoints/openai/completion/protocol.py."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address, self._timeout = address.rstrip("/"), timeout
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # The server is in the cluster.
        self._model = self._call("/v1/models", None, lambda reply: reply["data"][0]["id"])

    def load(self, weights: Path) -> None:
        self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}})
        self._call("/reset_prefix_cache", {})

    def generate(self, requests: list[Request], sampling: SamplingParams) -> list[list[Completion]]:
        """Send one request for each sample, so that each has its own seed. vLLM's prefix cache shares the prompt."""
        options = {
            "model": self._model,
            "temperature": sampling.temperature,
            "stop": list(sampling.stop_texts),
            "stop_token_ids": list(sampling.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
            # Otherwise the server would take these from the model's generation_config.json.
            **{"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0},
        }

        def complete(request: Request, seed: int) -> Completion:
            body = options | {"prompt": request.prompt, "max_tokens": request.max_new, "seed": seed}
            return self._call("/v1/completions", body, _parse_completion)

        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as threads:
            groups = [[threads.submit(complete, request, seed) for seed in request.seeds] for request in requests]
            return [[sample.result() for sample in group] for group in groups]

    def _call(self, path: str, body: Any, parse: Any = None) -> Any:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = urllib.request.Request(self._address + path, headers=headers)
        try:
            with self._opener.open(
                request, None if body is None else json.dumps(body).encode(), self._timeout
            ) as reply:
                return parse(json.load(reply)) if parse else None
        except urllib.error.HTTPError as error:
            hint = " Start it with VLLM_SERVER_DEV_MODE=1." if error.code == 404 and not parse else ""
            detail = error.read(300).decode(errors="replace")
            raise SkyliftError(f"vLLM at {self._address} answers {path} with {error.code}: {detail}{hint}") from None
        except OSError as error:
            raise SkyliftError(f"--rl.server {self._address} does not answer: {first_line(error)}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise SkyliftError(f"the reply of {self._address} to {path} is not vLLM's: {first_line(error)}") from None


def _parse_completion(reply: dict[str, Any]) -> Completion:
    (choice,) = reply["choices"]
    tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    if not 0 < len(tokens) == len(logprobs) or choice["finish_reason"] not in ("stop", "length"):
        raise ValueError(f"it ends with {choice['finish_reason']}, {len(tokens)} tokens and {len(logprobs)} log-probs")
    return Completion(list(map(int, tokens)), list(map(float, logprobs)), choice["finish_reason"] == "stop")
