"""The local sampler: continuous batching over a KV cache, on the model that is being trained or on a replica of it."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from skylift.data.media.processor import Processor
from skylift.devices import Device
from skylift.models import forest_layers, structure
from skylift.models.decoder import Decoder
from skylift.ops import linear_cpu
from skylift.ops.graphs import GraphCache
from skylift.ops.precision import autocast_to
from skylift.sampling.base import Completion, Engine, Job, Request, SamplingParams
from skylift.sampling.compiled import compiled_body
from skylift.sampling.engine import BatchingEngine
from skylift.sampling.fallback import SerialEngine
from skylift.sampling.kv_cache import CacheSize, KVCache
from skylift.sampling.pages import PAGE_SIZE, PrefixCache
from skylift.sampling.prefill import PromptPacker
from skylift.sampling.runner import ModelRunner
from skylift.sampling.scheduler import Scheduler

_KV_CACHE_FRACTION = 0.4  # Of the device's free memory.
_PREFIX_CACHE_FRACTION = 0.2  # Likewise.
_KEPT_FRACTION = 0.06  # Of its whole memory. A KV cache within this is kept for the next call, and its graphs with it.
_PROMPT_MULTIPLE = 128  # Under graphs, so that the cache of one call is likely to hold the prompts of the next.
_INITIAL_COMPLETION_LENGTH = 256  # The KV cache doubles from here as samples grow.
_READERS_OF_A_PROMPT = 16  # in a session. Attention pads the samples of every prompt slot to one count.
_MAX_CACHED_TOKENS, _MAX_SNAPSHOTS = 2**21, 1024  # where a token or a state is so small that memory is no limit


@dataclass(frozen=True)
class Footprint:
    """What the KV cache takes on this rank, in bytes."""

    token: int
    state: int  # of all recurrent layers, for one sequence

    def of(self, size: CacheSize) -> int:
        tokens = size.prompt_slots * size.prompt_length + size.sample_slots * size.completion_length
        return tokens * self.token + (size.prompt_slots + size.sample_slots) * self.state


class LocalSampler:
    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Any,
        processor: Processor | None,
        device: Device,
        dtype: torch.dtype,
        graphs: bool,
    ) -> None:
        """With `graphs`, decode steps are replayed from CUDA graphs on a device that has them, and compiled."""
        self.decoder, self._tokenizer, self._processor = decoder, tokenizer, processor
        self.device, self._dtype, self._graphed = device, dtype, graphs and GraphCache.available(device.api)
        self.max_batch_size = 64 if device.is_host else 256  # A larger batch decodes no faster.
        self._compiled = compiled_body(decoder) if self._graphed and device.compiles else None
        self._kept: tuple[KVCache, GraphCache] | None = None
        self._session: Engine | None = None
        self.reserved_bytes = 0  # If it runs beside a trainer, what that leaves it for its caches.

    def own_part(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """What `load` takes of a whole weight."""
        return tensor

    def _tensors(self) -> dict[str, torch.Tensor]:
        return self.decoder.model.state_dict()

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        state = self._tensors()
        for name, tensor in weights:
            state[name].copy_(tensor)

    def generate(
        self, requests: list[Request], sampling: SamplingParams, watch: Callable[[Completion], None] = lambda _: None
    ) -> list[list[Completion]]:
        """Return the completions of each request. `watch` is called with a completion whenever it gains a token."""
        if not requests:
            return []
        jobs = [Job(request, sampling, watch) for request in requests]
        with nullcontext(self._session) if self._session else self._engine_for(requests) as engine:
            for job in jobs:
                engine.add(job)
            while engine.busy:
                engine.step()
        return [job.completions for job in jobs]

    @contextmanager
    def session(self, with_routes: bool = False, prefix_cache_bytes: int | None = None) -> Iterator[Engine]:
        """An engine for requests that are not known in advance, with a prefix cache. `generate` uses it meanwhile.

        The weights must not change within it. A cache of a given size is allocated at once, and else as it fills.
        """
        self._kept, free, footprint = None, self._free_bytes(), self._footprint()
        budget = int(_PREFIX_CACHE_FRACTION * free) if prefix_cache_bytes is None else prefix_cache_bytes
        budget //= 1 + bool(footprint.token and footprint.state)
        tokens = min(budget // max(footprint.token, 1), _MAX_CACHED_TOKENS)
        snapshots = min(budget // footprint.state, _MAX_SNAPSHOTS) if footprint.state else 0
        is_useful = tokens >= PAGE_SIZE and bool(snapshots) == bool(footprint.state)
        prefixes = PrefixCache(tokens, snapshots, prefix_cache_bytes is not None) if is_useful else None
        empty, slots = CacheSize(0, 0, 0, 0), self.max_batch_size
        graphs = GraphCache(self.device.api) if self._graphed else None
        with self._running(KVCache(empty, _READERS_OF_A_PROMPT), prefixes, graphs, with_routes, True) as runner:
            runner.may_take = may_take = lambda size: footprint.of(size) <= _KV_CACHE_FRACTION * free
            scheduler = Scheduler(
                slots, slots, _READERS_OF_A_PROMPT, lambda x: may_take(runner.least_size(x)), not footprint.state
            )
            self._session = self._engine(runner, scheduler)
            try:
                yield self._session
            finally:
                self._session = None

    @contextmanager
    def _engine_for(self, requests: list[Request]) -> Iterator[Engine]:
        cache, graphs = self._cache_and_graphs(requests)
        with_routes, is_long = any(x.routed for x in requests), max(x.max_new for x in requests) >= 8
        with self._running(cache, None, graphs, with_routes, is_long) as runner:
            slots = cache.size.prompt_slots - self._graphed, cache.size.sample_slots
            yield self._engine(runner, Scheduler(*slots, cache.group_size))
        self._graphed &= not (graphs and graphs.broken)
        if graphs and self._graphed and cache.nbytes <= _KEPT_FRACTION * self.device.total_bytes():
            self._kept = cache, graphs

    def _engine(self, runner: ModelRunner, scheduler: Scheduler) -> Engine:
        if self.decoder.can_share_prefixes:
            return BatchingEngine(runner, scheduler, self._tokenizer)
        return SerialEngine(runner.packer, self._tokenizer)

    @contextmanager
    def _running(
        self, cache: KVCache, prefixes: PrefixCache | None, graphs: GraphCache | None, with_routes: bool, is_long: bool
    ) -> Iterator[ModelRunner]:
        decoder, head, routes = self.decoder, self.decoder.head, list[torch.Tensor]()
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(autocast_to(self.device.torch_device, self._dtype, cached=not self._graphed))
            routed = structure.expert_modules(decoder.model) if with_routes and decoder.can_share_prefixes else []
            for experts in routed:
                stack.enter_context(experts.register_forward_pre_hook(lambda _, args: routes.append(args[1])))
            if is_long and decoder.can_share_prefixes and self._can_prepack_weights():
                stack.enter_context(linear_cpu.prepacked_linears(decoder.body, self._dtype))
                head = replace(head, layer=linear_cpu.prepacked(head.layer, self._dtype))
            packer = PromptPacker(decoder, self._processor, self.device)
            # The hooks that record routes are new in each call, and would have the blocks compiled again.
            yield ModelRunner(packer, head, cache, prefixes, graphs, routes, None if routed else self._compiled)

    def _cache_and_graphs(self, requests: list[Request]) -> tuple[KVCache, GraphCache | None]:
        """A graph holds the addresses of the cache, so the two are kept or dropped together."""
        kept, self._kept = self._kept, None
        size, group_size = self._cache_size(requests)
        if kept and all(map(operator.ge, (*kept[0].size, kept[0].group_size), (*size, group_size))):
            kept[0].clear()
            return kept
        return KVCache(size, group_size), GraphCache(self.device.api) if self._graphed else None

    def _can_prepack_weights(self) -> bool:
        """oneDNN's weight layout decodes faster on a CPU, but the second copy takes about one forward pass to make."""
        worthwhile = self.device.is_host and linear_cpu.can_prepack(self._dtype)
        return worthwhile and 4 * sum(x.nbytes for x in self.decoder.body.parameters()) < self.device.free_bytes()

    def _free_bytes(self) -> int:
        if self.reserved_bytes:
            return int(self.reserved_bytes / (_KV_CACHE_FRACTION + _PREFIX_CACHE_FRACTION))
        return self.device.free_bytes()

    def _footprint(self) -> Footprint:
        config, states = self.decoder.config, forest_layers.state_sizes(self.decoder.body)
        per_layer = structure.kv_size_per_token(config) * self._dtype.itemsize
        return Footprint((config.num_hidden_layers - len(states)) * per_layer, 4 * sum(states))

    def _cache_size(self, requests: list[Request]) -> tuple[CacheSize, int]:
        """Size the KV cache to the free memory. Also return how many samples of one prompt may run at a time."""
        prompt_length, max_new = max(len(x.prompt) for x in requests), max(x.max_new for x in requests)
        group_size, footprint = max(len(x.seeds) for x in requests), self._footprint()
        prompt_length += -prompt_length % _PROMPT_MULTIPLE * self._graphed
        prompt_share = min(1, 2 / group_size)
        sample_bytes = footprint.token * (max_new + prompt_length * prompt_share) + footprint.state * (1 + prompt_share)
        fitting = int(_KV_CACHE_FRACTION * self._free_bytes() / sample_bytes)
        slots = max(1, min(fitting, self.max_batch_size, sum(len(x.seeds) for x in requests)))
        prompt_slots = min(len(requests), slots, 2 * -(-slots // group_size))
        # Under CUDA graphs the cache should not be reallocated, and the rows that pad a batch need a spare prompt slot.
        length = max_new if self._graphed else min(max_new, _INITIAL_COMPLETION_LENGTH)
        return CacheSize(prompt_slots + self._graphed, prompt_length, slots, length), min(group_size, slots)
