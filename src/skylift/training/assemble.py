"""Putting the engine together for a resolved config."""

from typing import Any

import torch

from skylift.batching.deal import Seat
from skylift.batching.pack import Budget
from skylift.batching.tree import Sharing
from skylift.config import Config
from skylift.console import say
from skylift.devices import Device
from skylift.engine import memory
from skylift.engine.engine import Engine
from skylift.engine.optimizer import Optimizer
from skylift.errors import SkyliftError
from skylift.models import seams
from skylift.models.balance import BiasBalancer
from skylift.models.decoder import Decoder
from skylift.models.trainee import DTYPES
from skylift.objectives.base import Objective
from skylift.objectives.kto import Kto
from skylift.objectives.likelihood import Likelihood
from skylift.objectives.orpo import Orpo
from skylift.objectives.preference import Preference, Reference
from skylift.objectives.reward import BradleyTerry, Verdicts
from skylift.parallel.divide import Divided
from skylift.parallel.layout import COPY, DATA, FSDP, PEERS
from skylift.parallel.mesh import Mesh


def choose_objective(config: Config, kind: str, reference: Reference) -> Objective:
    assert config.max_length
    if config.method == "reward":
        return BradleyTerry() if kind == "pairs" else Verdicts()
    if config.dpo.loss == "orpo":
        return Orpo(config.dpo)
    if config.method == "dpo":
        return Preference(config.dpo, reference) if kind == "pairs" else Kto(config.dpo, reference, config.max_length)
    return Likelihood()


def token_budget(config: Config, skeleton: Any, longest: int, device: Device, mesh: Mesh) -> int:
    """`--micro-tokens`, or a choice from the least free memory of any rank. Fails if the run cannot fit at all.

    On a CPU the kernel kills a process that outgrows memory, without a word, so this is the only chance to say so.
    """
    dtype, text, layout = DTYPES[config.precision], skeleton.config.get_text_config(), mesh.layout
    count, frozen = sum(parameter.numel() for parameter in skeleton.parameters()), bool(config.lora.rank)
    fixed = memory.training_bytes(count // layout.pp // layout.size(COPY), dtype, frozen)
    if layout.size(FSDP) * layout.replicas > 1:
        fixed += memory.gathered_bytes(skeleton, layout, dtype, frozen)
    free = min(mesh.world.exchange(device.free_bytes() // (mesh.world.local_size if device.is_host else 1)))
    peers = layout.size(PEERS)
    least = fixed + (longest * memory.bytes_per_token(text, dtype) // peers if device.overcommits else 0)
    if least > free:
        fix = "Lower --max-length" if fixed < free else "Use a smaller model"
        fix += "" if config.lora.rank else ", or train an adapter with --lora.rank 16"
        each = " for each rank" * (mesh.world.size > 1)
        raise SkyliftError(
            f"out of memory: this run needs about {least / 2**30:,.2f} GiB{each}, and {device.name()} has "
            f"{free / 2**30:,.2f} GiB free. {fix}."
        )
    return config.micro_tokens or memory.micro_tokens(text, dtype, free - fixed) * peers


def build_engine(config: Config, decoder: Decoder, divided: Divided, objective: Objective, device: Device) -> Engine:
    assert config.micro_tokens
    dtype, model, mesh = DTYPES[config.precision], decoder.model, divided.shards.mesh
    sharing = None
    if config.share_prefixes and not decoder.obstacle:
        if config.dropout or config.lora.dropout > 0:
            say("Prefixes are not shared: with dropout on, each sample needs its own random draws.")
        else:
            sharing = Sharing(memory.key_cost(decoder.config))
    if config.compile:
        for block in seams.block_list(model)[1]:
            block.compile(dynamic=True)
    torch.manual_seed(config.seed + mesh.world.rank)
    enough = device.enough_tokens * mesh.context.size
    return Engine(
        decoder=decoder,
        shards=divided.shards,
        runner=divided.runner,
        objective=objective,
        optimizer=Optimizer(model, divided.shards, config.optim, dtype),
        balancer=BiasBalancer(model, config.moe.bias_rate or 0.0),
        aux_weight=config.moe.aux_weight or 0.0,
        budget=Budget(config.micro_tokens, sharing, enough, memory.attention_cost(decoder.config)),
        seat=_seat(config, mesh, bool(decoder.obstacle)),
        device=device,
        dtype=dtype,
    )


def _seat(config: Config, mesh: Mesh, one_at_a_time: bool) -> Seat:
    stages, schedule = mesh.layout.pp, config.parallel.pp_schedule
    least = stages * (2 if schedule == "dualpipev" else 1)
    in_rounds = schedule in ("interleaved", "zero-bubble")
    return Seat(mesh.data_index, mesh.layout.size(DATA), mesh.split, stages, least, in_rounds, one_at_a_time)
