"""The model's inputs for a prefill: prompts packed into one sequence, with each common prefix in it only once."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from skylift.data.batching.tree import PrefixSharing, build_tree
from skylift.data.media.processor import Processor
from skylift.devices import Device
from skylift.models.decoder import Decoder
from skylift.models.features import MediaFeatures, custom_positions, table_starts
from skylift.ops.forest import Forest
from skylift.sampling.base import Request
from skylift.types import prefix_keys


@dataclass(frozen=True)
class PrefillBatch:
    inputs: dict[str, Any]  # of the new tokens: those that the prefix cache does not have
    forest: Forest  # of the whole prompts
    is_new: tuple[bool, ...]  # for each of its segments
    new_forest: Forest  # Only those segments. One that follows a cached one is a root here.
    new_tokens: np.ndarray  # where the new tokens are in `forest`
    token_rows: list[np.ndarray]  # For each prompt, where its tokens are in `forest`.
    position_shifts: list[float]  # For each prompt, how far its media move the positions of later tokens.

    def new_segment_ending(self, token: int) -> int:
        """The segment of `new_forest` whose last token is `token` of `forest`."""
        return [x.end for x in self.new_forest.segments].index(int(np.searchsorted(self.new_tokens, token)) + 1)


@dataclass(frozen=True)
class PromptPacker:
    """It caches the media features of the last batch for the next one, so it must not outlive the weights."""

    decoder: Decoder
    processor: Processor | None
    device: Device
    _feature_cache: dict[str, Any] = field(default_factory=dict)

    def pack(self, requests: list[Request], cached: list[int], ends: list[list[int]]) -> PrefillBatch:
        """For each prompt: how many of its tokens need not run, and further lengths at which a segment must end."""
        keys = [prefix_keys(np.array(request.prompt, dtype=np.int64), request.media) for request in requests]
        tree, put = build_tree(keys, PrefixSharing(0.0 if any(cached) else 0.02)), self.device.put
        rows, tokens, positions = [tree.forest.path(leaf) for leaf in tree.leaves], tree.tokens, tree.forest.positions()
        is_new, cuts = np.zeros(len(tokens), bool), set[int]()
        for own, request, start, lengths in zip(rows, requests, cached, ends, strict=True):
            tokens[own] = request.prompt  # The tree holds keys, which differ from the tokens where there are media.
            is_new[own[start:]] = True
            cuts.update(own[[start, *lengths]].tolist())
        forest, new = tree.forest.cut_before(cuts), np.flatnonzero(is_new)
        shifts: list[float] = [0] * len(requests)
        inputs = {"input_ids": put(torch.from_numpy(tokens[new]))[None]}
        if any(request.media for request in requests):
            features, pairs = self._features(requests), [(x.media, own) for x, own in zip(requests, rows, strict=True)]
            positions, shifts = (
                features.pack_positions(pairs, positions),
                [features.position_shift(x.media) for x in requests],
            )
            forest = features.attention_mask(pairs, forest)
            embeddings = features.media_embeds(pairs, len(tokens), new, put)
            inputs = embeddings.inputs(self.decoder.body, inputs["input_ids"][0], slice(None), lambda x: x)
        inputs["position_ids"] = put(torch.from_numpy(positions[..., new]))[..., None, :]
        new_segments = tuple(bool(is_new[segment.start]) for segment in forest.segments)
        return PrefillBatch(inputs, forest, new_segments, forest.only(new_segments), new, rows, shifts)

    def _features(self, requests: list[Request]) -> MediaFeatures:
        media_encoders, processor, cached = self.decoder.media_encoders, self.processor, self._feature_cache
        assert media_encoders and processor
        media = list({item.name: item for request in requests for item in request.media}.values())
        for items in processor.batches([item for item in media if item.name not in cached]):
            chunk = processor.chunk(items)
            table, own_positions = media_encoders.encode(chunk.media, chunk.on(self.device.put))
            parts = table.split([len(media_encoders.placeholder_offsets(item)) for item in items])
            cached |= {item.name: pair for item, *pair in zip(items, parts, own_positions, strict=True)}
        features, positions = zip(*(cached[item.name] for item in media), strict=True)
        for name in cached.keys() - {item.name for item in media}:
            del cached[name]
        return MediaFeatures(
            media_encoders,
            torch.cat(features),
            table_starts(media_encoders, media),
            custom_positions(media, list(positions)),
        )
