"""Putting the engine together for a resolved config."""

import torch

from skylift.batching.deal import Seat
from skylift.batching.pack import Budget
from skylift.batching.tree import Sharing
from skylift.config import RL_METHODS, Config
from skylift.console import say
from skylift.devices import Device
from skylift.engine import memory
from skylift.engine.engine import Engine
from skylift.engine.moments import Keeper
from skylift.engine.offload import Offload
from skylift.engine.optimizer import Optimizer
from skylift.models import seams
from skylift.models.balance import BiasBalancer
from skylift.models.decoder import Decoder
from skylift.models.trainee import DTYPES
from skylift.objectives.base import Objective
from skylift.objectives.kto import Kto
from skylift.objectives.likelihood import Likelihood
from skylift.objectives.orpo import Orpo
from skylift.objectives.policy import Policy
from skylift.objectives.preference import Preference, Reference
from skylift.objectives.reward import BradleyTerry, Verdicts
from skylift.parallel.divide import Divided
from skylift.parallel.layout import DATA
from skylift.parallel.mesh import Mesh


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


def build_engine(config: Config, decoder: Decoder, divided: Divided, objective: Objective, device: Device) -> Engine:
    assert config.micro_tokens
    dtype, model, mesh = DTYPES[config.precision], decoder.model, divided.shards.mesh
    sharing = None
    if config.share_prefixes and decoder.shares:
        if config.dropout or config.lora.dropout > 0:
            say("Prefixes are not shared: with dropout on, each sample needs its own random draws.")
        else:
            sharing = Sharing(memory.key_cost(decoder.config))
    if config.compile:
        for block in seams.block_list(model)[1]:
            block.compile(dynamic=True)
    torch.manual_seed(config.seed + mesh.world.rank)
    enough = device.enough_tokens * mesh.context.size
    small, on_host = config.optim.states == "int8", config.memory.offload_optimizer
    keeper = Keeper(device, small, on_host) if small or on_host else None
    return Engine(
        decoder=decoder,
        head=decoder.head,
        shards=divided.shards,
        runner=divided.runner,
        objective=objective,
        optimizer=Optimizer(model, divided.shards, config.optim, dtype, keeper),
        balancer=BiasBalancer(model, config.moe.bias_rate or 0.0),
        aux_weight=config.moe.aux_weight or 0.0,
        budget=Budget(config.micro_tokens, sharing, enough, memory.attention_cost(decoder.config)),
        seat=_seat(config, mesh, bool(decoder.obstacle)),
        device=device,
        dtype=dtype,
        offload=Offload(device) if config.memory.offload_activations else None,
    )


def _seat(config: Config, mesh: Mesh, one_at_a_time: bool) -> Seat:
    stages, schedule = mesh.layout.pp, config.parallel.pp_schedule
    least = stages * (2 if schedule == "dualpipev" else 1)
    in_rounds = schedule in ("interleaved", "zero-bubble")
    rules = least, in_rounds, one_at_a_time, config.memory.batches_per_gather
    return Seat(mesh.data_index, mesh.layout.size(DATA), mesh.split, stages, *rules)
