"""A sampler on one or more `vllm serve`. It sends token ids, and gets token ids and log-probabilities back."""

import secrets
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from skylift.data.media import sources
from skylift.data.media.data_uris import data_uri
from skylift.data.media.processor import Processor
from skylift.errors import SkyliftError
from skylift.sampling.base import Completion, Engine, Request, SamplingParams
from skylift.sampling.batched_calls import engine_of
from skylift.sampling.vllm_server import VllmServer

_MAX_CONCURRENT_REQUESTS = 256  # vLLM batches the requests that are open at the same time.
_REMEMBERED_PROMPTS = 2**16
_MAX_STOP_TEXTS = 4  # vLLM refuses a request with more.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.01, 2.0  # vLLM refuses a higher one, and silently raises a lower one.
# The server would otherwise take these from its own options, or from the model's generation_config.json.
_UNALTERED_DISTRIBUTION = {
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
}


class VllmSampler:
    def __init__(
        self, addresses: list[str], timeout: float, tokenizer: Any, processor: Processor | None = None
    ) -> None:
        """`processor` is there if prompts may have images."""
        self.servers = [VllmServer(address, timeout) for address in addresses]
        self._tokenizer, self._processor = tokenizer, processor
        # Whether the log-probabilities are taken after the temperature. None until the servers have been probed.
        self.applies_temperature: bool | None = None
        # Each version of an adapter has a new name, so that the prefix cache of the last cannot be taken for its own.
        self.adapter_prefix, self._adapter = f"skylift-{secrets.token_hex(4)}", ""
        self._homes: dict[int, dict[int, VllmServer]] = defaultdict(dict)  # by a prompt's length, and then its hash
        self._placed, self._lock = 0, threading.Lock()

    def _on_each(self, action: Any) -> None:
        with ThreadPoolExecutor(len(self.servers)) as threads:
            list(threads.map(action, self.servers))

    def load(self, weights: Path) -> None:
        self._on_each(lambda server: server.reload(weights))
        self.reset_caches()

    def reset_caches(self) -> None:
        self._on_each(lambda server: server.reset_caches(bool(self._processor)))

    def switch_adapter(self, version: int, folder: Path | None) -> None:
        """Sample from a new version from now on. One rank has its `folder`, and tells the servers."""
        name = f"{self.adapter_prefix}-{version}"
        if folder:
            self._on_each(lambda server: server.load_adapter(name, folder))
            self.unload_adapter()
        self._adapter = name

    def unload_adapter(self) -> None:
        for server in self.servers if self._adapter else ():
            with suppress(SkyliftError):  # It may be gone, and then so is the adapter.
                server.unload_adapter(self._adapter)

    def session(self, with_routes: bool = False) -> AbstractContextManager[Engine]:
        self._homes.clear()
        return engine_of(self.generate, _MAX_CONCURRENT_REQUESTS * len(self.servers))

    def generate(
        self, requests: list[Request], sampling: SamplingParams, server: VllmServer | None = None
    ) -> list[list[Completion]]:
        """Send one request for each sample, so that each has its own seed. vLLM's prefix cache shares the prompt."""
        self._check_temperature(sampling.temperature)
        options = _UNALTERED_DISTRIBUTION | {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "stop": list(sampling.stop_texts[:_MAX_STOP_TEXTS]),
            "stop_token_ids": list(sampling.stop_ids),
            "skip_special_tokens": False,  # A stop text may be a special token.
            "spaces_between_special_tokens": False,
            "logprobs": 0,
        }
        if sampling.top_logprobs:
            raise SkyliftError("an agent cannot ask for top_logprobs under --rl.engine vllm. Use the built-in engine.")

        def complete(server: VllmServer, request: Request, seed: int) -> Completion:
            params = options | {"max_tokens": request.max_new, "seed": seed}
            body = {"model": self._adapter or server.model, "return_token_ids": True}
            if not request.media:
                return server.call("/v1/completions", body | params | {"prompt": request.prompt}, _parse_completion)
            body |= {"sampling_params": params, **self._with_images(request)}
            return server.call("/inference/v1/generate", body, partial(_parse_generated, server, request.prompt))

        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS * len(self.servers)) as threads:
            homes = [server or self._home(request.prompt) for request in requests]
            groups = [
                [threads.submit(complete, home, x, y) for y in x.seeds] for home, x in zip(homes, requests, strict=True)
            ]
            return [[self._cut_at_unsent_stops(sample.result(), sampling) for sample in group] for group in groups]

    def _home(self, prompt: list[int]) -> VllmServer:
        """The server that had an earlier turn of this chat, and so has it cached. New chats go to each in turn."""
        if len(self.servers) == 1:
            return self.servers[0]
        with self._lock:
            if sum(map(len, self._homes.values())) > _REMEMBERED_PROMPTS:
                self._homes.clear()
            lengths = sorted((length for length in self._homes if length < len(prompt)), reverse=True)
            server = next(filter(None, (self._homes[x].get(hash(tuple(prompt[:x]))) for x in lengths)), None)
            self._placed += not server
            server = self._homes[len(prompt)][hash(tuple(prompt))] = (
                server or self.servers[self._placed % len(self.servers)]
            )
            return server

    def _with_images(self, request: Request) -> dict[str, Any]:
        """The server's processor expands each placeholder itself."""
        processor, tokens = self._processor, list(request.prompt)
        assert processor
        for item in reversed(request.media):
            if item.kind != "image":
                raise SkyliftError(
                    f"--rl.engine vllm takes images, and a prompt has {item.kind}. Use the built-in engine."
                )
            before, after = processor.context_of(item)
            tokens[item.start : item.end] = [*before, processor.placeholder(item.kind), *after]
        parts = [{"type": "image_url", "url": data_uri(sources.read(item))} for item in request.media]
        options = {"mm_processor_kwargs": processor.options.processor} if processor.options.processor else {}
        return {"token_ids": tokens, "content_parts": parts, **options}

    def _check_temperature(self, temperature: float) -> None:
        if temperature and not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
            raise SkyliftError(
                f"vLLM cannot sample at temperature {temperature:g}. "
                f"Set --rl.temperature between {_MIN_TEMPERATURE:g} and {_MAX_TEMPERATURE:g}."
            )
        if self.applies_temperature is False and temperature not in (0, 1):
            raise SkyliftError(
                f"vLLM gives log-probabilities from before the temperature, which at {temperature:g} "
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


def _parse_completion(reply: dict[str, Any]) -> Completion:
    (choice,) = reply["choices"]
    return _completion(choice, choice["logprobs"]["token_logprobs"])


def _parse_generated(server: VllmServer, prompt: list[int], reply: dict[str, Any]) -> Completion:
    if reply["prompt_token_ids"] != prompt:
        raise SkyliftError(
            f"vLLM at {server.address} makes {len(reply['prompt_token_ids'])} tokens of a prompt with images, and not "
            f"the trainer's {len(prompt)}. Start it on the same model, with no --mm-processor-kwargs of its own."
        )
    (choice,) = reply["choices"]
    return _completion(choice, [entry["logprob"] for entry in choice["logprobs"]["content"]])


def _completion(choice: dict[str, Any], logprobs: list[float]) -> Completion:
    tokens = choice["token_ids"]
    if not 0 < len(tokens) == len(logprobs) or choice["finish_reason"] not in ("stop", "length"):
        raise ValueError(f"it ends with {choice['finish_reason']}, {len(tokens)} tokens and {len(logprobs)} log-probs")
    return Completion(list(map(int, tokens)), list(map(float, logprobs)), choice["finish_reason"] == "stop")
