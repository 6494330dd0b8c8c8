"""Deciding the options that the user left open, and refusing those that this model gives no effect.

A trainer does this once, when it is made. What it builds then gets only the groups and values that it needs.
"""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from skylift.config import Config, MoeConfig, mix
from skylift.config.rl_rules import JUDGE, REWARD_MODEL
from skylift.config.rules import SPLIT_BACKWARD
from skylift.config.values import flag
from skylift.console import warn
from skylift.data.dataset import InMemoryRows
from skylift.data.loader import Batching
from skylift.data.locate import absolute
from skylift.data.media.processor import Processor
from skylift.data.read_options import ReadOptions
from skylift.data.templates.template import verbatim_template
from skylift.data.templates.thinking import with_thinking_default
from skylift.devices import Device
from skylift.distributed.world import World
from skylift.engine.memory import Workload
from skylift.engine.model_loader import ModelLoader
from skylift.errors import SkyliftError
from skylift.models import balance, lora, low_precision, mtp, replacements, structure, support
from skylift.models.forest_layers import SPARSE_FAMILIES
from skylift.models.load import configure_reward_model
from skylift.models.options import ModelOptions
from skylift.models.overrides import dropout_fields
from skylift.models.source import ModelSource, chat_template, open_source
from skylift.ops import mc2
from skylift.types import View

# These look positions up in a table, and so fail beyond it. With RoPE, going beyond is the user's choice.
LEARNED_POSITIONS = {"gpt2", "gpt_neo", "gpt_bigcode", "opt", "biogpt", "xglm", "gptj", "codegen", "ctrl"}

# What a frozen model does not take over from the one that it is `like`.
FOR_A_FROZEN_MODEL: dict[str, Any] = {
    **{
        name: getattr(Config(), name)
        for name in ("lora", "quant", "mtp", "optim", "dropout", "neftune", "indexer_weight")
    },
    **{"moe": MoeConfig(), "data.chat_template": None, "data.thinking": None, "fork": None, "fork_skip": 0},
}
_MOST_ADDED_TOKENS = 16
_BACKGROUND_CACHE_FRACTION = 0.2  # of a device's memory


def open_model(config: Config, view: View, source: ModelSource | None = None) -> tuple[ModelSource, ReadOptions]:
    """The model's config and tokenizer, and how to tokenise data for it. No weight is read."""
    source = source or open_source(config.model, config.model_config)
    tokenizer, text = source.tokenizer, source.text_config
    if name := config.data.chat_template:
        tokenizer.chat_template = verbatim_template(tokenizer) if name == "none" else chat_template(name)
    if config.data.thinking is not None:
        tokenizer.chat_template = with_thinking_default(tokenizer.chat_template, config.data.thinking)
    length, limit = (
        source.max_length(config.max_length, config.rl.max_new_tokens * (view == "prompts")),
        source.positions,
    )
    if limit and length > limit:
        if text.model_type in LEARNED_POSITIONS:
            raise SkyliftError(f"--max-length {length} is beyond this model's {limit} positions. Lower it.")
        warn(f"--max-length {length} is beyond the model's {limit} positions. --model-config can extend its RoPE.")
    if view == "scored":
        configure_reward_model(source)
    composite, pad_id = structure.is_composite(source.config), getattr(text, "pad_token_id", None)
    processor = Processor(source.processor_folder, source.config, tokenizer, config.media) if composite else None
    return source, ReadOptions(tokenizer, config.data, view, length, text.vocab_size, pad_id, processor=processor)


