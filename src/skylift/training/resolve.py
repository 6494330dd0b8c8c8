"""Deciding the options that the user left open, and refusing those that this model or data gives no effect."""

import math
from typing import Any

from skylift.config import RL_METHODS, Config, rl_rules
from skylift.config.changed import refuse_changed
from skylift.config.rules import SPLIT_BACKWARD
from skylift.config.values import flag, updated
from skylift.data.locate import absolute
from skylift.devices import Device
from skylift.distributed.world import World
from skylift.engine import indexer
from skylift.errors import SkyliftError
from skylift.models import balance, hf_compat, lora, low_precision, mtp, replacements, support
from skylift.models.overrides import dropout_fields
from skylift.models.source import ModelSource
from skylift.training.inputs import Data

_DPO_OPTIONS = {
    "dpo.label_smoothing": ("sigmoid", "simpo"),
    "dpo.margin": ("simpo",),
    "dpo.desirable_weight": ("kto",),
    "dpo.undesirable_weight": ("kto",),
}


def resolved(config: Config, source: ModelSource, meta_model: Any, data: Data, device: Device, world: World) -> Config:
    if config.dropout and not dropout_fields(source.config):
        raise SkyliftError("--dropout has no effect here: the model's rates are zero. Set them with --model-config.")
    if not config.dropout and (rates := set(config.model_config) & set(dropout_fields(source.config))):
        raise SkyliftError(f"--model-config {min(rates)} has no effect here: it needs --dropout true.")
    rule = balance.resolved_rule(meta_model, config.moe.aux_weight, config.moe.bias_rate, bool(config.lora.rank))
    if config.method in RL_METHODS:  # balancing would pull on a policy that has its reward to follow
        rule = config.moe.aux_weight, config.moe.bias_rate
    changes: dict[str, Any] = {
        "moe.aux_weight": rule[0],
        "moe.bias_rate": rule[1],
        **_lora(config, source),
        **_dpo(config, data),
        **rl_rules.defaults(config),
    }
    if data.has_media and config.rl.engine == "vllm":
        raise SkyliftError("--rl.engine vllm is given text only, and the data has media. Use the built-in engine.")
    low_precision.check(config, meta_model, device)
    _check_memory(config, meta_model)
    if config.compile is None:
        # Python loops over chunks of state would be compiled again for every length.
        loops = support.packing_ruled_out(source.text_config, data.longest)
        changes["compile"] = (
            device.compiles
            and not loops
            and config.parallel.pp_schedule not in SPLIT_BACKWARD
            and not config.rl.replay_routing
        )
    return updated(in_general(config, device, world), changes)


def in_general(config: Config, device: Device, world: World) -> Config:
    """What does not depend on the kind of model."""
    changes: dict[str, Any] = {
        "output": absolute(config.output),
        "data.files": [absolute(entry) for entry in config.data.files],
        "eval_data": [absolute(entry) for entry in config.eval_data],
    }
    if config.steps is None and config.epochs is None:
        changes["epochs"] = 1
    if config.precision == "auto":
        changes["precision"] = device.precision()
    if world.size == world.local_size > 1:
        changes["nproc"] = world.size
    if (config.eval_data or config.data.validation or config.eval_tasks) and config.eval_every is None:
        changes["eval_every"] = 100
    if device.is_host:
        offloads = ["memory.offload_activations", "memory.offload_optimizer"]
        refuse_changed(config, offloads, "moves tensors to host memory, where a CPU's already are")
    return updated(config, changes)


def check_extra_losses(config: Config, source: ModelSource) -> None:
    for key, families in (("mtp.layers", mtp.FAMILIES), ("indexer_weight", indexer.FAMILIES)):
        if (family := source.config.model_type) not in families:
            refuse_changed(config, [key], f"is for {', '.join(families)} models, and this is a {family}")
    if config.mtp.layers and support.rope_limit(source.text_config) < math.inf:
        raise SkyliftError("--mtp.layers cannot be used with a RoPE that changes with the length. Use yarn or none.")
    if config.mtp.layers and config.parallel.pp_schedule in SPLIT_BACKWARD and source.config.tie_word_embeddings:
        raise SkyliftError(
            f"--mtp.layers cannot be used with --parallel.pp-schedule {config.parallel.pp_schedule} on a model whose "
            "head is tied to its embedding. Use interleaved."
        )


