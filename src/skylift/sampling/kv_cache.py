"""The KV cache. It has a slot for each prompt, and a slot for the tokens that each sample has generated after one.

Decoding writes a new token into its slot and attends to the cache in place, so nothing is gathered or concatenated.
A prompt's keys and values are read once for all of its samples. A recurrent layer has a state in each slot instead,
and a sample starts from a copy of its prompt's.

A request that starts like a running one may read that part from the other's prompt slot. The rest of its prompt then
stands at the start of its samples' slots.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F

from skylift.ops import recurrent, sparse_attention
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest
from skylift.ops.precision import no_autocast
from skylift.ops.recurrent import Mixer, States
from skylift.ops.sparse_attention import Index, SparseParams

# Takes query, key and value as [tokens, heads, dim]. One is made for each forward pass, and each layer calls it once.
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Forest, AttentionParams], torch.Tensor]


class CacheSize(NamedTuple):
    prompt_slots: int
    prompt_length: int
    sample_slots: int
    completion_length: int

    def covering(self, other: "CacheSize") -> "CacheSize":
        return CacheSize(*map(max, self, other))

    def grown_to(self, needed: "CacheSize") -> "CacheSize":
        """What has to grow goes to a power of two, so that it is seldom reallocated."""
        return CacheSize(*(x if y <= x else 1 << (y - 1).bit_length() for x, y in zip(self, needed, strict=True)))


class DecodeBatch(NamedTuple):
    """The inputs of one decode step, each a [samples] tensor. The last three add up to the token's position."""

    token: Any
    slot: Any
    prompt_slot: Any
    index_in_group: Any  # Tells apart the running samples of one prompt.
    prompt_length: Any  # How many tokens it reads from the prompt slot.
    cached_length: Any  # How many tokens come before `token` in its own slot.
    position_shift: Any


class _Layer(NamedTuple):
    """Keys and values, both [slots, KV heads, length, dim]. Under sparse attention they are its keys and those of its
    indexer, and in a recurrent layer they are the two tensors of `States`.
    """

    prompts: list[torch.Tensor]
    samples: list[torch.Tensor]
    is_recurrent: bool


class KVCache:
    def __init__(self, size: CacheSize, group_size: int) -> None:
        """At most `group_size` samples of one prompt run at a time. The first prefill allocates the tensors."""
        self.size, self.group_size = size, group_size
        self.layers: list[_Layer] = []

    def layer(self, number: int, allocate: Callable[[int, int], list[torch.Tensor]], is_recurrent: bool) -> _Layer:
        """`allocate(slots, length)` makes the layer's tensors, if this is its first use."""
        if number == len(self.layers):
            self.layers.append(_Layer(allocate(*self.size[:2]), allocate(*self.size[2:]), is_recurrent))
        return self.layers[number]

    def resize(self, size: CacheSize) -> None:
        self.size = size
        for layer in self.layers:
            for tensors, (slots, length) in ((layer.prompts, size[:2]), (layer.samples, size[2:])):
                for index, x in enumerate(tensors):
                    within = (0, 0) * (x.ndim - 1) if layer.is_recurrent else (0, 0, 0, length - x.shape[2], 0, 0)
                    if any(padding := (*within, 0, slots - len(x))):
                        tensors[index] = F.pad(x, padding)

    def start(self, slots: torch.Tensor, prompt_slots: torch.Tensor) -> None:
        """New samples begin from their prompts' recurrent states."""
        for layer in self.layers:
            for own, prompts in zip(layer.samples, layer.prompts, strict=True) if layer.is_recurrent else ():
                own[slots] = prompts[prompt_slots]

    @property
    def recurrent_states(self) -> list[torch.Tensor]:
        return [x for layer in self.layers if layer.is_recurrent for x in layer.samples]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for layer in self.layers for x in (*layer.prompts, *layer.samples))

    def clear(self) -> None:
        """Masked entries are still multiplied by zero, so a NaN from earlier weights must not stay."""
        for tensor in (x for layer in self.layers for x in (*layer.prompts, *layer.samples)):
            tensor.zero_()

    def decode_attention(
        self, batch: DecodeBatch, used: CacheSize, group_size: int, is_in_order: bool = False
    ) -> "DecodeAttention":
        """Store one new token of each sample, and attend to the `used` part of the cache."""
        device = batch.slot.device
        in_prompt, in_completion = (
            torch.arange(x, device=device) for x in (used.prompt_length, used.completion_length)
        )
        prompt_length, cached = batch.prompt_length[:, None], batch.cached_length[:, None]
        distance = torch.cat([prompt_length + cached - in_prompt, cached - in_completion], dim=1)[:, None, None]
        padding = torch.cat([in_prompt >= prompt_length, in_completion > cached], dim=1)[:, None, None]
        layers = (
            LayerState(States(*(x[: used.sample_slots] for x in layer.samples)), batch.slot)
            if layer.is_recurrent
            else LayerAttention(
                [x[: used.prompt_slots, :, : used.prompt_length] for x in layer.prompts],
                [x[: used.sample_slots, :, : used.completion_length] for x in layer.samples],
                *(batch.slot, batch.prompt_slot, batch.index_in_group, batch.cached_length),
                *(distance, padding, group_size, is_in_order),
            )
            for layer in self.layers
        )
        return DecodeAttention(layers)