def for_any_model(config: Config, device: Device, world: World, width: int = 0) -> dict[str, Any]:
    """Paths become absolute, so that the run's config.yaml works from any directory. See `Device` for `width`."""
    changes: dict[str, Any] = {
        "model": absolute_if_local(config.model),
        "data.files": list(map(absolute, config.data.files)),
        "data.chat_template": config.data.chat_template and absolute_if_local(config.data.chat_template),
        "eval_data": list(map(absolute, config.eval_data)),
        "loss": config.loss and _absolute_function(config.loss),
        "callbacks": list(map(_absolute_function, config.callbacks)),
        "rl.reward": list(map(_absolute_function, config.rl.reward)),
        "rl.tools": list(map(_absolute_function, config.rl.tools)),
        "rl.agent": config.rl.agent and _absolute_function(config.rl.agent),
        "rl.env": config.rl.env and _absolute_function(config.rl.env),
        "rl.critic": config.rl.critic and absolute_if_local(config.rl.critic),
        "rl.replay": config.rl.replay and absolute(config.rl.replay),
        "fork": config.fork and absolute(config.fork),
        "distill.teacher": config.distill.teacher and absolute_if_local(config.distill.teacher),
        "distill.tokenizer": config.distill.tokenizer and absolute_if_local(config.distill.tokenizer),
        "precision": device.precision(config.precision, width),
    }
    if config.steps is None and config.epochs is None:
        changes["epochs"] = 1
    if world.size == world.local_size > 1:
        changes["nproc"] = world.size
    if config.eval_data or config.data.validation or config.eval_tasks:
        changes["eval_every"] = config.eval_every or 100
    if config.lora.rank:
        config.refuse_changed(["export_dtype"], "is for full weights, and an adapter is always saved in fp32")
        changes["lora.alpha"] = config.lora.alpha or 2 * config.lora.rank
    elif device.is_host and width and config.precision == config.export_dtype == "auto":
        # bf16 would round away the updates of the short runs that a CPU is used for.
        changes["export_dtype"] = "fp32" if changes["precision"] == "bf16" else "auto"
    if device.is_host:
        offloads = ["memory.offload_activations", "memory.offload_optimizer"]
        config.refuse_changed(offloads, "moves tensors to host memory, where a CPU's already are")
    return changes


def learning_rate(config: Config, from_random: bool, from_scratch: bool) -> float:
    """`from_scratch` is whether the caller allows the model to have no weights."""
    if from_random and (config.lora.rank or not from_scratch):
        raise SkyliftError(
            f"{config.model} has a config but no weights. "
            "To start from random ones, use --method pretrain or diffusion, without LoRA."
        )
    lr = (1e-3 if from_random else 2e-4 if config.lora.rank else 2e-5) if config.lr is None else config.lr
    if config.optim.min_lr > lr:
        raise SkyliftError("--optim.min-lr is above --lr. Lower it.")
    return lr


def check_source(config: Config, source: ModelSource) -> None:
    """What must be refused before even a meta model is built."""
    if config.dropout and not dropout_fields(source.config):
        raise SkyliftError("--dropout has no effect here: the model's rates are zero. Set them with --model-config.")
    if not config.dropout and (rates := set(config.model_config) & set(dropout_fields(source.config))):
        raise SkyliftError(f"--model-config {min(rates)} has no effect here: it needs --dropout true.")
    for key, families in (("mtp.layers", mtp.FAMILIES), ("indexer_weight", SPARSE_FAMILIES)):
        if (family := source.config.model_type) not in families:
            config.refuse_changed([key], f"is for {', '.join(sorted(families))} models, and this is a {family}")
    if config.mtp.layers > 1 and mtp.is_stored_apart(source.config):
        raise SkyliftError(f"a {source.config.model_type} checkpoint has room for one such layer. Use --mtp.layers 1.")
    if config.mtp.layers and source.with_media:
        raise SkyliftError("--mtp.layers is for text, and the data has media. Leave it out.")
    if config.mtp.layers and support.rope_limit(source.text_config) < math.inf:
        raise SkyliftError("--mtp.layers cannot be used with a RoPE that changes with the length. Use yarn or none.")
    if config.mtp.layers and config.parallel.pp_schedule in SPLIT_BACKWARD and source.config.tie_word_embeddings:
        raise SkyliftError(
            f"--mtp.layers cannot be used with --parallel.pp-schedule {config.parallel.pp_schedule} on a model whose "
            "head is tied to its embedding. Use interleaved."
        )
    if source.in_memory:
        config.refuse_changed(["model_config", "mtp.layers", "rl.engine"], "needs the model as a name or a folder")


