"""Whole models that only run forward: a replica to generate with, and a reward model."""

from typing import Any

import torch

from skylift.cluster.world import World
from skylift.config import Config, LoraConfig, MemoryConfig, ParallelConfig, QuantConfig
from skylift.data.template import Template
from skylift.devices import Device
from skylift.errors import SkyliftError
from skylift.models import load, seams
from skylift.models.decoder import Decoder
from skylift.models.source import Source, open_source
from skylift.models.trainee import DTYPES
from skylift.models.weights import StoredWeights
from skylift.options.values import updated
from skylift.rl.rewards import Scorer
from skylift.rollout.builtin import Builtin
from skylift.training.placement import Placement


def _decoder(config: Config, source: Source, device: Device) -> Decoder:
    assert config.max_length
    precision = "bf16" if config.precision == "fp8" else config.precision
    config = updated(config, {"parallel": ParallelConfig(), "memory": MemoryConfig(), "precision": precision})
    stored = StoredWeights(source, config.allow_pickle)
    if not stored:
        raise SkyliftError(f"{source.base} has a config but no weights.")
    skeleton = load.skeleton(load.model_class(source.config, config.method == "reward"), source.config)
    placement = Placement(config, source, skeleton, config.max_length or 0, device, 1)
    return placement.load(config, stored, placement.mesh(World()), frozen=True).decoder


def generator(config: Config, source: Source, device: Device) -> Builtin:
    """Graphs cannot be captured while another thread trains on the same device."""
    graphs = not config.rl.staleness or config.rl.engine == "process"
    return Builtin(_decoder(config, source, device), source.tokenizer, device, DTYPES[config.precision], graphs)


def reward_model(config: Config, name: str, device: Device) -> Scorer:
    """It reads a chat through its own template and tokenizer, so it may be of another family."""
    source = open_source(name, {})
    if not source.adapter and not any("SequenceClassification" in x for x in source.config.architectures or ()):
        raise SkyliftError(f"--rl.reward: {name} is not a reward model. Train one with --method reward.")
    load.as_scorer(source)
    changes = {"method": "reward", "lora": LoraConfig(), "quant": QuantConfig()}
    model, template = _decoder(updated(config, changes), source, device).model, Template(source.tokenizer)
    seams.use_own_attention(model)

    @torch.no_grad()
    def score(chat: list[Any]) -> float:
        ids = source.tokenizer.encode(template.render(chat), add_special_tokens=False)
        return model(input_ids=device.put(torch.tensor([ids])), use_cache=False).logits.item()

    return score
