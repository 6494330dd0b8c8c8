"""The local sampler in another process. It loads new weights from a folder."""

import base64
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from skylift.sampling.base import Completion, Request, SamplingParams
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
