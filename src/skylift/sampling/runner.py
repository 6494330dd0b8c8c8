"""The forward passes of generation: prefills and decode steps over one KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from skylift.ops.forest import Forest, Segment
from skylift.ops.graphs import GraphCache
from skylift.sampling.kv_cache import Attention, CacheSize, DecodeBatch, KVCache
from skylift.sampling.pages import PAGE_SIZE, PrefixCache, rows_of
from skylift.sampling.prefill import PromptPacker
from skylift.sampling.prefill_attention import PrefillAttention
from skylift.sampling.scheduler import SampleGroup, SampleState

_MAX_PREFILL_TOKENS = 8192  # In one forward pass, unless a single prompt is longer.


@dataclass
class ModelRunner:
    """It must not outlive the weights, because its caches would go stale."""

    packer: PromptPacker
    head: Any
    cache: KVCache
    prefixes: PrefixCache | None
    graphs: GraphCache | None
    routes: list[torch.Tensor]  # Hooks append each MoE layer's chosen experts, if they are being recorded.
    compiled_body: Any  # for decoding, or None
    may_take: Callable[[CacheSize], bool] | None = None  # whether the KV cache may have a size

    def _forward(self, inputs: dict[str, Any], forest: Forest, attention: Attention, body: Any = None) -> list[Any]:
        """Return the hidden states and, if they are being recorded, the chosen experts [tokens, MoE layers, top k]."""
        self.routes.clear()
        hidden = (body or self.packer.decoder.body)(**inputs, use_cache=False, forest=forest, attention=attention)[0][0]
        return [hidden, torch.stack(self.routes, dim=1).short()] if self.routes else [hidden]

    def least_size(self, needed: CacheSize) -> CacheSize:
        """Under graphs, the rows that pad a batch need a prompt slot of their own."""
        return CacheSize(0, 0, 0, 0).grown_to(self._with_spare_slot(needed))

    def _with_spare_slot(self, size: CacheSize) -> CacheSize:
        return size._replace(prompt_slots=size.prompt_slots + bool(self.graphs))

    def reserve(self, needed: CacheSize) -> None:
        """The cache only grows, unless it would then pass its limit."""
        size = self.cache.size.grown_to(self._with_spare_slot(needed))
        if self.may_take and not self.may_take(size):
            size = self.least_size(needed)
        if size != self.cache.size:
            self.cache.resize(size)
            if self.graphs:  # A graph holds the addresses of the cache.
                self.graphs.clear()

    def prefill(self, groups: list[SampleGroup]) -> None:
        while groups:
            found, tokens = list[tuple[list[int], int]](), 0
            for group in groups:  # A later pass finds in the prefix cache what an earlier one has computed.
                pages, matched = self.prefixes.lookup(group.keys) if self.prefixes else ([], 0)
                tokens += len(group.keys) - len(pages) * PAGE_SIZE
                if found and tokens > _MAX_PREFILL_TOKENS:
                    break
                found.append((pages, matched))
            self._prefill(groups[: len(found)], *map(list, zip(*found, strict=True)))
            groups = groups[len(found) :]

    def _prefill(self, groups: list[SampleGroup], cached: list[Any], matched: list[Any]) -> None:
        starts, snapshots = [len(pages) * PAGE_SIZE for pages in cached], [list[int]() for _ in groups]
        if self.prefixes and self.prefixes.max_snapshots:
            # Where the prompt leaves the cached ones, and shortly before its end, which a template may yet rewrite.
            ends = [(len(group.keys) // PAGE_SIZE - 1) * PAGE_SIZE for group in groups]
            snapshots = [[x for x in two if x > start] for start, *two in zip(starts, matched, ends, strict=True)]
        batch, put = self.packer.pack([x.request for x in groups], starts, snapshots), self.packer.device.put
        attention = PrefillAttention(self.cache, self.prefixes, groups, batch, cached, snapshots, put)
        hidden, *routes = self._forward(batch.inputs, batch.new_forest, attention)
        last = np.searchsorted(batch.new_tokens, [rows[-1] for rows in batch.token_rows])
        logits = self.head.logits(hidden[put(torch.from_numpy(last))])
        prompt_routes = attention.routes(routes[0].cpu().numpy()) if routes else [None] * len(groups)
        for index, group in enumerate(groups):
            group.next_logits, group.position_shift = logits[index], batch.position_shifts[index]
            group.prompt_routes = prompt_routes[index]
            if group.request is group.job.request:
                group.job.cached_tokens = starts[index]

    def start(self, samples: list[SampleState]) -> None:
        if self.cache.recurrent_states:
            slots = [(x.slot, x.group.prompt_slot.index) for x in samples]
            self.cache.start(*self.packer.device.put(torch.tensor(slots)).T)

    def decode(self, samples: list[SampleState]) -> torch.Tensor:
        """Run the last token of each sample, and return the logits [samples, vocabulary]."""
        rows = list(map(_decode_row, samples))
        most = DecodeBatch(*map(max, zip(*rows, strict=True)))
        length, whole = most.cached_length + 1, self.cache.size.completion_length
        if torch.is_autocast_enabled("cpu"):  # oneDNN compiles a matmul for each length, and copies a part of a tensor.
            length = whole if 3 * length > whole else min(whole, length + -length % 16)
        used = CacheSize(most.prompt_slot + 1, most.prompt_length, most.slot + 1, length)
        group_size = self.cache.group_size if self.graphs or self.compiled_body else most.index_in_group + 1
        if self.graphs:  # Each shape needs a graph of its own, so sizes are padded to powers of two.
            size, taken = self.cache.size, {sample.slot for sample in samples}
            slots = min(size.sample_slots, 1 << (most.slot | 7).bit_length())
            length = min(size.completion_length, 1 << (most.cached_length | 255).bit_length())
            used = CacheSize(size.prompt_slots, size.prompt_length, slots, length)
            rows += [DecodeBatch(0, x, size.prompt_slots - 1, 0, 0, 0, 0) for x in range(slots) if x not in taken]

        # A graph or a compiled block must not depend on the order.
        is_in_order = not (self.graphs or self.compiled_body) and _fill_in_order(rows, used.prompt_slots, group_size)
        # A compiled block is handed the cache of one layer, and a few families attend twice in a block.
        body = self.compiled_body if len(self.cache.layers) == self.packer.decoder.config.num_hidden_layers else None

        def step(inputs: torch.Tensor) -> list[torch.Tensor]:
            batch, forest = DecodeBatch(*inputs.long()), Forest([Segment(0, len(rows))])
            model_inputs = {"input_ids": batch.token[None], "position_ids": inputs[-3:].sum(dim=0, keepdim=True)}
            attention = self.cache.decode_attention(batch, used, group_size, is_in_order)
            hidden, *routes = self._forward(model_inputs, forest, attention, body)
            return [self.head.logits(hidden), *routes]

        inputs = self.packer.device.put(torch.tensor(rows).T.contiguous())  # One tensor makes one copy to the device.
        key = used, bool(self.routes)  # A prefill has come first, and has left its routes if they are being recorded.
        logits, *routes = (
            self.graphs.run(key, step, inputs, self.cache.recurrent_states) if self.graphs else step(inputs)
        )
        for sample, experts in zip(samples, routes[0].cpu().numpy().copy() if routes else (), strict=False):
            sample.routes.append(experts[None])
        return logits[: len(samples)]

    def keep_completions(self, samples: list[SampleState]) -> None:
        """Put what finished samples have generated into the prefix cache, since a next turn starts with it."""
        if not self.prefixes or self.prefixes.max_snapshots:  # Without a snapshot there, no prefill could use it.
            return
        written: dict[int, tuple[SampleState, int]] = {}  # A page may be taken twice, if the cache is small.
        for sample in (x for x in samples if x.slot >= 0):
            keys = np.append(sample.group.keys, np.array(sample.completion.tokens[-sample.after_prompt : -1], np.int64))
            pages, known = self.prefixes.insert(keys)
            written |= {pages[number]: (sample, number * PAGE_SIZE) for number in range(known, len(pages))}
            if sample.group.prompt_routes is not None:
                routes = np.concatenate([sample.group.prompt_routes, *sample.routes])
                self.prefixes.routes(routes)[rows_of(pages[known:])] = routes[known * PAGE_SIZE : len(rows_of(pages))]
        if not written:
            return
        places = [(x.group.prompt_slot.index, x.slot, x.group.shared_length, at) for x, at in written.values()]
        prompt_slots, slots, shared, positions = np.repeat(places, PAGE_SIZE, axis=0).T
        positions, rows = positions + np.arange(len(positions)) % PAGE_SIZE, rows_of(list(written))
        tables = [np.stack([rows, prompt_slots, positions]), np.stack([rows, slots, positions - shared])]
        sides = [tables[0][:, positions < shared], tables[1][:, positions >= shared]]
        copies = [self.packer.device.put(torch.from_numpy(np.ascontiguousarray(side))) for side in sides]
        for number, layer in enumerate(self.cache.layers):
            for tensors, (target, slot, position) in zip((layer.prompts, layer.samples), copies, strict=True):
                for pool, x in zip(self.prefixes.tensors(number, []), tensors, strict=True):
                    pool.index_copy_(0, target, x[slot, :, position])


def _fill_in_order(rows: list[DecodeBatch], prompt_slots: int, group_size: int) -> bool:
    places = [(x.slot, x.prompt_slot, x.index_in_group) for x in rows]
    return places == [(row, *divmod(row, group_size)) for row in range(prompt_slots * group_size)]


def _decode_row(sample: SampleState) -> DecodeBatch:
    group, tokens = sample.group, sample.completion.tokens
    slots = sample.slot, group.prompt_slot.index, sample.index_in_group
    lengths = group.shared_length, group.private_length + sample.after_prompt - 1
    return DecodeBatch(tokens[-1], *slots, *lengths, group.position_shift)
