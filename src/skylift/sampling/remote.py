"""The local sampler in another process. It loads new weights from a folder."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from skylift.sampling.base import Completion, Engine, Request, SamplingParams
from skylift.sampling.batched_calls import engine_of
from skylift.types import MediaItem
from skylift.worker_process import WorkerProcess


class SubprocessSampler:
    """The local sampler in a worker process, where it has its own threads or its own device."""

    def __init__(self, worker: WorkerProcess, options: dict[str, Any], device: int | None, with_media: bool) -> None:
        self._worker = worker
        worker.call("start", options, device, with_media)

    def load(self, weights: Path) -> None:
        self._worker.call("load", str(weights))

    def generate(self, requests: list[Request], sampling: SamplingParams) -> list[list[Completion]]:
        unrouted = [request_to_json(replace(request, routed=0)) for request in requests]
        groups = self._worker.call("generate", unrouted, asdict(sampling))
        return [[Completion(**sample) for sample in group] for group in groups]

    @contextmanager
    def session(self, with_routes: bool = False) -> Iterator[Engine]:
        self._worker.call("open_session")
        with engine_of(self.generate, 1) as engine:
            yield engine
        self._worker.call("close_session")


def request_to_json(request: Request) -> list[Any]:
    return [request.prompt, request.seeds, request.max_new, request.routed, media_to_json(request.media)]


def request_from_json(prompt: list[int], seeds: list[int], max_new: int, routed: int, media: list[Any]) -> Request:
    return Request(prompt, seeds, max_new, routed, media_from_json(media, prompt))


def media_to_json(media: tuple[MediaItem, ...]) -> list[Any]:
    """The source of an item is its path, or its bytes in base64 inside a list."""
    sources = ([base64.b64encode(x.source).decode()] if isinstance(x.source, bytes) else str(x.source) for x in media)
    return [(x.kind, x.digest, source, x.start, x.end) for x, source in zip(media, sources, strict=True)]


def media_from_json(media: list[Any], tokens: list[int]) -> tuple[MediaItem, ...]:
    items = []
    for kind, digest, source, start, end in media:
        source = Path(source) if isinstance(source, str) else base64.b64decode(source[0])
        items.append(MediaItem(kind, digest, source, start, np.array(tokens[start:end])))
    return tuple(items)
