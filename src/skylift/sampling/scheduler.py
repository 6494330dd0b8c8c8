"""Continuous batching: which samples are in progress, and where. It touches no tensor."""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skylift.sampling.base import Completion, Request


@dataclass
class Group:
    request: Request
    unfinished: int
    place: int = -1  # of its prompt in the cache
    lanes: list[int] = field(default_factory=list)  # the free ones
    logits: Any = None  # after the prompt
    routes: Any = None
    shift: float = 0  # of the positions after the prompt, by its media


@dataclass
class Running:
    group: Group
    completion: Completion
    stream: np.random.Generator
    routes: list[Any] | None
    slot: int = -1
    lane: int = -1


class Schedule:
    def __init__(self, requests: list[Request], prompts: int, slots: int, lanes: int) -> None:
        self.results = [[Completion() for _ in request.seeds] for request in requests]
        self.running: list[Running] = []
        self._waiting: deque[Running] = deque()
        for request, completions in zip(requests, self.results, strict=True):
            group = Group(request, len(request.seeds), lanes=list(range(lanes)))
            for number, (seed, completion) in enumerate(zip(request.seeds, completions, strict=True)):
                routes: list[Any] | None = [] if number < request.routed else None
                self._waiting.append(Running(group, completion, np.random.default_rng(seed), routes))
        self._places, self._slots = list(range(prompts)), list(range(slots))

    @property
    def done(self) -> bool:
        return not (self.running or self._waiting)

    def admit(self) -> tuple[list[Group], list[Running]]:
        """The prompts to prefill, and the samples that start. Each takes the lowest free place."""
        groups, started = [], []
        while self._waiting and self._slots and (self._places or self._waiting[0].group.place >= 0):
            sample = self._waiting.popleft()
            if sample.group.place < 0:
                sample.group.place = heapq.heappop(self._places)
                groups.append(sample.group)
            sample.slot, sample.lane = heapq.heappop(self._slots), sample.group.lanes.pop()
            started.append(sample)
        self.running += started
        return groups, started

    def release(self) -> list[Running]:
        """The samples that have ended. Their places are free at once."""
        over = [x.completion.stopped or len(x.completion.tokens) >= x.group.request.max_new for x in self.running]
        ended = [sample for sample, is_over in zip(self.running, over, strict=True) if is_over]
        self.running = [sample for sample, is_over in zip(self.running, over, strict=True) if not is_over]
        for sample in ended:
            heapq.heappush(self._slots, sample.slot)
            sample.group.lanes.append(sample.lane)
            sample.group.unfinished -= 1
            if not sample.group.unfinished:
                sample.group.logits = None
                heapq.heappush(self._places, sample.group.place)
        return ended
