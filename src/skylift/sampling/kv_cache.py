"""The KV cache. It has a slot for each prompt, and a slot for the tokens that each sample has generated after one.

Decoding writes a new token into its slot and attends to the cache in place, so nothing is gathered or concatenated.
A prompt's keys and values are read once for all of its samples.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar, NamedTuple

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
        self.size, self.group_size = size, group_size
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

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for layer in (*self._prompts, *self._completions) for x in layer)

    @property
    def layers(self) -> int:
        return len(self._prompts)

    def clear(self) -> None:
        """Masked entries are still multiplied by zero, so a NaN from earlier weights must not stay."""
        for tensor in (x for layer in (*self._prompts, *self._completions) for x in layer):
            tensor.zero_()

    def decode_attention(self, batch: DecodeBatch, used: CacheSize) -> "DecodeAttention":
        """Store one new token of each sample, and attend to the `used` part of the cache."""
        device = batch.slot.device
        in_prompt, in_completion = (
            torch.arange(x, device=device) for x in (used.prompt_length, used.completion_length)
        )
        prompt_length, cached = batch.prompt_length[:, None], batch.cached_length[:, None]
        distance = torch.cat([prompt_length + cached - in_prompt, cached - in_completion], dim=1)[:, None, None]
        padding = torch.cat([in_prompt >= prompt_length, in_completion > cached], dim=1)[:, None, None]
        layers = (
            LayerAttention(
                [x[: used.prompt_slots, :, : used.prompt_length] for x in prompts],
                [x[: used.sample_slots, :, : used.completion_length] for x in completions],
                *(batch.slot, batch.prompt_slot, batch.index_in_group, batch.cached_length),
                *(distance, padding, self.group_size),
            )
            for prompts, completions in zip(self._prompts, self._completions, strict=True)
        )
        return DecodeAttention(layers)


@dataclass(frozen=True)
class LayerAttention:
    """One layer's attention in one decode step. It is plain tensor code, so torch.compile can trace it."""

    prompts: list[torch.Tensor]  # keys and values, each [prompt slots, KV heads, length, dim]
    completions: list[torch.Tensor]  # likewise, by sample slot
    slot: torch.Tensor  # These four are as in `DecodeBatch`.
    prompt_slot: torch.Tensor
    index_in_group: torch.Tensor
    cached_length: torch.Tensor
    distance: torch.Tensor  # [samples, 1, 1, keys of the prompt and then of the completion], in positions
    padding: torch.Tensor  # likewise, and true where there is no key
    group_size: int
    is_traceable: ClassVar = True

    def __call__(self, query: Any, key: Any, value: Any, _: Forest, params: AttentionParams) -> torch.Tensor:
        (prompt_keys, prompt_values), (keys, values) = self.prompts, self.completions
        keys[self.slot, :, self.cached_length] = key.to(keys.dtype)
        values[self.slot, :, self.cached_length] = value.to(keys.dtype)
        query = (query * params.scale).to(keys.dtype).unflatten(1, (key.shape[1], -1))
        scores = torch.cat([self._by_prompt(query, prompt_keys.mT), self._by_sample(query, keys.mT)], -1).float()
        if params.softcap:
            scores = torch.tanh(scores / params.softcap) * params.softcap
        hidden = self.padding | (self.distance >= params.window) if params.window else self.padding
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(dim=-1)
        if params.sinks is not None:
            weights *= torch.sigmoid(scores.logsumexp(dim=-1) - params.sinks.view(key.shape[1], -1))[..., None]
        on_prompt, on_completion = weights.to(keys.dtype).split([prompt_keys.shape[2], keys.shape[2]], dim=-1)
        return (self._by_prompt(on_prompt, prompt_values) + self._by_sample(on_completion, values)).flatten(1, 2)

    # Both multiply x, [samples, KV heads, queries of each, m], by cached matrices, [slots, KV heads, m, n].
    def _by_prompt(self, x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        grouped = x.new_zeros(matrices.shape[0], x.shape[1], self.group_size, *x.shape[2:])
        grouped[self.prompt_slot, :, self.index_in_group] = x
        product = (grouped.flatten(2, 3) @ matrices).unflatten(2, (self.group_size, -1))
        return product[self.prompt_slot, :, self.index_in_group]

    def _by_sample(self, x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        by_slot = x.new_zeros(matrices.shape[0], *x.shape[1:]).index_copy_(0, self.slot, x)
        return (by_slot @ matrices).index_select(0, self.slot)


@dataclass(frozen=True)
class DecodeAttention:
    """An `Attention` whose calls go to each layer in turn."""

    layers: Iterator[LayerAttention]

    def next_layer(self) -> LayerAttention:
        return next(self.layers)

    def __call__(self, *arguments: Any) -> torch.Tensor:
        return self.next_layer()(*arguments)