def for_adapter(config: Config, source: ModelSource) -> dict[str, Any]:
    """Training goes on with the options of an adapter that --model names."""
    if not (config.lora.rank and source.adapter):
        return {}
    stored = lora.stored_options(source.adapter)
    for key, given, own in (("lora.rank", config.lora.rank, "r"), ("lora.alpha", config.lora.alpha, "lora_alpha")):
        if given not in (None, stored[own]):
            raise SkyliftError(
                f"{config.model} is an adapter with {flag(key)} {stored[own]}. Give that value to go on training it, "
                "or leave out --lora.rank to merge it and train every weight."
            )
    fixed = ["lora.dropout", "lora.targets", "lora.full", "media.freeze"]
    fixed += [f"lora.{name}" for name in ("rslora", "dora") if not stored.get(f"use_{name}")]
    config.refuse_changed(fixed, "cannot change the adapter that --model is")
    return {"lora.alpha": stored["lora_alpha"]}


def for_meta_model(config: Config, loader: ModelLoader, device: Device, balance_experts: bool) -> dict[str, Any]:
    model, memory = loader.meta_model, config.memory
    rule = balance.resolve_balancing(model, config.moe.aux_weight, config.moe.bias_rate, bool(config.lora.rank))
    if not balance.has_routers(model):
        config.refuse_changed(
            ["moe.z_weight", "moe.seq_aux_weight"], "needs a model with routers whose logits transformers reports"
        )
    changes: dict[str, Any] = {"moe.aux_weight": rule[0], "moe.bias_rate": rule[1]} if balance_experts else {}
    low_precision.check(loader.options, model, device, loader.source.quantisation.get("quant_method"))
    if memory.mlp_chunk and not replacements.has_gated_mlp(model):
        raise SkyliftError("--memory.mlp-chunk has no effect here: this model has no dense gated MLP.")
    if (memory.recompute_layers or 0) > (layers := len(structure.block_list(model)[1])):
        raise SkyliftError(f"--memory.recompute-layers is more than this model's {layers} layers. Lower it.")
    if not (config.lora.rank or any(parameter.requires_grad for parameter in model.parameters())):
        raise SkyliftError("every weight of the model is frozen. Call requires_grad_() on those that are to learn.")
    if config.compile is None:
        # A model that is not packed loops over chunks in Python, which would be compiled again for every length.
        packed = not support.no_packing_reason_from_config(loader.source.text_config, loader.longest)
        allowed = config.parallel.pp_schedule not in SPLIT_BACKWARD and not config.rl.replay_routing
        changes["compile"] = device.compiles and packed and allowed
    can_overlap = device.compiles and changes.get("compile", config.compile)
    if mc2.runs_on(device.torch_device):
        can_overlap = loader.options.dtype in mc2.DTYPES and config.parallel.pp_schedule not in SPLIT_BACKWARD
    if not (can_overlap and config.parallel.tp > 1):
        needs = "needs --parallel.tp, and either compiled blocks or MC2's kernels, which take half precision"
        config.refuse_changed(["parallel.async_tp"], f"{needs} and no zero-bubble schedule")
    return changes


def same_tokens(first: Any, second: Any) -> bool:
    """Whether the `second` tokenizer has all the tokens of the `first`, with the same ids. It may have a few more."""
    own, theirs = first.get_vocab(), second.get_vocab()
    return own.items() <= theirs.items() and len(theirs) - len(own) <= _MOST_ADDED_TOKENS


