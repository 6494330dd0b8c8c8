"""Keys and values during generation: once for each prompt, and once for what each sample has added to it.

A new token is written into its slot, and attention reads the stored tensors where they lie. A prompt's keys are read
once for all its samples together.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F

from skylift.ops.attention import attend
from skylift.ops.attention_plain import Scoring
from skylift.ops.forest import Forest
from skylift.ops.precision import compute_dtype

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Forest, Scoring], torch.Tensor]


@dataclass(frozen=True)
class Extent:
    """A size of the cache, or how much of it is in use."""

    prompts: int
    prompt_length: int
    slots: int
    length: int


class Cache:
    def __init__(self, size: Extent, lanes: int) -> None:
        """A prompt has at most `lanes` samples in progress."""
        self.size, self._lanes = size, lanes
        # For each layer, keys and values, each [prompts or slots, key heads, length, dim].
        self._prompts: list[list[torch.Tensor]] = []
        self._samples: list[list[torch.Tensor]] = []

    def make_room(self, length: int) -> None:
        if length > self.size.length:
            extra, self.size = self.size.length, replace(self.size, length=2 * self.size.length)
            for layer in self._samples:
                layer[:] = [F.pad(x, (0, 0, 0, extra)) for x in layer]

    def prefilling(self, paths: dict[int, torch.Tensor]) -> Attention:
        """For one pass over a forest of prompts. `paths` has the rows of each one's tokens, by its place here."""
        layers, size = count(), self.size

        def attention(query: Any, key: Any, value: Any, forest: Forest, scoring: Scoring) -> torch.Tensor:
            if (layer := next(layers)) == len(self._prompts):
                homes = (self._prompts, size.prompts, size.prompt_length), (self._samples, size.slots, size.length)
                for home, rows, length in homes:
                    shapes = [(rows, x.shape[1], length, x.shape[2]) for x in (key, value)]
                    home.append([key.new_zeros(shape, dtype=compute_dtype(key)) for shape in shapes])
            for place, path in paths.items():
                for stored, new in zip(self._prompts[layer], (key, value), strict=True):
                    stored[place, :, : len(path)] = new[path].transpose(0, 1)
            return attend(query, key, value, forest, scoring)

        return attention

    def decoding(self, seats: torch.Tensor, used: Extent) -> Attention:
        """For one pass over a token of each sample. `seats` [5, samples] is what the first line below unpacks."""
        slot, place, lane, prompt_length, length = seats
        layers = zip(self._prompts, self._samples, strict=True)

        @cache
        def hidden(window: int | None) -> torch.Tensor:
            far, near = (torch.arange(size, device=seats.device) for size in (used.prompt_length, used.length))
            behind = torch.cat([(prompt_length + length)[:, None] - far, length[:, None] - near], dim=1)
            unwritten = torch.cat([far >= prompt_length[:, None], near > length[:, None]], dim=1)
            return (unwritten | (behind >= (window or 2**31)))[:, None, None]

        def by_prompt(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
            laid = x.new_zeros(used.prompts, x.shape[1], self._lanes, *x.shape[2:])
            laid[place, :, lane] = x
            return (laid.flatten(2, 3) @ matrices).unflatten(2, (self._lanes, -1))[place, :, lane]

        def by_slot(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
            return (x.new_zeros(used.slots, *x.shape[1:]).index_copy_(0, slot, x) @ matrices).index_select(0, slot)

        def attention(query: Any, key: Any, value: Any, _: Forest, scoring: Scoring) -> torch.Tensor:
            prompts, samples = next(layers)
            for stored, new in zip(samples, (key, value), strict=True):
                stored[slot, :, length] = new.to(stored.dtype)
            far_keys, far_values = (x[: used.prompts, :, : used.prompt_length] for x in prompts)
            keys, values = (x[: used.slots, :, : used.length] for x in samples)
            query = (query * scoring.scale).to(keys.dtype).unflatten(1, (key.shape[1], -1))
            scores = torch.cat([by_prompt(query, far_keys.mT), by_slot(query, keys.mT)], dim=-1).float()
            if scoring.softcap:
                scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
            weights = scores.masked_fill_(hidden(scoring.window), -torch.inf).softmax(dim=-1)
            if scoring.sinks is not None:
                weights *= torch.sigmoid(scores.logsumexp(dim=-1) - scoring.sinks.view(key.shape[1], -1))[..., None]
            far, near = weights.to(keys.dtype).split([used.prompt_length, used.length], dim=-1)
            return (by_prompt(far, far_values) + by_slot(near, values)).flatten(1, 2)

        return attention
