"""The local sampler: continuous batching over a KV cache, on the model that is being trained or on a replica of it."""

import operator
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from skylift.data.media.processor import Processor
from skylift.devices import Device
from skylift.models import forest_layers, structure
from skylift.models.decoder import Decoder
from skylift.ops import linear_cpu
from skylift.ops.forest import Forest, Segment
from skylift.ops.graphs import GraphCache
from skylift.ops.precision import autocast_to
from skylift.sampling import fallback, gumbel
from skylift.sampling.base import Completion, Request, SamplingParams
from skylift.sampling.compiled import compiled_body
from skylift.sampling.kv_cache import Attention, CacheSize, DecodeBatch, KVCache, PrefillAttention
from skylift.sampling.prefill import PromptPacker
from skylift.sampling.scheduler import SampleGroup, SampleState, Scheduler

_KV_CACHE_FRACTION = 0.4  # Of the device's free memory.
_KEPT_FRACTION = 0.06  # Of its whole memory. A KV cache within this is kept for the next call, and its graphs with it.
_MAX_PREFILL_TOKENS = 8192  # In one forward pass, unless a single prompt is longer.
_PROMPT_MULTIPLE = 128  # Under graphs, so that the cache of one call is likely to hold the prompts of the next.
_INITIAL_COMPLETION_LENGTH = 256  # The KV cache doubles from here as samples grow.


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
        self._device, self._dtype, self._graphed = device, dtype, graphs and GraphCache.available(device.api)
        self.max_batch_size = 64 if device.is_host else 256  # A larger batch decodes no faster.
        self._compiled = compiled_body(decoder) if self._graphed and device.compiles else None
        self._kept: tuple[KVCache, GraphCache] | None = None

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        state = self.decoder.model.state_dict()
        for name, tensor in weights:
            state[name].copy_(tensor)

    @torch.no_grad()
    def generate(
        self, requests: list[Request], sampling: SamplingParams, watch: Callable[[Completion], None] = lambda _: None
    ) -> list[list[Completion]]:
        """Return the completions of each request. `watch` is called with a completion whenever it gains a token."""
        if not requests:
            return []
        packer = PromptPacker(self.decoder, self._processor, self._device)
        with autocast_to(self._device.torch_device, self._dtype, cached=not self._graphed), ExitStack() as stack:
            if not self.decoder.can_share_prefixes:
                return fallback.generate(packer, self._tokenizer, requests, sampling, watch)
            head, routes = self.decoder.head, []
            routed = structure.expert_modules(self.decoder.model) if any(x.routed for x in requests) else []
            for experts in routed:
                stack.enter_context(experts.register_forward_pre_hook(lambda _, args: routes.append(args[1])))
            if self._should_prepack_weights(requests):
                stack.enter_context(linear_cpu.prepacked_linears(self.decoder.body))
                head = replace(head, layer=linear_cpu.prepacked(head.layer))
            cache, graphs = self._cache_and_graphs(requests)
            # The hooks that record routes are new in each call, and would have the blocks compiled again.
            runner = _ModelRunner(packer, head, cache, graphs, routes, None if routed else self._compiled)
            slots = cache.size.prompt_slots - self._graphed, cache.size.sample_slots
            scheduler = Scheduler(requests, *slots, cache.group_size)
            while scheduler.running or scheduler.waiting:
                groups, samples = scheduler.admit()
                if samples:
                    runner.prefill(groups)
                    runner.start(samples)
                    logits = torch.stack([sample.group.next_logits for sample in samples])
                else:
                    logits = runner.decode(samples := scheduler.running)
                for sample, drawn in zip(samples, gumbel.draw(logits, sampling, [x.rng for x in samples]), strict=True):
                    sample.completion.add(*drawn, sampling, self._tokenizer)
                    watch(sample.completion)
                scheduler.release_finished()
            self._graphed &= not (graphs and graphs.broken)
            if graphs and self._graphed and cache.nbytes <= _KEPT_FRACTION * self._device.total_bytes():
                self._kept = cache, graphs
            return scheduler.results

    def _cache_and_graphs(self, requests: list[Request]) -> tuple[KVCache, GraphCache | None]:
        """A graph holds the addresses of the cache, so the two are kept or dropped together."""
        kept, self._kept = self._kept, None
        size, group_size = self._cache_size(requests)
        if kept and all(map(operator.ge, (*kept[0].size, kept[0].group_size), (*size, group_size))):
            kept[0].clear()
            return kept
        return KVCache(size, group_size), GraphCache(self._device.api) if self._graphed else None

    def _should_prepack_weights(self, requests: list[Request]) -> bool:
        """oneDNN's weight layout decodes faster on a CPU, but the second copy takes about one forward pass to make."""
        worthwhile = self._device.is_host and self._dtype == torch.float32 and max(x.max_new for x in requests) >= 8
        return worthwhile and 4 * sum(x.nbytes for x in self.decoder.body.parameters()) < self._device.free_bytes()

    def _cache_size(self, requests: list[Request]) -> tuple[CacheSize, int]:
        """Size the KV cache to the free memory. Also return how many samples of one prompt may run at a time."""
        config, states = self.decoder.config, forest_layers.state_sizes(self.decoder.body)
        token_bytes = (
            (config.num_hidden_layers - len(states)) * structure.kv_size_per_token(config) * self._dtype.itemsize
        )
        prompt_length, max_new = max(len(x.prompt) for x in requests), max(x.max_new for x in requests)
        group_size = max(len(x.seeds) for x in requests)
        prompt_length += -prompt_length % _PROMPT_MULTIPLE * self._graphed
        prompt_share = min(1, 2 / group_size)
        sample_bytes = token_bytes * (max_new + prompt_length * prompt_share) + 4 * sum(states) * (1 + prompt_share)
        fitting = int(_KV_CACHE_FRACTION * self._device.free_bytes() / sample_bytes)
        slots = max(1, min(fitting, self.max_batch_size, sum(len(x.seeds) for x in requests)))
        prompt_slots = min(len(requests), slots, 2 * -(-slots // group_size))
        # Under CUDA graphs the cache cannot be reallocated, and the rows that pad a batch need a spare prompt slot.
        length = max_new if self._graphed else min(max_new, _INITIAL_COMPLETION_LENGTH)
        return CacheSize(prompt_slots + self._graphed, prompt_length, slots, length), min(group_size, slots)


@dataclass(frozen=True)
class _ModelRunner:
    """The forward passes of one call of `generate`. It ends with the call, because its caches go stale."""

    packer: PromptPacker
    head: Any
    cache: KVCache
    graphs: GraphCache | None
    routes: list[torch.Tensor]  # Hooks append each MoE layer's chosen experts, if a request asks for them.
    compiled_body: Any  # for decoding, or None

    def _forward(self, inputs: dict[str, Any], forest: Forest, attention: Attention, body: Any = None) -> list[Any]:
        """Return the hidden states and, if they are being recorded, the chosen experts [tokens, MoE layers, top k]."""
        self.routes.clear()
        hidden = (body or self.packer.decoder.body)(**inputs, use_cache=False, forest=forest, attention=attention)[0][0]
        return [hidden, torch.stack(self.routes, dim=1).short()] if self.routes else [hidden]

    def prefill(self, groups: list[SampleGroup]) -> None:
        step = max(1, _MAX_PREFILL_TOKENS // self.cache.size.prompt_length)
        for chunk in (groups[start : start + step] for start in range(0, len(groups), step)):
            batch = self.packer.pack([group.request for group in chunk])
            rows = [self.packer.device.put(torch.from_numpy(x)) for x in batch.token_rows]
            attention = PrefillAttention(self.cache, [group.prompt_slot for group in chunk], rows, batch.leaves)
            hidden, *routes = self._forward(batch.inputs, batch.forest, attention)
            logits = self.head.logits(hidden[torch.stack([own[-1] for own in rows])])
            for index, group in enumerate(chunk):
                group.next_logits, group.position_shift = logits[index], batch.position_shifts[index]
                group.prompt_routes = routes[0][rows[index]].cpu().numpy() if routes else None

    def start(self, samples: list[SampleState]) -> None:
        if self.cache.recurrent_states:
            self.cache.start(*self.packer.device.put(torch.tensor([(x.slot, x.group.prompt_slot) for x in samples])).T)

    def decode(self, samples: list[SampleState]) -> torch.Tensor:
        """Run the last token of each sample, and return the logits [samples, vocabulary]."""
        rows = list(map(_decode_row, samples))
        most = DecodeBatch(*map(max, zip(*rows, strict=True)))
        self.cache.reserve(most.cached_length + 1)
        used = CacheSize(most.prompt_slot + 1, most.prompt_length, most.slot + 1, most.cached_length + 1)
        if self.graphs:  # Each shape needs a graph of its own, so sizes are padded to powers of two.
            size, taken = self.cache.size, {sample.slot for sample in samples}
            slots = min(size.sample_slots, 1 << (most.slot | 7).bit_length())
            length = min(size.completion_length, 1 << (most.cached_length | 255).bit_length())
            used = CacheSize(size.prompt_slots, size.prompt_length, slots, length)
            rows += [DecodeBatch(0, x, size.prompt_slots - 1, 0, 0, 0, 0) for x in range(slots) if x not in taken]

        # A compiled block is handed the cache of one layer, and a few families attend twice in a block.
        body = self.compiled_body if len(self.cache.layers) == self.packer.decoder.config.num_hidden_layers else None

        def step(inputs: torch.Tensor) -> list[torch.Tensor]:
            batch, forest = DecodeBatch(*inputs.long()), Forest([Segment(0, len(rows))])
            model_inputs = {"input_ids": batch.token[None], "position_ids": inputs[-3:].sum(dim=0, keepdim=True)}
            hidden, *routes = self._forward(model_inputs, forest, self.cache.decode_attention(batch, used), body)
            return [self.head.logits(hidden), *routes]

        inputs = self.packer.device.put(torch.tensor(rows).T.contiguous())  # One tensor makes one copy to the device.
        key = used, bool(self.routes)  # A prefill has come first, and has left its routes if they are being recorded.
        logits, *routes = (
            self.graphs.run(key, step, inputs, self.cache.recurrent_states) if self.graphs else step(inputs)
        )
        for sample, experts in zip(samples, routes[0].cpu().numpy().copy() if routes else (), strict=False):
            if sample.routes is not None:
                sample.routes.append(experts[None])
        return logits[: len(samples)]


def _decode_row(sample: SampleState) -> DecodeBatch:
    group, tokens = sample.group, sample.completion.tokens
    slots = sample.slot, group.prompt_slot, sample.index_in_group
    return DecodeBatch(tokens[-1], *slots, len(group.request.prompt), len(tokens) - 1, group.position_shift)
