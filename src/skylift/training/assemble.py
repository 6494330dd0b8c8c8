"""Putting the engine together for a resolved config."""

from typing import Any

import torch

from skylift.batching.pack import Budget
from skylift.batching.tree import Sharing
from skylift.config import Config
from skylift.console import say
from skylift.devices import Device
from skylift.engine import memory
from skylift.engine.engine import Engine
from skylift.engine.optimizer import Optimizer
from skylift.errors import SkyliftError
from skylift.models.balance import BiasBalancer
from skylift.models.decoder import Decoder
from skylift.models.trainee import DTYPES
from skylift.objectives.base import Objective
from skylift.objectives.kto import Kto
from skylift.objectives.likelihood import Likelihood
from skylift.objectives.orpo import Orpo
from skylift.objectives.preference import Preference, Reference
from skylift.objectives.reward import BradleyTerry, Verdicts


def choose_objective(config: Config, kind: str, reference: Reference) -> Objective:
    assert config.max_length
    if config.method == "reward":
        return BradleyTerry() if kind == "pairs" else Verdicts()
    if config.dpo.loss == "orpo":
        return Orpo(config.dpo)
    if config.method == "dpo":
        return Preference(config.dpo, reference) if kind == "pairs" else Kto(config.dpo, reference, config.max_length)
    return Likelihood()


def token_budget(config: Config, skeleton: Any, longest: int, device: Device) -> int:
    """`--micro-tokens`, or a choice from free memory. Fails if the run cannot fit at all.

    On a CPU the kernel kills a process that outgrows memory, without a word, so this is the only chance to say so.
    """
    dtype, text = DTYPES[config.precision], skeleton.config.get_text_config()
    count = sum(parameter.numel() for parameter in skeleton.parameters())
    fixed = memory.training_bytes(count, dtype, frozen=bool(config.lora.rank))
    free = device.free_bytes()
    least = fixed + (longest * memory.bytes_per_token(text, dtype) if device.overcommits else 0)
    if least > free:
        fix = "Lower --max-length" if fixed < free else "Use a smaller model"
        fix += "" if config.lora.rank else ", or train an adapter with --lora.rank 16"
        raise SkyliftError(
            f"out of memory: this run needs about {least / 2**30:,.2f} GiB, and {device.name()} has "
            f"{free / 2**30:,.2f} GiB free. {fix}."
        )
    return config.micro_tokens or memory.micro_tokens(text, dtype, free - fixed)


def build_engine(config: Config, model: Any, objective: Objective, longest: int, device: Device) -> Engine:
    assert config.micro_tokens
    dtype = DTYPES[config.precision]
    dropout = config.dropout or config.lora.dropout > 0
    decoder = Decoder(model, device, dtype, longest, scorer=config.method == "reward", dropout=dropout)
    sharing = None
    if config.share_prefixes and not decoder.obstacle:
        if dropout:
            say("Prefixes are not shared: with dropout on, each sample needs its own random draws.")
        else:
            sharing = Sharing(memory.key_cost(decoder.config))
    if config.compile:
        for block in decoder.blocks():
            block.compile(dynamic=True)
    torch.manual_seed(config.seed)
    return Engine(
        decoder=decoder,
        objective=objective,
        optimizer=Optimizer(model, config.optim, dtype),
        balancer=BiasBalancer(model, config.moe.bias_rate or 0.0),
        aux_weight=config.moe.aux_weight or 0.0,
        budget=Budget(config.micro_tokens, sharing, device.enough_tokens),
        device=device,
        dtype=dtype,
    )
