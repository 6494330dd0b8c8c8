"""The model's inputs for a prefill: prompts packed into one sequence, with each common prefix in it only once."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from skylift.data.batching.tree import PrefixSharing, build_tree
from skylift.data.media.processor import Processor, batch_media
from skylift.devices import Device
from skylift.models.decoder import Decoder
from skylift.models.features import MediaFeatures, custom_positions, table_starts
from skylift.ops.forest import Forest
from skylift.sampling.base import Request
from skylift.types import prefix_keys


class PrefillBatch(NamedTuple):
    inputs: dict[str, Any]
    forest: Forest
    token_rows: list[np.ndarray]  # For each prompt, where its tokens are in the packed sequence.
    leaves: list[int]  # For each prompt, its last segment.
    position_shifts: list[float]  # For each prompt, how far its media move the positions of later tokens.


@dataclass(frozen=True)
class PromptPacker:
    """It caches the media features of the last batch for the next one, so it must not outlive the weights."""

    decoder: Decoder
    processor: Processor | None
    device: Device
    _feature_cache: dict[str, Any] = field(default_factory=dict)

    def pack(self, requests: list[Request]) -> PrefillBatch:
        keys = [prefix_keys(np.array(request.prompt, dtype=np.int64), request.media) for request in requests]
        tree, put = build_tree(keys, PrefixSharing(0.02)), self.device.put
        rows, tokens, positions = [tree.forest.path(leaf) for leaf in tree.leaves], tree.tokens, tree.forest.positions()
        for own, request in zip(rows, requests, strict=True):
            tokens[own] = request.prompt  # The tree holds keys, which differ from the tokens where there are media.
        shifts: list[float] = [0] * len(requests)
        inputs = {"input_ids": put(torch.from_numpy(tokens))[None]}
        if any(request.media for request in requests):
            features, pairs = self._features(requests), [(x.media, own) for x, own in zip(requests, rows, strict=True)]
            positions, shifts = (
                features.pack_positions(pairs, positions),
                [features.position_shift(x.media) for x in requests],
            )
            embeddings = features.media_embeds(pairs, len(tokens), slice(None), put)
            inputs = embeddings.inputs(self.decoder.body, inputs["input_ids"][0], slice(None), lambda x: x)
        inputs["position_ids"] = put(torch.from_numpy(positions))[..., None, :]
        return PrefillBatch(inputs, tree.forest, rows, tree.leaves, shifts)

    def _features(self, requests: list[Request]) -> MediaFeatures:
        media_encoders, processor, cached = self.decoder.media_encoders, self.processor, self._feature_cache
        assert media_encoders and processor
        media = list({item.name: item for request in requests for item in request.media}.values())
        for items in batch_media([item for item in media if item.name not in cached], processor.options.chunk):
            chunk = processor.chunk(items)
            encoded = media_encoders.encode(chunk.media, chunk.on(self.device.put))
            parts = encoded.features.split([len(media_encoders.placeholder_offsets(item)) for item in items])
            cached |= {item.name: pair for item, *pair in zip(items, parts, encoded.positions, strict=True)}
        features, positions = zip(*(cached[item.name] for item in media), strict=True)
        for name in cached.keys() - {item.name for item in media}:
            del cached[name]
        return MediaFeatures(
            media_encoders,
            torch.cat(features),
            table_starts(media_encoders, media),
            custom_positions(media, list(positions)),
        )