@dataclass(frozen=True)
class LayerState:
    """One recurrent layer in one decode step."""

    states: States
    slot: torch.Tensor
    is_traceable: ClassVar = True

    def mix(self, x: torch.Tensor, mixer: Mixer, _: Forest) -> torch.Tensor:
        return recurrent.step_(x, mixer, self.states, self.slot)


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
    is_in_order: bool  # whether the samples fill every slot and every group, one after another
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

    def attend_sparsely(self, query: Any, key: Any, index: Any, _: Forest, params: SparseParams) -> Any:
        """The chosen tokens are counted through the prompt's slot, and on through the sample's."""
        (prompt_keys, prompt_index_keys), (keys, index_keys) = self.prompts, self.completions
        keys[self.slot, 0, self.cached_length] = key.to(keys.dtype)
        chosen, first = index, prompt_keys.shape[2]
        with no_autocast(query):
            if isinstance(index, Index):
                index_keys[self.slot, 0, self.cached_length] = index.key.to(keys.dtype)
                asked = index.query[:, None].to(keys.dtype)
                matches = torch.cat(
                    [self._by_prompt(asked, prompt_index_keys.mT), self._by_sample(asked, index_keys.mT)], -1
                )
                scores = (index.weight[:, None, None] @ matches.float().relu()).masked_fill(self.padding, -torch.inf)
                chosen = sparse_attention.best(scores[:, 0, 0], params.top_k)
            from_prompt = prompt_keys[self.prompt_slot[:, None], 0, chosen.clamp(0, first - 1)]
            from_sample = keys[self.slot[:, None], 0, (chosen - first).clamp(min=0)]
            gathered = torch.where((chosen < first)[..., None], from_prompt, from_sample)
            weights = sparse_attention.probabilities(query.to(keys.dtype), gathered, chosen, params.scale)
            return weights.to(keys.dtype) @ gathered[..., : params.value_dim], chosen

    # Both multiply x, [samples, KV heads, queries of each, m], by cached matrices, [slots, KV heads, m, n].
    def _by_prompt(self, x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        if self.is_in_order:
            grouped = x.unflatten(0, (-1, self.group_size)).transpose(1, 2).flatten(2, 3)
            return (grouped @ matrices).unflatten(2, (self.group_size, -1)).transpose(1, 2).flatten(0, 1)
        grouped = x.new_zeros(matrices.shape[0], x.shape[1], self.group_size, *x.shape[2:])
        grouped[self.prompt_slot, :, self.index_in_group] = x
        product = (grouped.flatten(2, 3) @ matrices).unflatten(2, (self.group_size, -1))
        return product[self.prompt_slot, :, self.index_in_group]

    def _by_sample(self, x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        if self.is_in_order:
            return x @ matrices
        by_slot = x.new_zeros(matrices.shape[0], *x.shape[1:]).index_copy_(0, self.slot, x)
        return (by_slot @ matrices).index_select(0, self.slot)


@dataclass(frozen=True)
class DecodeAttention:
    """An `Attention` whose calls go to each layer in turn."""

    layers: Iterator[LayerAttention | LayerState]

    def next_layer(self) -> Any:
        return next(self.layers)

    def __call__(self, *arguments: Any) -> torch.Tensor:
        return self.next_layer()(*arguments)

    def mix(self, *arguments: Any) -> torch.Tensor:
        return self.next_layer().mix(*arguments)

    def attend_sparsely(self, *arguments: Any) -> Any:
        return self.next_layer().attend_sparsely(*arguments)
