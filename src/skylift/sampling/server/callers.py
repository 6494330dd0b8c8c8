"""Who is asking, which decides how a request is sampled and whether it is remembered."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from skylift.models.load import seed_for
from skylift.sampling.base import Request, SamplingParams
from skylift.sampling.server.prompts import Exchange, Prompt
from skylift.sampling.server.protocol import ApiError


class Caller:
    """An ordinary client, which gets what it asks for. An agent under training is a subclass."""

    exchanges: Sequence[Exchange] = ()
    takes_any_model_name = False
    may_echo = True

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around each request."""
        yield

    def sampling(self, asked: SamplingParams, body: Any) -> SamplingParams:
        return asked

    def request(self, prompt: Prompt, body: Any, max_new: int | None, room: int) -> Request:
        """`room` is what the context has left."""
        if max_new and max_new > room:
            length = len(prompt.tokens)
            message = (
                f"This model's maximum context length is {length + room} tokens. The prompt has {length}, "
                f"which leaves {room} and not {max_new}."
            )
            raise ApiError(400, message, "max_tokens", "context_length_exceeded")
        seed = secrets.randbits(63) if body.seed is None else body.seed
        seeds = [seed_for(seed, str(number)) for number in range(body.n)]
        return Request(prompt.tokens, seeds, max_new or room, media=prompt.media)

    def answered(self, choices: list[Any]) -> None:
        """Called when a request's choices are whole, before the client sees their end."""
