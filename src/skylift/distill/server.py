"""A teacher behind a server, such as vLLM or `skylift serve`, that gives a prompt's log-probabilities."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from skylift.errors import SkyliftError
from skylift.openai_client import OpenAIClient
from skylift.types import Sequence

_CALLS_AT_ONCE = 16
_PROBE = "Skylift checks 12,345 tokenizers:\n\n\tnaïve café, 你好。"
_ID = "token_id:"


class TeacherServer:
    def __init__(self, address: str, seconds: float) -> None:
        self._client = OpenAIClient(address, "teacher", seconds)

    def _echo(self, prompt: str | list[int], k: int) -> tuple[list[int], list[float], list[dict[int, float]]]:
        """For each token of the prompt: its id, its log-probability, and those of the likeliest in its place."""

        def parse(reply: Any) -> Any:
            found, count = reply["choices"][0].get("logprobs") or {}, reply["usage"]["prompt_tokens"]
            names = found.get("tokens", [])[:count]
            if len(names) < count or not all(name.startswith(_ID) for name in names):
                raise SkyliftError(
                    f"{self._client.name} does not give a prompt's log-probabilities with their token ids. "
                    "Serve the teacher with vLLM or `skylift serve`."
                )
            top = [
                {int(x.removeprefix(_ID)): y for x, y in (row or {}).items()} for row in found["top_logprobs"][:count]
            ]
            return [int(name.removeprefix(_ID)) for name in names], found["token_logprobs"][:count], top

        body = {"model": self._client.model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": k}
        return self._client.call("/completions", body | {"echo": True, "return_tokens_as_token_ids": True}, parse)

    def check(self, tokenizer: Any, k: int) -> None:
        """Fail unless the server answers, allows `k`, and has this tokenizer."""
        if self._echo(_PROBE, k)[0] != tokenizer.encode(_PROBE):
            raise SkyliftError(
                f"{self._client.name} has another tokenizer than {tokenizer.name_or_path}. "
                "Name a model that has the server's with --distill.tokenizer."
            )

    def score(self, sequences: list[Sequence], k: int) -> list[np.ndarray]:
        """For each, [supervised tokens, 1 + 2 * k]: the token's log-probability, the highest, and their tokens."""

        def one(sequence: Sequence) -> np.ndarray:
            tokens, logprobs, top = self._echo(sequence.tokens.tolist(), max(k, 1))
            if tokens != sequence.tokens.tolist():
                raise SkyliftError(f"{self._client.name} has changed the tokens of a prompt. Turn off its truncation.")
            rows = []
            for position in np.flatnonzero(sequence.mask):
                best = sorted(top[position].items(), key=lambda pair: -pair[1])[:k]
                best += [(-1, -math.inf)] * (k - len(best))
                rows.append([logprobs[position], *(value for _, value in best), *(token for token, _ in best)])
            return np.array(rows, np.float32).reshape(-1, 1 + 2 * k)

        with ThreadPoolExecutor(_CALLS_AT_ONCE) as threads:
            return list(threads.map(one, sequences))