def beside(source: ModelSource, other: ModelSource, is_frozen: bool) -> ModelSource:
    """`source` as a second model that reads the same tokens and media as `other`. A frozen one may have its own."""
    if source.tokenizer.get_vocab() != other.tokenizer.get_vocab() and not is_frozen:
        raise SkyliftError(f"{source.base} has another vocabulary than {other.base}, whose tokens it reads.")
    if other.with_media and source.config.model_type != other.config.model_type:
        raise SkyliftError(f"{source.base} is of another family than {other.base}, whose media it reads.")
    return replace(source, with_media=other.with_media)


def for_second_model(config: Config, first: Config, model: Any) -> dict[str, Any]:
    """A critic or a teacher takes the options of the `first` model, less those for parts that its own `model` lacks."""
    paths = [path for path, _ in (*model.named_modules(), *model.named_parameters())]

    def present(names: tuple[str, ...], inherited: tuple[str, ...]) -> list[str]:
        return [name for name in names if name not in inherited or any(lora.matches(path, name) for path in paths)]

    changes: dict[str, Any] = {
        "lora.full": present(config.lora.full, first.lora.full),
        "lora.targets": present(config.lora.targets, first.lora.targets),
    }
    return (
        changes if structure.expert_modules(model) else changes | {"moe": MoeConfig(fix_router=config.moe.fix_router)}
    )


def data_entries(config: Config, rows: Any) -> list[Any]:
    """What to read: `rows`, which may be paths, or else --data."""
    if rows is None and not config.data.files:
        raise SkyliftError("--data is required.")
    listed = config.data.files if rows is None else rows if isinstance(rows, list | tuple) else [rows]
    are_entries = listed and all(isinstance(entry, str | os.PathLike | InMemoryRows) for entry in listed)
    entries = (
        [os.fspath(x) if isinstance(x, os.PathLike) else x for x in listed] if are_entries else [InMemoryRows(rows)]
    )
    mix.check(config.data, len(entries))
    return entries


def batching(config: Config) -> Batching:
    return Batching(config.batch_size, config.steps, config.epochs, config.seed, config.shuffle, config.batch_ramp)


def samples_in_place(config: Config, on_host: bool, in_background: bool) -> bool:
    """Whether the model under training could do the sampling itself, in one process, so that no replica is needed."""
    # In half precision, casting fp32 weights for every token would cost more than the token.
    no_casts = config.precision == "fp32" or config.lora.rank or on_host
    return bool(config.rl.engine == "builtin" and not in_background and no_casts and config.precision != "fp8")


def background_cache_bytes(config: Config, device: Device) -> int:
    """For the caches of a sampler that runs while the trainer does. What is free at one moment says nothing then."""
    is_beside = config.rl.engine == "builtin" and config.rl.staleness and not device.is_host
    return int(_BACKGROUND_CACHE_FRACTION * device.total_bytes()) if is_beside else 0


def workload_of(config: Config, is_reward: bool, length: int, paired: bool, generates: bool, on_host: bool) -> Workload:
    return Workload(
        model=ModelOptions.of(config, is_reward),
        memory=config.memory,
        parallel=config.parallel,
        optim=config.optim,
        micro_tokens=config.micro_tokens,
        samples=config.batch_size * (config.rl.group_size or 1),
        length=max(length, 2),
        paired=paired,
        may_compile=config.compile is not False,
        generates=generates and config.rl.engine != "vllm",
        generator_ranks=config.rl.tp,
        samples_alone_in_place=samples_in_place(config, on_host, config.rl.staleness > 0),
    )


def absolute_if_local(name: str) -> str:
    return absolute(name) if name != "none" and Path(os.path.expanduser(name)).exists() else name  # noqa: PTH111


def _absolute_function(name: str) -> str:
    if name.startswith(JUDGE):
        return name
    if name.startswith(REWARD_MODEL):
        return REWARD_MODEL + absolute_if_local(name.removeprefix(REWARD_MODEL))
    file, _, function = name.rpartition(":")
    return f"{absolute_if_local(file)}:{function}" if file else name