def _check_memory(config: Config, meta_model: Any) -> None:
    if config.memory.mlp_chunk and not replacements.has_gated_mlp(meta_model):
        raise SkyliftError("--memory.mlp-chunk has no effect here: this model has no dense gated MLP.")
    if (config.memory.recompute_layers or 0) > (layers := len(hf_compat.block_list(meta_model)[1])):
        raise SkyliftError(f"--memory.recompute-layers is more than this model's {layers} layers. Lower it.")


def with_rate(config: Config, from_random: bool) -> Config:
    """What can be decided only once it is known whether the model has weights."""
    if from_random and (config.method not in ("pretrain", "diffusion") or config.lora.rank):
        raise SkyliftError(
            f"{config.model} has a config but no weights. "
            "To start from random ones, use --method pretrain or diffusion, without LoRA."
        )
    lr = _default_rate(config, from_random) if config.lr is None else config.lr
    if config.optim.min_lr > lr:
        raise SkyliftError("--optim.min-lr is above --lr. Lower it.")
    critic = {"rl.critic_lr": lr} if config.method == "ppo" and config.rl.critic_lr is None else {}
    return updated(config, {"lr": lr, **critic})


def _default_rate(config: Config, from_random: bool) -> float:
    if from_random:
        return 1e-3
    full, adapter = (1e-6, 1e-5) if config.method in ("dpo", *RL_METHODS) else (2e-5, 2e-4)
    return adapter if config.lora.rank else full


def adapter_scale(config: Config) -> dict[str, Any]:
    if not config.lora.rank:
        return {}
    refuse_changed(config, ["export_dtype"], "is for full weights, and an adapter is always saved in fp32")
    return {"lora.alpha": config.lora.alpha or 2 * config.lora.rank}


def _lora(config: Config, source: ModelSource) -> dict[str, Any]:
    if not (scale := adapter_scale(config)) or source.adapter is None:
        return scale
    stored = lora.stored_options(source.adapter)
    for key, given, own in (("lora.rank", config.lora.rank, "r"), ("lora.alpha", config.lora.alpha, "lora_alpha")):
        if given not in (None, stored[own]):
            raise SkyliftError(
                f"{config.model} is an adapter with {flag(key)} {stored[own]}. Give that value to go on training it, "
                "or leave out --lora.rank to merge it and train every weight."
            )
    refuse_changed(
        config,
        ["lora.dropout", "lora.targets", "lora.full", "media.freeze"],
        "cannot change the adapter that --model is",
    )
    return {"lora.alpha": stored["lora_alpha"]}


def _dpo(config: Config, data: Data) -> dict[str, Any]:
    if config.method != "dpo":
        return {}
    loss = config.dpo.loss or ("sigmoid" if data.kind == "pairs" else "kto")
    if (loss == "kto") != (data.kind == "labelled"):
        needs = "answers labelled yes or no" if loss == "kto" else "pairs of a chosen and a rejected answer"
        raise SkyliftError(f"--dpo.loss {loss} needs {needs}. Leave it out to get the loss that fits this data.")
    if loss == "kto" and config.batch_size < 2:
        raise SkyliftError("--dpo.loss kto compares each answer with another of its step. Raise --batch-size.")
    for key, losses in _DPO_OPTIONS.items():
        if loss not in losses:
            refuse_changed(config, [key], f"needs --dpo.loss {' or '.join(losses)}")
    return {"dpo.loss": loss, "dpo.beta": config.dpo.beta or (2.0 if loss == "simpo" else 0.1)}
