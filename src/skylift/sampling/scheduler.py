"""Continuous batching: a waiting sample starts as soon as a slot of the KV cache is free. No tensor is touched here."""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skylift.data.batching.tree import common_length
from skylift.sampling.base import Completion, Job, Request
from skylift.sampling.kv_cache import CacheSize
from skylift.types import prefix_keys


@dataclass(eq=False)
class PromptSlot:
    """A prompt in the KV cache. Every sample that starts with it, or with a part of it, reads it from there."""

    index: int
    keys: np.ndarray
    free_indices: list[int]  # A heap of the values of `index_in_group` that no running sample has.
    groups: int = 0  # how many use it


@dataclass(eq=False)
class SampleGroup:
    """The samples of one request, whose prompt is prefilled once."""

    job: Job
    request: Request  # The job's, but for a sample that was preempted.
    keys: np.ndarray  # as `prefix_keys` gives them
    unfinished: int
    prompt_slot: Any = None
    shared_length: int = 0  # Tokens in the prompt slot. The rest of the prompt is at the start of each sample's slot.
    sample_slots: list[int] = field(default_factory=list)
    next_logits: Any = None  # [vocabulary], for the first token after the prompt.
    prompt_routes: Any = None  # [prompt tokens, MoE layers, top k], if the experts are being recorded.
    position_shift: float = 0  # Under multimodal RoPE, media move the positions of the tokens after them.

    @classmethod
    def of(cls, job: Job, request: Request, samples: int) -> "SampleGroup":
        return cls(job, request, prefix_keys(np.array(request.prompt, np.int64), request.media), samples)

    @property
    def owns_prompt_slot(self) -> bool:
        return self.prompt_slot.keys is self.keys

    @property
    def private_length(self) -> int:
        return len(self.keys) - self.shared_length


@dataclass(eq=False)
class SampleState:
    group: SampleGroup
    number: int
    completion: Completion
    rng: np.random.Generator
    routes: list[Any] = field(default_factory=list)  # The experts of each decoded token, if they are recorded.
    slot: int = -1
    index_in_group: int = -1

    @property
    def after_prompt(self) -> int:
        """How many of its tokens follow the prompt of its group."""
        return len(self.group.job.request.prompt) + len(self.completion.tokens) - len(self.group.keys)


class Scheduler:
    def __init__(
        self,
        prompt_slots: int,
        sample_slots: int,
        group_size: int,
        fits: Callable[[CacheSize], bool] | None = None,
        shares_slots: bool = False,
    ) -> None:
        """`fits` says if the cache may grow to a size. With `shares_slots`, a request may read another's prompt."""
        self.running: list[SampleState] = []
        self.waiting: deque[SampleState] = deque()
        self._group_size, self._fits, self._shares_slots = group_size, fits, shares_slots
        self._prompt_slots: list[PromptSlot] = []
        # These are heaps. Taking the lowest free slot keeps the part of the cache that attention reads small.
        self._free_prompt_slots, self._free_slots = list(range(prompt_slots)), list(range(sample_slots))

    def add(self, job: Job) -> None:
        group = SampleGroup.of(job, job.request, len(job.completions))
        for number, (seed, completion) in enumerate(zip(job.request.seeds, job.completions, strict=True)):
            self.waiting.append(SampleState(group, number, completion, np.random.default_rng(seed)))

    def admit(self) -> tuple[list[SampleGroup], list[SampleState]]:
        """Start every waiting sample that has room. Return the groups that need a prefill, and the new samples."""
        groups, before = [], len(self.running)
        while self.waiting and self._free_slots:
            group = self.waiting[0].group
            if not group.prompt_slot:
                if not self._place(group):
                    break
                groups.append(group)
            elif not group.prompt_slot.free_indices or (group.owns_prompt_slot and not self._has_room(group, 0, 1)):
                break
            self.running.append(sample := self.waiting.popleft())
            sample.slot, sample.index_in_group = map(heapq.heappop, (self._free_slots, group.prompt_slot.free_indices))
            group.sample_slots.append(sample.slot)
        return groups, self.running[before:]

    def _place(self, group: SampleGroup) -> bool:
        """Give the group a prompt slot. It shares one if that leaves less to copy and to read than it saves."""
        length, count = len(group.keys), group.unfinished
        may_share = self._shares_slots and count <= len(self._free_slots)
        open_slots = [x for x in self._prompt_slots if may_share and count <= len(x.free_indices)]
        common = [common_length(x.keys, group.keys) for x in open_slots]
        shared = max(common, default=0)
        if count * (length - shared) <= shared and self._has_room(group, length - shared, count):
            group.prompt_slot, group.shared_length = open_slots[common.index(shared)], shared
        elif self._free_prompt_slots and self._has_room(group, 0, 1):
            slot = PromptSlot(heapq.heappop(self._free_prompt_slots), group.keys, list(range(self._group_size)))
            self._prompt_slots.append(slot)
            group.prompt_slot, group.shared_length = slot, length
        else:
            return False
        group.prompt_slot.groups += 1
        return True

    def _has_room(self, group: SampleGroup, private_length: int, samples: int) -> bool:
        """One sample may always run, or it would wait forever."""
        if not (self._fits and self.running):
            return True
        slots, count = len(self._prompt_slots) + (not group.prompt_slot), len(self.running) + samples
        new = CacheSize(slots, len(group.keys) - private_length, count, private_length + 1)
        return self._fits(new.covering(self.needed()))

    def preempt(self) -> None:
        """While the samples have outgrown the memory, send one back to wait. Its tokens so far join its prompt."""
        while self._fits and len(self.running) > 1 and not self._fits(self.needed()):
            self.release([sample := max(self.running, key=lambda x: x.slot)])
            job, tokens = sample.group.job, sample.completion.tokens
            group = SampleGroup.of(job, replace(job.request, prompt=job.request.prompt + tokens), 1)
            self.waiting.appendleft(SampleState(group, sample.number, sample.completion, sample.rng))

    def needed(self) -> CacheSize:
        """The least cache that holds the running samples, and one more token of each."""
        return CacheSize(
            max(x.index for x in self._prompt_slots) + 1,
            max(len(x.keys) for x in self._prompt_slots),
            max(x.slot for x in self.running) + 1,
            max(x.group.private_length + x.after_prompt for x in self.running),
        )

    def finished(self) -> list[SampleState]:
        """The samples that have stopped, have reached their length limit, or are no longer wanted."""
        return [
            x
            for x in (*self.running, *self.waiting)
            if x.group.job.cancelled or x.completion.stopped or len(x.completion.tokens) >= x.group.job.request.max_new
        ]

    def release(self, samples: list[SampleState]) -> None:
        gone = set(samples)
        self.running, self.waiting = (
            [x for x in self.running if x not in gone],
            deque(x for x in self.waiting if x not in gone),
        )
        for sample in samples:
            group, slot = sample.group, sample.group.prompt_slot
            if sample.slot >= 0:
                heapq.heappush(self._free_slots, sample.slot)
                heapq.heappush(slot.free_indices, sample.index_in_group)
            group.unfinished -= 1
            if slot and not group.unfinished:
                slot.groups -= 1
                if not slot.groups:
                    self._prompt_slots.remove(slot)
                    heapq.heappush(self._free_prompt_slots, slot.index)
