"""The KV cache. It has a slot for each prompt, and a slot for the tokens that each sample has generated after one.

Decoding writes a new token into its slot and attends to the cache in place, so nothing is gathered or concatenated.
A prompt's keys and values are read once for all of its samples.
"""

from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from skylift.ops.attention import attend
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest
from skylift.ops.precision import compute_dtype

# Takes query, key and value as [tokens, heads, dim]. One is made for each forward pass, and each layer calls it once.
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Forest, AttentionParams], torch.Tensor]


class CacheSize(NamedTuple):
    prompt_slots: int
    prompt_length: int
    sample_slots: int
    completion_length: int


class DecodeBatch(NamedTuple):
    """The inputs of one decode step, each a [samples] tensor. The last three add up to the token's position."""

    token: Any
    slot: Any
    prompt_slot: Any
    index_in_group: Any  # Tells apart the running samples of one prompt.
    prompt_length: Any
    cached_length: Any  # How many generated tokens come before `token`.
    position_shift: Any


class KVCache:
    def __init__(self, size: CacheSize, group_size: int) -> None:
        """At most `group_size` samples of one prompt run at a time. The first prefill allocates the tensors."""
        self.size, self._group_size = size, group_size
        # Each layer has its keys and its values, both [slots, KV heads, length, dim].
        self._prompts: list[list[torch.Tensor]] = []
        self._completions: list[list[torch.Tensor]] = []

    def reserve(self, completion_length: int) -> None:
        if completion_length > (length := self.size.completion_length):
            self.size = self.size._replace(completion_length=2 * length)
            for layer in self._completions:
                layer[:] = [F.pad(x, (0, 0, 0, length)) for x in layer]

    def prefill_attention(self, rows_by_slot: dict[int, torch.Tensor]) -> Attention:
        """Attend within packed prompts, and store each prompt's rows of the keys and values in its slot."""
        layers, size = count(), self.size

        def allocate(like: torch.Tensor, slots: int, length: int) -> torch.Tensor:
            return like.new_zeros(slots, like.shape[1], length, like.shape[2], dtype=compute_dtype(like))

        def attention(query: Any, key: Any, value: Any, forest: Forest, params: AttentionParams) -> torch.Tensor:
            if (layer := next(layers)) == len(self._prompts):
                self._prompts.append([allocate(x, size.prompt_slots, size.prompt_length) for x in (key, value)])
                self._completions.append([allocate(x, size.sample_slots, size.completion_length) for x in (key, value)])
            for slot, rows in rows_by_slot.items():
                for stored, new in zip(self._prompts[layer], (key, value), strict=True):
                    stored[slot, :, : len(rows)] = new[rows].transpose(0, 1)
            return attend(query, key, value, forest, params)

        return attention

    def decode_attention(self, batch: DecodeBatch, used: CacheSize) -> Attention:
        """Store one new token of each sample, and attend to the `used` part of the cache."""
        layers, lengths = (
            zip(self._prompts, self._completions, strict=True),
            (used.prompt_length, used.completion_length),
        )

        @cache
        def mask(window: int | None) -> torch.Tensor:
            """[samples, 1, 1, keys], true for the keys that are padding or lie outside the sliding window."""
            in_prompt, in_completion = (torch.arange(length, device=batch.slot.device) for length in lengths)
            prompt_length, cached = batch.prompt_length[:, None], batch.cached_length[:, None]
            distance = torch.cat([prompt_length + cached - in_prompt, cached - in_completion], dim=1)
            padding = torch.cat([in_prompt >= prompt_length, in_completion > cached], dim=1)
            return (padding | (distance >= (window or 2**31)))[:, None, None]

        # Both multiply x, [samples, KV heads, queries of each, m], by cached matrices, [slots, KV heads, m, n].
        def prompt_matmul(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
            grouped = x.new_zeros(used.prompt_slots, x.shape[1], self._group_size, *x.shape[2:])
            grouped[batch.prompt_slot, :, batch.index_in_group] = x
            product = (grouped.flatten(2, 3) @ matrices).unflatten(2, (self._group_size, -1))
            return product[batch.prompt_slot, :, batch.index_in_group]

        def completion_matmul(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
            by_slot = x.new_zeros(used.sample_slots, *x.shape[1:]).index_copy_(0, batch.slot, x)
            return (by_slot @ matrices).index_select(0, batch.slot)

        def attention(query: Any, key: Any, value: Any, _: Forest, params: AttentionParams) -> torch.Tensor:
            prompts, completions = next(layers)
            for stored, new in zip(completions, (key, value), strict=True):
                stored[batch.slot, :, batch.cached_length] = new.to(stored.dtype)
            prompt_keys, prompt_values = (x[: used.prompt_slots, :, : used.prompt_length] for x in prompts)
            keys, values = (x[: used.sample_slots, :, : used.completion_length] for x in completions)
            query = (query * params.scale).to(keys.dtype).unflatten(1, (key.shape[1], -1))
            scores = torch.cat([prompt_matmul(query, prompt_keys.mT), completion_matmul(query, keys.mT)], -1).float()
            if params.softcap:
                scores = torch.tanh(scores / params.softcap) * params.softcap
            weights = scores.masked_fill_(mask(params.window), -torch.inf).softmax(dim=-1)
            if params.sinks is not None:
                weights *= torch.sigmoid(scores.logsumexp(dim=-1) - params.sinks.view(key.shape[1], -1))[..., None]
            on_prompt, on_completion = weights.to(keys.dtype).split(lengths, dim=-1)
            return (prompt_matmul(on_prompt, prompt_values) + completion_matmul(on_completion, values)).flatten(1, 2)

        return attention
