"""What the language model takes for a forest of prompts."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from skylift.data.batching.tree import PrefixSharing, grow
from skylift.data.media.processor import Processor, in_chunks
from skylift.devices import Device
from skylift.models.decoder import Decoder
from skylift.models.features import Features, starts_of, unusual
from skylift.ops.forest import Forest
from skylift.sampling.base import Request
from skylift.types import prefix_keys


@dataclass(frozen=True)
class Laid:
    forest: Forest
    paths: list[np.ndarray]  # for each prompt, where its tokens lie
    shifts: list[float]  # for each, how far its media move the positions after it
    inputs: dict[str, Any]


@dataclass(frozen=True)
class Prompts:
    """For one set of weights: it remembers the last prompts' media, which the next ones often share."""

    decoder: Decoder
    processor: Processor | None
    device: Device
    _recent: dict[str, Any] = field(default_factory=dict)

    def lay(self, requests: list[Request]) -> Laid:
        put, prompts = self.device.put, [np.array(request.prompt, dtype=np.int64) for request in requests]
        tree = grow(
            [prefix_keys(tokens, x.media) for tokens, x in zip(prompts, requests, strict=True)], PrefixSharing(0.02)
        )
        paths, tokens = [tree.forest.path(leaf) for leaf in tree.leaves], tree.tokens
        for path, prompt in zip(paths, prompts, strict=True):
            tokens[path] = prompt
        positions = tree.forest.positions()
        shifts: list[float] = [0] * len(requests)
        inputs = {"input_ids": put(torch.from_numpy(tokens))[None]}
        if any(request.media for request in requests):
            features, pairs = self._features(requests), [(x.media, y) for x, y in zip(requests, paths, strict=True)]
            positions, shifts = features.positions_of(pairs, positions), [features.shift(x.media) for x in requests]
            shown = features.shown(pairs, len(tokens), slice(None), put)
            inputs = shown.inputs(self.decoder.body, inputs["input_ids"][0], slice(None), lambda x: x)
        return Laid(
            tree.forest, paths, shifts, inputs | {"position_ids": put(torch.from_numpy(positions))[..., None, :]}
        )

    def _features(self, requests: list[Request]) -> Features:
        towers, processor = self.decoder.towers, self.processor
        assert towers and processor
        media = list({medium.name: medium for request in requests for medium in request.media}.values())
        known = self._recent
        for some in in_chunks([medium for medium in media if medium.name not in known], processor.options.chunk):
            chunk = processor.chunk(some)
            encoded = towers.encode(chunk.media, chunk.on(self.device.put))
            parts = encoded.features.split([len(towers.slots(medium)) for medium in some])
            known |= {x.name: pair for x, *pair in zip(some, parts, encoded.positions, strict=True)}
        features, positions = zip(*(known[medium.name] for medium in media), strict=True)
        for name in known.keys() - {medium.name for medium in media}:
            del known[name]
        return Features(towers, torch.cat(features), starts_of(towers, media), unusual(media, list(positions)))
