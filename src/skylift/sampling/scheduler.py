"""Continuous batching: a waiting sample starts as soon as a slot of the KV cache is free. No tensor is touched here."""

import heapq
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from skylift.sampling.base import Completion, Request


@dataclass
class SampleGroup:
    """The samples of one request. Their prompt is prefilled once and has one slot in the KV cache."""

    request: Request
    unfinished: int
    free_indices: list[int]  # The values of `index_in_group` that no running sample has.
    prompt_slot: int = -1
    next_logits: Any = None  # [vocabulary], for the first token after the prompt.
    prompt_routes: Any = None  # [prompt tokens, MoE layers, top k], if the experts are being recorded.
    position_shift: float = 0  # Under multimodal RoPE, media move the positions of the tokens after them.


@dataclass
class SampleState:
    group: SampleGroup
    completion: Completion
    rng: np.random.Generator
    routes: list[Any] | None  # The experts of each decoded token, or None if they are not recorded.
    slot: int = -1
    index_in_group: int = -1


class Scheduler:
    def __init__(self, requests: list[Request], prompt_slots: int, sample_slots: int, group_size: int) -> None:
        self.results = [[Completion() for _ in request.seeds] for request in requests]
        self.running: list[SampleState] = []
        self.waiting: deque[SampleState] = deque()
        for request, completions in zip(requests, self.results, strict=True):
            group = SampleGroup(request, len(request.seeds), list(range(group_size)))
            for number, (seed, completion) in enumerate(zip(request.seeds, completions, strict=True)):
                routes: list[Any] | None = [] if number < request.routed else None
                self.waiting.append(SampleState(group, completion, np.random.default_rng(seed), routes))
        # These are heaps. Taking the lowest free slot keeps the part of the cache that attention reads small.
        self._free_prompt_slots, self._free_slots = list(range(prompt_slots)), list(range(sample_slots))

    def admit(self) -> tuple[list[SampleGroup], list[SampleState]]:
        """Start every waiting sample that has room. Return the groups that need a prefill, and the new samples."""
        groups, started = [], []
        while self.waiting and self._free_slots and (self._free_prompt_slots or self.waiting[0].group.prompt_slot >= 0):
            sample = self.waiting.popleft()
            if sample.group.prompt_slot < 0:
                sample.group.prompt_slot = heapq.heappop(self._free_prompt_slots)
                groups.append(sample.group)
            sample.slot, sample.index_in_group = heapq.heappop(self._free_slots), sample.group.free_indices.pop()
            started.append(sample)
        self.running += started
        return groups, started

    def release_finished(self) -> None:
        """Free the slots of the samples that have stopped or reached their length limit."""
        running, self.running = self.running, []
        for sample in running:
            group, completion = sample.group, sample.completion
            if not completion.stopped and len(completion.tokens) < group.request.max_new:
                self.running.append(sample)
                continue
            if sample.routes is not None and group.prompt_routes is not None:
                completion.routes = np.concatenate([group.prompt_routes, *sample.routes])
            heapq.heappush(self._free_slots, sample.slot)
            group.free_indices.append(sample.index_in_group)
            group.unfinished -= 1
            if not group.unfinished:
                group.next_logits = None
                heapq.heappush(self._free_prompt_slots, group.prompt_slot)
