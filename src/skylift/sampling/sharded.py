"""The local sampler on a model that is divided over several ranks by tensor and expert parallelism.

The ranks of a group run the same scheduler on all of their requests, and get the same logits. So they draw the same
tokens and stay in step, and have only to tell each other what is asked.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch

from skylift.distributed.inference import ShardedModel
from skylift.distributed.world import World
from skylift.errors import SkyliftError, first_line
from skylift.sampling.base import Completion, Engine, Job, Request, SamplingParams
from skylift.sampling.local import Footprint, LocalSampler
from skylift.sampling.remote import request_from_json, request_to_json


class _PeerFailed(SkyliftError):
    pass


class ShardedSampler(LocalSampler):
    """Every rank of `group` makes the same calls, each with requests of its own."""

    def __init__(self, model: ShardedModel, group: World, *arguments: Any) -> None:
        # One rank that failed to capture a graph would run a step again, and leave the others in a collective.
        super().__init__(model.decoder, *arguments, graphs=False)  # type: ignore[misc]
        self._model, self._group = model, group

    def own_part(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return self._model.regions[name].take(tensor) if name in self._model.regions else tensor

    def _tensors(self) -> dict[str, torch.Tensor]:
        return self._model.tensors

    def _exchange(self, value: Any) -> list[Any]:
        messages = self._group.all_gather_object([None, value])
        if errors := [error for error, _ in messages if error]:
            raise _PeerFailed(errors[0])
        return [value for _, value in messages]

    def _free_bytes(self) -> int:
        return min(self._exchange(super()._free_bytes()))

    def _footprint(self) -> Footprint:
        """A rank has its share of the KV heads, and at least one. A latent cache is whole on each."""
        whole, config = super()._footprint(), self.decoder.config
        heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 1)
        share = 1.0 if hasattr(config, "index_topk") else -(-heads // self._group.size) / heads
        return replace(whole, token=int(whole.token * share))

    def generate(
        self, requests: list[Request], sampling: SamplingParams, watch: Callable[[Completion], None] = lambda _: None
    ) -> list[list[Completion]]:
        by_rank = self._exchange(list(map(request_to_json, requests)))
        start = sum(map(len, by_rank[: self._group.rank]))
        everyones = [request_from_json(*request) for own in by_rank for request in own]
        return super().generate(everyones, sampling, watch)[start : start + len(requests)]

    @contextmanager
    def session(self, with_routes: bool = False, prefix_cache_bytes: int | None = None) -> Iterator[Engine]:
        """If the work fails on one rank, the others learn of it at their next exchange, and fail too."""
        with super().session(with_routes, prefix_cache_bytes) as engine:
            try:
                yield _InStep(engine, self._exchange, self._group.rank)
            except _PeerFailed:
                raise
            except (SkyliftError, OSError) as error:
                self._group.all_gather_object([first_line(error), None])
                raise
            self._exchange(None)


class _InStep:
    """An `Engine` whose jobs, and their cancellations, take effect on all ranks of the group at the same step."""

    def __init__(self, engine: Engine, exchange: Callable[[Any], list[Any]], rank: int) -> None:
        self._engine, self._exchange, self._rank = engine, exchange, rank
        self._new: list[Job] = []
        self._copies: dict[tuple[int, int], tuple[Job, Job | None]] = {}  # by rank and number, with the original
        self._count = 0

    @property
    def busy(self) -> bool:
        return self._engine.busy or bool(self._new)

    def add(self, job: Job) -> None:
        self._new.append(job)

    def step(self) -> None:
        self._engine.step()

    def may_close(self, is_done: bool) -> bool:
        new, self._new = dict(enumerate(self._new, self._count)), []
        self._count += len(new)
        self._copies = {name: pair for name, pair in self._copies.items() if pair[0].unfinished}
        added = [(number, request_to_json(x.request), asdict(x.sampling)) for number, x in new.items()]
        cancelled = [number for (_, number), (_, own) in self._copies.items() if own and own.cancelled]
        messages = self._exchange([is_done, added, cancelled])
        for rank, (_, added, cancelled) in enumerate(messages):
            for number, request, sampling in added:
                copy, own = Job(request_from_json(*request), SamplingParams(**sampling)), None
                if rank == self._rank:
                    own = new[number]
                    copy.completions, copy.on_token, copy.on_done = own.completions, own.on_token, own.on_done
                self._copies[rank, number] = copy, own
                self._engine.add(copy)
            for number in cancelled:
                self._copies[rank, number][0].cancelled = True
        return all(is_done for is_done, *_ in messages)
