"""Whole models that only run forward: a replica to generate with, and a reward model."""

from typing import Any

import torch

from skylift.config import Config, LoraConfig, MemoryConfig, ParallelConfig, QuantConfig
from skylift.config.values import updated
from skylift.data.media.processor import Chunk
from skylift.data.messages import without_media
from skylift.data.template import Template
from skylift.devices import Device
from skylift.distributed.world import World
from skylift.errors import SkyliftError
from skylift.models import hf_compat, load
from skylift.models.decoder import Decoder
from skylift.models.model_with_adapter import DTYPES
from skylift.models.source import ModelSource, open_source
from skylift.models.weights import StoredWeights
from skylift.rl.rewards import Scorer
from skylift.sampling.local import LocalSampler
from skylift.training.inputs import processor_of
from skylift.training.placement import Placement
from skylift.types import MediaItem


def replica(
    config: Config, source: ModelSource, meta_model: Any, stored: StoredWeights, longest: int, device: Device
) -> Decoder:
    """Frozen, and all on this rank, whatever the run's own layout is."""
    precision = "bf16" if config.precision == "fp8" else config.precision
    config = updated(config, {"parallel": ParallelConfig(), "memory": MemoryConfig(), "precision": precision})
    placement = Placement(config, source, meta_model, longest, device, 1)
    return placement.load(config, stored, placement.mesh(World()), frozen=True).decoder


def _decoder(config: Config, source: ModelSource, device: Device) -> Decoder:
    assert config.max_length
    stored = StoredWeights(source, config.allow_pickle).required()
    meta_model = load.build_meta_model(load.model_class(source, config.method == "reward"), source.config)
    return replica(config, source, meta_model, stored, config.max_length, device)


def generator(config: Config, source: ModelSource, device: Device) -> LocalSampler:
    """Graphs cannot be captured while another thread trains on the same device."""
    graphs = not config.rl.staleness or config.rl.engine == "process"
    decoder, processor = _decoder(config, source, device), processor_of(source, config)
    return LocalSampler(decoder, source.tokenizer, processor, device, DTYPES[config.precision], graphs)


def reward_model(config: Config, name: str, device: Device) -> Scorer:
    """It reads a chat through its own template and tokenizer, so it may be of another family."""
    source = open_source(name, {})
    if not source.adapter and not source.is_scorer:
        raise SkyliftError(f"--rl.reward: {name} is not a reward model. Train one with --method reward.")
    load.as_scorer(source)
    changes = {"method": "reward", "lora": LoraConfig(), "quant": QuantConfig()}
    model, template = _decoder(updated(config, changes), source, device).model, Template(source.tokenizer)
    hf_compat.use_own_attention(model)
    processor = processor_of(source, updated(config, {"media.processor": {}}))

    @torch.no_grad()
    def score(chat: list[Any], media: tuple[MediaItem, ...]) -> float:
        if media and processor:
            inputs = Chunk([], processor.whole(template.render(chat), media)).on(device.put)
        else:  # a model of text reads the markers
            text = template.render(without_media(chat))
            inputs = {"input_ids": device.put(torch.tensor([source.tokenizer.encode(text, add_special_tokens=False)]))}
        return model(**inputs, use_cache=False).logits.item()

    return score
