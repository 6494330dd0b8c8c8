"""What the layers do with their keys and states in a prefill: read the cached, attend, and store them all."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skylift.ops import attention, recurrent, sparse_attention
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest
from skylift.ops.precision import compute_dtype
from skylift.ops.recurrent import Mixer, States
from skylift.ops.sparse_attention import Index, SparseParams
from skylift.sampling.kv_cache import KVCache
from skylift.sampling.pages import PAGE_SIZE, PrefixCache, rows_of
from skylift.sampling.prefill import PrefillBatch
from skylift.sampling.scheduler import SampleGroup


@dataclass(frozen=True)
class _Copy:
    """Tokens of the forest, and where each is in the prefix cache."""

    tokens: np.ndarray
    rows: np.ndarray


class PrefillAttention:
    """An `Attention` within packed prompts. It is given only the tokens that the prefix cache does not have."""

    def __init__(
        self,
        cache: KVCache,
        prefixes: PrefixCache | None,
        groups: list[SampleGroup],
        batch: PrefillBatch,
        cached: list[list[int]],
        snapshot_lengths: list[list[int]],
        put: Any,
    ) -> None:
        """For each prompt, `cached` has the pages that it starts after, and `snapshot_lengths` the points at which
        its recurrent states are to be kept.
        """
        self._cache, self._prefixes, self._groups, self._batch, self._numbers = cache, prefixes, groups, batch, count()
        self._put = lambda array: put(torch.from_numpy(array))
        self._rows = list(map(self._put, batch.token_rows))
        self._resumes = len(batch.new_tokens) < batch.forest.tokens
        if prefixes:
            self._plan_pages(prefixes, cached, snapshot_lengths)

    def _plan_pages(self, prefixes: PrefixCache, cached: list[list[int]], snapshot_lengths: list[list[int]]) -> None:
        batch, sources = self._batch, np.full(self._batch.forest.tokens, -1)
        self._root_states: dict[int, dict[int, States]] = {}  # by the token that they come before
        for rows, pages in zip(batch.token_rows, cached, strict=True):
            found = rows_of(pages)
            sources[rows[: len(found)]] = found
            if pages and prefixes.max_snapshots:
                self._root_states[rows[len(found)]] = prefixes.snapshots[pages[-1]]
        sources[batch.new_tokens] = -1
        self._read = _Copy(np.flatnonzero(sources >= 0), sources[sources >= 0])
        written: dict[int, np.ndarray] = {}  # A page may be taken twice, if the cache is small.
        self._snapshots: list[tuple[dict[int, States], int]] = []  # each with its segment in `new_forest`
        for group, rows, lengths in zip(self._groups, batch.token_rows, snapshot_lengths, strict=True):
            pages, known = prefixes.insert(group.keys)
            by_page = rows[: len(rows_of(pages))].reshape(-1, PAGE_SIZE)
            written |= dict(zip(pages[known:], by_page[known:], strict=True))
            for page, tokens in zip(pages, by_page, strict=True) if lengths else ():
                if any(rows[length - 1] == tokens[-1] for length in lengths) and page not in prefixes.snapshots:
                    self._snapshots.append((prefixes.new_snapshot(page), batch.new_segment_ending(tokens[-1])))
        self._write = _Copy(np.array(list(written.values()), np.int64).ravel(), rows_of(list(written)))
        arrays = batch.new_tokens, self._read.tokens, self._read.rows, self._write.tokens, self._write.rows
        self._indices = list(map(self._put, arrays))

    def __call__(self, query: Any, key: Any, value: Any, _: Forest, params: AttentionParams) -> Tensor:
        batch, (key, value) = self._batch, self._with_cached(key, value)
        if self._resumes:
            return attention.attend_from(batch.is_new, query, key, value, batch.forest, params)
        return attention.attend(query, key, value, batch.forest, params)

    def attend_sparsely(self, query: Any, keys: Any, index: Any, _: Forest, params: SparseParams) -> Any:
        batch, selects = self._batch, isinstance(index, Index)
        keys, index_keys = self._with_cached(keys[:, None], (index.key if selects else keys[:, :0])[:, None])
        if not self._resumes:
            return sparse_attention.attend(query, keys[:, 0], index, batch.forest, params)
        results = []
        for segment in batch.new_forest.segments:
            own, start = slice(segment.start, segment.end), batch.new_tokens[segment.start]
            part = Index(index.query[own], index_keys[:, 0], index.weight[own]) if selects else index[own]
            rows = range(start, start + len(segment))
            results.append(sparse_attention.attend(query[own], keys[:, 0], part, batch.forest, params, rows))
        return tuple(map(torch.cat, zip(*results, strict=True)))

    def mix(self, x: Tensor, mixer: Mixer, forest: Forest) -> Tensor:
        number, initial = next(self._numbers), None
        if self._resumes:
            roots = [self._root_states.get(self._batch.new_tokens[s.start]) for s in forest.segments if s.parent < 0]
            zeros = [torch.zeros_like(y) for y in next(filter(None, roots))[number]]
            initial = States(*map(torch.stack, zip(*(root[number] if root else zeros for root in roots), strict=True)))
        output, states = recurrent.mix_with_states(x, mixer, forest, initial)
        layer = self._cache.layer(number, lambda slots, _: [y.new_zeros(slots, *y.shape[1:]) for y in states], True)
        leaves = [self._batch.new_segment_ending(rows[-1]) for rows in self._batch.token_rows]
        for stored, new in zip(layer.prompts, states, strict=True):
            stored[[group.prompt_slot.index for group in self._groups]] = new[leaves]
        for snapshot, segment in self._snapshots if self._prefixes else ():
            snapshot[number] = States(*(y[segment].clone() for y in states))
        return output

    def routes(self, new: np.ndarray) -> list[np.ndarray]:
        """For each prompt, the experts of all its tokens. `new` has those of the tokens that were run."""
        routes = np.empty((self._batch.forest.tokens, *new.shape[1:]), new.dtype)
        routes[self._batch.new_tokens] = new
        if self._prefixes:
            stored = self._prefixes.routes(new)
            routes[self._read.tokens] = stored[self._read.rows]
            stored[self._write.rows] = routes[self._write.tokens]
        return [routes[rows] for rows in self._batch.token_rows]

    def _with_cached(self, *given: Tensor) -> list[Tensor]:
        """From the keys and values of the new tokens to those of the whole forest, which are stored on the way."""
        number, tensors = next(self._numbers), [x.to(compute_dtype(x)) for x in given]
        if self._prefixes:
            new, read_tokens, read_rows, write_tokens, write_rows = self._indices
            for index, pool in enumerate(self._prefixes.tensors(number, tensors)):
                if self._resumes:
                    whole = pool.new_empty(self._batch.forest.tokens, *pool.shape[1:])
                    whole.index_copy_(0, read_tokens, pool.index_select(0, read_rows))
                    tensors[index] = whole.index_copy_(0, new, tensors[index])
                pool.index_copy_(0, write_rows, tensors[index].index_select(0, write_tokens))

        def allocate(slots: int, length: int) -> list[Tensor]:
            return [x.new_zeros(slots, x.shape[1], length, x.shape[2]) for x in tensors]

        layer = self._cache.layer(number, allocate, False)
        for group, rows in zip(self._groups, self._rows, strict=True):
            for prompts, samples, x in zip(layer.prompts, layer.samples, tensors, strict=True):
                if group.owns_prompt_slot:
                    prompts[group.prompt_slot.index, :, : len(rows)] = x.index_select(0, rows).transpose(0, 1)
                    continue
                private = x.index_select(0, rows[group.shared_length :]).transpose(0, 1)
                for slot in group.sample_slots:
                    samples[slot, :, : group.private_length] = private
        return tensors
