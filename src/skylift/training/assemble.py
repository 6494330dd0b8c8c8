"""Putting the engine together for a resolved config."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from skylift.config import RL_METHODS, Config
from skylift.console import say
from skylift.data.batching.microbatches import MicrobatchSchedule
from skylift.data.batching.pack import TokenBudget
from skylift.data.batching.tree import PrefixSharing
from skylift.data.media.processor import Processor
from skylift.devices import Device
from skylift.distributed.layout import DATA
from skylift.distributed.mesh import Mesh
from skylift.distributed.parallelize import ParallelModel
from skylift.engine import memory
from skylift.engine.engine import Engine
from skylift.engine.indexer import IndexerLoss
from skylift.engine.media import MediaPass
from skylift.engine.offload import ActivationOffload
from skylift.errors import SkyliftError
from skylift.losses.base import Objective
from skylift.losses.kto import Kto
from skylift.losses.likelihood import Likelihood
from skylift.losses.orpo import Orpo
from skylift.losses.policy import Policy
from skylift.losses.preference import Preference, Reference
from skylift.losses.reward import BradleyTerry, Verdicts
from skylift.models import hf_compat
from skylift.models.balance import BiasBalancer
from skylift.models.decoder import Decoder
from skylift.models.model_with_adapter import DTYPES
from skylift.optim.optimizer import Optimizer
from skylift.optim.state_store import OptimizerStateStore


def choose_objective(config: Config, kind: str, reference: Reference) -> Objective:
    assert config.max_length
    if config.method in RL_METHODS:
        return Policy(config.rl)
    if config.method == "reward":
        return BradleyTerry() if kind == "pairs" else Verdicts()
    if config.dpo.loss == "orpo":
        return Orpo(config.dpo)
    if config.method == "dpo":
        return Preference(config.dpo, reference) if kind == "pairs" else Kto(config.dpo, reference, config.max_length)
    return Likelihood()


def build_engine(
    config: Config,
    decoder: Decoder,
    divided: ParallelModel,
    objective: Objective,
    device: Device,
    processor: Processor | None = None,
) -> Engine:
    """`processor` is given if the samples may have media."""
    assert config.micro_tokens
    dtype, model, mesh = DTYPES[config.precision], decoder.model, divided.shards.mesh
    sharing = None
    if config.share_prefixes and decoder.shares:
        if config.dropout or config.lora.dropout > 0:
            say("Prefixes are not shared: with dropout on, each sample needs its own random draws.")
        else:
            sharing = PrefixSharing(memory.key_cost(decoder.config), decoder.mtp_layers)
    if config.compile:
        for block in hf_compat.block_list(model)[1]:
            block.compile(dynamic=True)
    torch.manual_seed(config.seed + mesh.world.rank)
    enough = device.enough_tokens * mesh.context.size
    recompute, towers = config.memory.recompute not in ("auto", "none"), decoder.towers
    decoder.indexed = config.indexer_weight > 0
    return Engine(
        decoder=decoder,
        head=decoder.head,
        shards=divided.shards,
        runner=divided.runner,
        objective=objective,
        optimizer=Optimizer(model, divided.shards, config.optim, dtype, keeper(config, device), _pace(config, model)),
        balancer=BiasBalancer(model, config.moe.bias_rate or 0.0),
        aux_weight=config.moe.aux_weight or 0.0,
        budget=TokenBudget(config.micro_tokens, sharing, enough, memory.attention_cost(decoder.config)),
        schedule=_seat(config, mesh, bool(decoder.no_packing_reason)),
        device=device,
        dtype=dtype,
        offload=ActivationOffload(device) if config.memory.offload_activations else None,
        media=MediaPass(towers, processor, mesh, device, recompute) if towers and processor else None,
        mtp_weight=config.mtp.weight,
        indexer=IndexerLoss(model, config.indexer_weight, mesh.tp) if decoder.indexed else None,
    )


def keeper(config: Config, device: Device) -> OptimizerStateStore | None:
    small, on_host = config.optim.states == "int8", config.memory.offload_optimizer
    return OptimizerStateStore(device, small, on_host) if small or on_host else None


def _pace(config: Config, model: Any) -> Callable[[str], float]:
    part, rates = hf_compat.part_of(model), {"encoder": config.media.encoder_lr, "projector": config.media.projector_lr}
    trained = {part(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, rate in rates.items():
        if rate and not (name in trained and config.lr):
            reason = "it is a multiple of --lr, which is 0" if name in trained else f"the {name} is not trained"
            raise SkyliftError(f"--media.{name}-lr has no effect here: {reason}.")
    paces = {name: rate / config.lr for name, rate in rates.items() if rate and config.lr}
    return lambda name: paces.get(part(name), 1.0)


def _seat(config: Config, mesh: Mesh, one_at_a_time: bool) -> MicrobatchSchedule:
    stages, schedule = mesh.layout.pp, config.parallel.pp_schedule
    least = stages * (2 if schedule == "dualpipev" else 1)
    in_rounds = schedule in ("interleaved", "zero-bubble")
    rules = least, in_rounds, one_at_a_time, config.memory.batches_per_gather
    return MicrobatchSchedule(
        mesh.data_index, mesh.layout.size(DATA), replace(mesh.split, mtp_layers=config.mtp.layers), stages, *rules
    )
