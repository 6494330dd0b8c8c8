"""Putting a language model's engine together. This is where a trainer's resolved options are handed out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from skylift.config import Config, MediaConfig
from skylift.console import say
from skylift.data.batching.microbatches import MicrobatchSchedule
from skylift.data.batching.pack import TokenBudget
from skylift.data.batching.tree import PrefixSharing
from skylift.data.media.processor import Processor
from skylift.devices import Device
from skylift.distributed.layout import DATA
from skylift.distributed.parallelize import ParallelModel
from skylift.engine import memory
from skylift.engine.engine import Engine
from skylift.engine.indexer import IndexerLoss
from skylift.engine.media import MediaEncoder
from skylift.engine.neftune import Neftune
from skylift.engine.offload import ActivationOffload
from skylift.engine.tower_memory import TowerMemory
from skylift.errors import SkyliftError
from skylift.models import structure
from skylift.models.balance import BiasBalancer, RouterLosses
from skylift.models.decoder import Decoder
from skylift.models.fixed_routing import FixedRouting
from skylift.models.options import DTYPES
from skylift.optim.optimizer import Optimizer
from skylift.optim.state_store import OptimizerStateStore


def build_engine(
    config: Config,
    decoder: Decoder,
    parallel: ParallelModel,
    device: Device,
    media: tuple[Processor, TowerMemory] | None = None,
) -> Engine:
    """`media` is given if the samples may have media."""
    assert config.micro_tokens
    dtype, model, mesh, sharing = DTYPES[config.precision], decoder.model, parallel.shards.mesh, None
    if config.share_prefixes and decoder.can_share_prefixes:
        if config.dropout or config.lora.dropout > 0 or config.neftune:
            noise = "NEFTune" if config.neftune else "dropout"
            say(f"Prefixes are not shared: with {noise} on, each sample needs its own random draws.")
        else:
            sharing = PrefixSharing(memory.key_cost(decoder.config), decoder.mtp_layers)
    if config.moe.fix_router:
        FixedRouting(model, mesh.tp.local_chunk)
    torch.manual_seed(config.seed + mesh.world.rank)
    enough, stages = device.saturation_tokens * mesh.context.size, mesh.layout.pp
    recompute, media_encoders = config.memory.recompute not in ("auto", "none"), decoder.media_encoders
    store = state_store(device, config.optim.states, config.memory.offload_optimizer)
    multiplier = _lr_multiplier(model, config.media, config.lr or 0.0)
    schedule = MicrobatchSchedule(
        index=mesh.data_index,
        ranks=mesh.layout.size(DATA),
        split=replace(mesh.split, mtp_layers=config.mtp.layers),
        stages=stages,
        min_microbatches=stages * (2 if config.parallel.pp_schedule == "dualpipev" else 1),
        interleaved=config.parallel.pp_schedule in ("interleaved", "zero-bubble"),
        unpacked=bool(decoder.no_packing_reason),
        fused_microbatches=config.memory.batches_per_gather,
    )
    return Engine(
        decoder=decoder,
        shards=parallel.shards,
        runner=parallel.runner,
        compile_switch=parallel.compile_switch,
        optimizer=Optimizer(model, parallel.shards, config.optim, dtype, store, multiplier),
        balancer=BiasBalancer(model, config.moe.bias_rate or 0.0),
        router_losses=RouterLosses.of(
            model, config.moe.aux_weight or 0.0, config.moe.seq_aux_weight, config.moe.z_weight
        ),
        budget=TokenBudget(config.micro_tokens, sharing, enough, memory.attention_cost(decoder.config)),
        schedule=schedule,
        device=device,
        dtype=dtype,
        offload=ActivationOffload(device) if config.memory.offload_activations else None,
        media=MediaEncoder(media_encoders, *media, mesh, device, recompute) if media_encoders and media else None,
        neftune=Neftune(model, config.neftune, config.seed) if config.neftune else None,
        mtp_weight=config.mtp.weight,
        indexer=IndexerLoss(decoder, config.indexer_weight, mesh.tp) if config.indexer_weight else None,
    )


def state_store(device: Device, states: str, offload: bool) -> OptimizerStateStore | None:
    return OptimizerStateStore(device, states, offload) if states != "fp32" or offload else None


def _lr_multiplier(model: Any, options: MediaConfig, lr: float) -> Callable[[str], float]:
    """From a weight's name to its learning rate, as a multiple of the step's."""
    part, rates = structure.component_of(model), {"encoder": options.encoder_lr, "projector": options.projector_lr}
    trained = {part(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, rate in rates.items():
        if rate and not (name in trained and lr):
            reason = "it is a multiple of --lr, which is 0" if name in trained else f"the {name} is not trained"
            raise SkyliftError(f"--media.{name}-lr has no effect here: {reason}.")
    multipliers = {name: rate / lr for name, rate in rates.items() if rate}
    return lambda name: multipliers.get(part(name), 1.0)
