"""A client of `vllm serve`: it samples through /v1/completions, and sends new weights through a shared folder."""

import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from typing import Any

from skylift.errors import SkyliftError, first_line
from skylift.sampling.base import Completion, Request, SamplingParams

_MAX_CONCURRENT_REQUESTS = 256  # vLLM batches the requests that are open at the same time.
_MAX_STOP_TEXTS = 4  # vLLM refuses a request with more.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.01, 2.0  # vLLM refuses a higher one, and silently raises a lower one.
_RESET_ATTEMPTS, _RESET_PAUSE_SECONDS = 20, 0.5
# The server would otherwise take these from its own options, or from the model's generation_config.json.
_UNALTERED_DISTRIBUTION = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
}
_DEV_MODE = "Start it with VLLM_SERVER_DEV_MODE=1."
_RELOAD_FAILED = (
    "Its log has the cause. It must see the run folder at the same path. If its workers have no reload_weights, as "
    "in some device plug-ins up to 0.23, put Skylift's examples/vllm_reload.py on its PYTHONPATH and start it with "
    "--worker-extension-cls vllm_reload.ReloadWeights."
)
_HINTS = {  # by route and status
    ("/v1/models", 401): "Set VLLM_API_KEY to its key.",
    ("/collective_rpc", 404): _DEV_MODE,
    ("/collective_rpc", 500): _RELOAD_FAILED,
    ("/collective_rpc", 501): _RELOAD_FAILED,
    ("/reset_prefix_cache", 404): _DEV_MODE,
}


class VllmSampler:
    def __init__(self, address: str, timeout: float, tokenizer: Any) -> None:
        self.address, self._timeout, self._tokenizer = address.rstrip("/"), timeout, tokenizer
        # Whether its log-probabilities are taken after the temperature. None until it has been probed.
        self.applies_temperature: bool | None = None
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # The server is in the cluster.
        self._model = self._call("/v1/models", None, lambda reply: reply["data"][0]["id"])

    def load(self, weights: Path) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}
        self._call("/collective_rpc", body, lambda _: None)
        # The reset fails while a request holds a block. Older servers do not tell, and reply with no body.
        for _ in range(_RESET_ATTEMPTS):
            if self._call("/reset_prefix_cache", {}, lambda reply: reply is None or reply["success"]):
                return
            time.sleep(_RESET_PAUSE_SECONDS)
        raise SkyliftError(
            f"vLLM at {self.address} cannot reset its prefix cache, which holds results of the old weights. "
            "Stop its other clients, or restart it; the same command resumes."
        )

    def generate(self, requests: list[Request], sampling: SamplingParams) -> list[list[Completion]]:
        """Send one request for each sample, so that each has its own seed. vLLM's prefix cache shares the prompt."""
        self._check_temperature(sampling.temperature)
        options = _UNALTERED_DISTRIBUTION | {
            "model": self._model,
            "temperature": sampling.temperature,
            "stop": list(sampling.stop_texts[:_MAX_STOP_TEXTS]),
            "stop_token_ids": list(sampling.stop_ids),
            "skip_special_tokens": False,  # A stop text may be a special token.
            "spaces_between_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
        }

        def complete(request: Request, seed: int) -> Completion:
            body = options | {"prompt": request.prompt, "max_tokens": request.max_new, "seed": seed}
            return self._call("/v1/completions", body, _parse_completion)

        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as threads:
            groups = [[threads.submit(complete, request, seed) for seed in request.seeds] for request in requests]
            return [[self._cut_at_unsent_stops(sample.result(), sampling) for sample in group] for group in groups]

    def _check_temperature(self, temperature: float) -> None:
        if temperature and not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
            raise SkyliftError(
                f"vLLM cannot sample at temperature {temperature:g}. "
                f"Set --rl.temperature between {_MIN_TEMPERATURE:g} and {_MAX_TEMPERATURE:g}."
            )
        if self.applies_temperature is False and temperature not in (0, 1):
            raise SkyliftError(
                f"vLLM at {self.address} gives log-probabilities from before the temperature, which at {temperature:g} "
                "would skew the importance weights. Start it with --logprobs-mode processed_logprobs, or set "
                "--rl.temperature 1."
            )

    def _cut_at_unsent_stops(self, completion: Completion, sampling: SamplingParams) -> Completion:
        """The server runs on past the stop texts that it was not sent. The tokens before them are the same."""
        unsent = sampling.stop_texts[_MAX_STOP_TEXTS:]
        text = self._tokenizer.decode(completion.tokens) if unsent else ""
        if found := tuple(stop for stop in unsent if stop in text):
            cut, sampling = Completion(), replace(sampling, stop_texts=found)
            for token, logprob in zip(completion.tokens, completion.logprobs, strict=True):
                cut.add(token, logprob, sampling, self._tokenizer)
                if cut.stopped:
                    return cut
        return completion

    def _call(self, path: str, body: Any, parse: Callable[[Any], Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = urllib.request.Request(
            self.address + path, None if body is None else json.dumps(body).encode(), headers
        )
        try:
            with self._opener.open(request, timeout=self._timeout) as reply:
                return parse(json.loads(reply.read() or "null"))
        except urllib.error.HTTPError as error:
            detail, hint = " ".join(error.read(300).decode(errors="replace").split()), _HINTS.get((path, error.code))
            message = f"vLLM at {self.address} answers {path} with {error.code}: {detail}"
            raise SkyliftError(f"{message} {hint}" if hint else message) from None
        except (HTTPException, OSError) as error:
            raise SkyliftError(f"--rl.server {self.address} does not answer: {first_line(error)}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise SkyliftError(f"the reply of {self.address} to {path} is not vLLM's: {first_line(error)}") from None


def _parse_completion(reply: dict[str, Any]) -> Completion:
    (choice,) = reply["choices"]
    tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    if not 0 < len(tokens) == len(logprobs) or choice["finish_reason"] not in ("stop", "length"):
        raise ValueError(f"it ends with {choice['finish_reason']}, {len(tokens)} tokens and {len(logprobs)} log-probs")
    return Completion(list(map(int, tokens)), list(map(float, logprobs)), choice["finish_reason"] == "stop")
