"""The routes, as an ASGI application."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from skylift.data.read_options import ReadOptions
from skylift.sampling.base import Completion, Job, SamplingParams
from skylift.sampling.server import protocol
from skylift.sampling.server.answers import ChatChoice, TextChoice
from skylift.sampling.server.callers import Caller
from skylift.sampling.server.job_queue import JobQueue
from skylift.sampling.server.prompts import Prompt, PromptEncoder
from skylift.sampling.server.protocol import ApiError, ChatRequest, CompletionRequest

MAX_REQUESTS = 1024  # that are open at a time, running or waiting
_BODY_SECONDS = 60
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for /v1/completions
_LEAST_TEMPERATURE = 1e-5  # Dividing by less would overflow, and is as good as greedy.


class Api:
    def __init__(
        self, name: str, reading: ReadOptions, stop_ids: list[int], with_media: bool, identify: Callable[[str], Caller]
    ) -> None:
        """`identify` takes the API key, which is empty if there is none, and raises ApiError if it is wrong."""
        self.name, self.jobs, self._identify = name, JobQueue(), identify
        self._reading, self._stop_ids = reading, tuple(dict.fromkeys(stop_ids))
        self.encoder = PromptEncoder(reading, self._stop_ids, with_media)
        self._encoding_thread, self._created = ThreadPoolExecutor(1), int(time.time())
        self._open, self._generations = 0, set[_Generation]()
        routes = [
            Route("/health", lambda _: Response()),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/chat/completions", _Endpoint(partial(self._generate, ChatRequest)), methods=["POST"]),
            Route("/v1/completions", _Endpoint(partial(self._generate, CompletionRequest)), methods=["POST"]),
        ]
        self.app = Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException, 500), _error))

    def fail_all(self, error: ApiError) -> None:
        """End every request that is being generated. Any thread may call this."""
        for generation in self._generations.copy():
            generation.fail(error)

    def _caller(self, request: Request) -> Caller:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        return self._identify(key.strip() if scheme.lower() == "bearer" else "")

    def _check_name(self, name: str) -> None:
        if name and name != self.name:
            message = f"The model {name[:200]!r} does not exist here. This server has {self.name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    async def _models(self, request: Request) -> Response:
        self._caller(request)
        self._check_name(name := request.path_params.get("name", ""))
        model = {"id": self.name, "object": "model", "created": self._created, "owned_by": "skylift"}
        model["max_model_len"] = self._reading.max_length
        return JSONResponse(model if name else {"object": "list", "data": [model]})

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        if self._open >= MAX_REQUESTS:
            raise ApiError(429, f"{MAX_REQUESTS} requests are open already. Try again later.", code="queue_full")
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    async def _generate(self, kind: Any, request: Request, send: Send) -> None:
        caller = self._caller(request)
        with ExitStack() as stack:
            stack.enter_context(self._admitted())
            stack.enter_context(caller.calling())
            try:
                data = await asyncio.wait_for(_read_body(request), _BODY_SECONDS)
            except asyncio.TimeoutError:
                raise ApiError(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
            loop = asyncio.get_running_loop()
            body, prompts = await loop.run_in_executor(self._encoding_thread, self._read, kind, data, caller)
            generation = self._start(body, prompts, caller)
            self._generations.add(generation)
            stack.callback(self._generations.remove, generation)
            stack.callback(generation.cancel)
            stack.callback(loop.create_task(generation.cancel_on_disconnect(request.receive)).cancel)
            for job in generation.jobs:
                self.jobs.put(job)
            await self._respond(generation, body, request, send)

    def _read(self, kind: Any, data: bytes, caller: Caller) -> tuple[Any, list[Prompt]]:
        body, raw = protocol.read_request(kind, data)
        if not caller.takes_any_model_name:
            self._check_name(body.model)
        if isinstance(body, ChatRequest):
            return body, [self.encoder.chat(body, raw.get("tools") or [], list(caller.exchanges))]
        if body.echo and not caller.may_echo:
            raise ApiError(400, "An agent under training cannot use echo.", "echo")
        is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        prompts = [body.prompt] if is_one else body.prompt
        if len(prompts) * body.n > protocol.MAX_CHOICES:
            raise ApiError(400, f"The prompts times n may be at most {protocol.MAX_CHOICES}.", "n")
        return body, [self.encoder.completion(prompt, list(caller.exchanges)) for prompt in prompts]

    def _sampling(self, body: Any) -> SamplingParams:
        if not all(0 <= token < self._reading.vocabulary for token in body.logit_bias):
            raise ApiError(400, f"Token ids must lie from 0 to {self._reading.vocabulary - 1}.", "logit_bias")
        is_chat = isinstance(body, ChatRequest)
        if is_chat and body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return SamplingParams(
            body.temperature if body.temperature >= _LEAST_TEMPERATURE else 0.0,
            max(body.top_k, 0),
            body.top_p,
            self._stop_ids,
            body.stop_texts,
            min(body.top_logprobs if is_chat else body.logprobs or 0, self._reading.vocabulary),
            body.presence_penalty,
            body.frequency_penalty,
            tuple(body.logit_bias.items()),
        )

    def _start(self, body: Any, prompts: list[Prompt], caller: Caller) -> "_Generation":
        sampling, is_chat = caller.sampling(self._sampling(body), body), isinstance(body, ChatRequest)
        generation = _Generation(caller, body.stream)
        for prompt in prompts:
            room = self._reading.max_length - len(prompt.tokens)
            default = None if is_chat else min(_DEFAULT_COMPLETION_TOKENS, room)
            max_new = getattr(body, "max_completion_tokens", None) or body.max_tokens or default
            job = generation.add(caller.request(prompt, body, max_new, room), sampling)
            if not is_chat and body.echo:
                job.scored_prompt = Completion() if body.logprobs is not None else None
            for seed, completion in zip(job.request.seeds, job.completions, strict=True):
                common = len(generation.choices), prompt, completion, sampling, self._reading.tokenizer
                if is_chat:
                    name, parser = f"{seed}/{len(prompt.tokens)}", self.encoder.parser
                    choice: Any = ChatChoice(*common, parser=parser, parallel_calls=body.parallel_tool_calls, name=name)
                else:
                    as_ids = body.return_tokens_as_token_ids
                    choice = TextChoice(*common, echo=body.echo, scored_prompt=job.scored_prompt, as_ids=as_ids)
                generation.choices.append(choice)
        return generation

    async def _respond(self, generation: "_Generation", body: Any, request: Request, send: Send) -> None:
        is_chat = isinstance(body, ChatRequest)
        head = {"id": ("chatcmpl-" if is_chat else "cmpl-") + secrets.token_hex(12), "created": int(time.time())}
        head |= {
            "model": self.name,
            "object": "chat.completion" + ".chunk" * body.stream if is_chat else "text_completion",
        }

        def shown(choice: Any) -> dict[str, Any]:
            fields = choice.shown(body.stream, body.logprobs if is_chat else body.logprobs is not None)
            tokens = fields.pop("token_ids")
            return fields | ({"token_ids": tokens} if body.return_token_ids else {})

        prompt = {"prompt_token_ids": generation.jobs[0].request.prompt} if body.return_token_ids else {}
        if not body.stream:
            async for _ in generation.updates():
                pass
            whole = head | prompt | {"choices": list(map(shown, generation.choices)), "usage": generation.usage()}
            return await Response(json.dumps(whole), media_type="application/json")(
                request.scope, request.receive, send
            )

        async def event(data: Any, is_last: bool = False) -> None:
            text = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for choice in generation.updates():
                await event(head | prompt | {"choices": [shown(choice)]})
                prompt = {}
            if body.stream_options.include_usage:
                await event(head | {"choices": [], "usage": generation.usage()})
        except ApiError as error:
            await event(error.body)
        await event("[DONE]", is_last=True)


class _Generation:
    """The jobs of one request, as the event loop sees them."""

    def __init__(self, caller: Caller, streams: bool) -> None:
        self.jobs: list[Job] = []
        self.choices: list[Any] = []
        self._caller, self._streams, self._loop = caller, streams, asyncio.get_running_loop()
        self._changed, self._unfinished = asyncio.Event(), 0
        self._progress: dict[int, int] = {}  # the length of each completion, by its id
        self._error: Exception | None = None

    def add(self, request: Any, sampling: SamplingParams) -> Job:
        job = Job(request, sampling)

        def on_token(completion: Completion) -> None:
            if self._streams and not completion.stopped and len(completion.tokens) < request.max_new:
                self._tell(self._advance, id(completion), len(completion.tokens))

        job.on_token, job.on_done = on_token, partial(self._tell, self._finish)
        self.jobs.append(job)
        self._unfinished += 1
        return job

    def _tell(self, callback: Callable[..., None], *arguments: Any) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _advance(self, completion: int, length: int) -> None:
        self._progress[completion] = length
        self._changed.set()

    def _finish(self) -> None:
        self._unfinished -= 1
        self._changed.set()

    def _fail(self, error: Exception) -> None:
        self._error = error
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self.cancel()
        self._tell(self._fail, error)

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancelled, job.on_token, job.on_done = True, lambda _: None, lambda: None

    async def cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._fail(ClientDisconnect())

    async def updates(self) -> AsyncIterator[Any]:
        """Each choice whenever it has grown, and once more when all are whole."""
        while self._unfinished:
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            for choice in self.choices:
                if (length := self._progress.get(id(choice.completion), 0)) > choice.length:
                    choice.length = length
                    yield choice
        for choice in self.choices:
            choice.length, choice.is_final = len(choice.completion.tokens), True
        self._caller.answered(self.choices)
        for choice in self.choices:
            yield choice

    def usage(self) -> dict[str, Any]:
        prompt, cached = sum(len(x.request.prompt) for x in self.jobs), sum(x.cached_tokens for x in self.jobs)
        completion = sum(choice.length for choice in self.choices)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


class _Endpoint:
    """A handler that sends its own response, so that it cleans up in one place however the client leaves."""

    def __init__(self, handler: Callable[[Request, Send], Any]) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await self._handler(Request(scope, receive), send)


async def _read_body(request: Request) -> bytes:
    data, too_large = bytearray(), ApiError(413, f"A body may have {protocol.MAX_BODY_BYTES >> 20} MiB at most.")
    if int(request.headers.get("content-length") or 0) > protocol.MAX_BODY_BYTES:
        raise too_large
    async for chunk in request.stream():
        data += chunk
        if len(data) > protocol.MAX_BODY_BYTES:
            raise too_large
    return bytes(data)


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server failed on this request. Its log has the cause.")
    return Response(json.dumps(error.body), error.status, media_type="application/json")
