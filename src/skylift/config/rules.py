"""The rules between options that hold for every method. An option that could not take effect is an error."""

import codecs
import re

from skylift.config import Config, eval_tasks, mix
from skylift.config.changed import group
from skylift.config.values import build, flag, flatten
from skylift.errors import SkyliftError, require_extra

SPLIT_BACKWARD = ("zero-bubble", "dualpipev")  # schedules that run the gradients of inputs and of weights apart
_MOST_SAMPLES, _MOST_LAYERS, _MOST_PROCESSES = 10**7, 10**4, 1024


def validated(config: Config) -> Config:
    """`config` with every value in its declared type, or an error that says what to set."""
    config = build(flatten(config))
    if not config.model:
        raise SkyliftError("--model is required.")
    if config.steps is not None and config.epochs is not None:
        raise SkyliftError("--steps and --epochs both set the length of the run. Give one of them.")
    for check in (_check_data, _check_monitoring, _check_parallel, _check_memory, _check_quantisation, _check_training):
        check(config)
    _check_schedule(config)
    _check_sizes(config)
    _check_ramp(config)
    _check_benchmark(config)
    return config.updated({"eval_tasks": eval_tasks.with_absolute_paths(config.eval_tasks)})


def listed_steps(entries: tuple[str, ...]) -> list[range]:
    """The steps that --profile or --record names."""
    ends = (word.split("-") for entry in entries for word in entry.split(","))
    return [range(int(numbers[0]), int(numbers[-1]) + 1) for numbers in ends]


def check_step_size(samples: int) -> None:
    """A larger --batch-size does no harm where the end of an epoch cuts the step short."""
    if samples > _MOST_SAMPLES:
        raise SkyliftError(
            f"a step would have {samples:,} samples, and {_MOST_SAMPLES:,} is the limit. Lower --batch-size."
        )


def _check_sizes(config: Config) -> None:
    """With more of these, the machine would fill up before anything else refused them."""
    if config.steps:
        check_step_size(config.batch_size * (config.rl.group_size or 1))
    layers = {f"--model-config {name}": x for name, x in config.model_config.items() if re.search("_layers?$", name)}
    for name, count in (layers | {"--mtp.layers": config.mtp.layers}).items():
        if isinstance(count, int) and count > _MOST_LAYERS:
            raise SkyliftError(f"{name} is over the limit of {_MOST_LAYERS:,} layers. Lower it.")
    if (config.nproc or 1) > _MOST_PROCESSES and not config.parallel.ray:
        raise SkyliftError(
            f"--nproc is over the limit of {_MOST_PROCESSES:,}. It counts this machine's processes only."
        )


def _check_ramp(config: Config) -> None:
    if not config.batch_ramp:
        return
    if len(config.batch_ramp) != 3:
        raise SkyliftError(
            "--batch-ramp takes three numbers: the first batch size, its increment, and a count of samples."
        )
    start, increment, _ = config.batch_ramp
    if start >= config.batch_size or (config.batch_size - start) % increment:
        raise SkyliftError(
            f"--batch-ramp must rise to --batch-size {config.batch_size} in whole increments, and from {start} by "
            f"{increment} it does not. Change either number."
        )


def _check_benchmark(config: Config) -> None:
    if config.method not in ("pretrain", "sft", "dpo", "reward"):
        config.refuse_changed(["moe.fix_router"], "needs --method pretrain, sft, dpo or reward")
    if config.method != "pretrain":
        config.refuse_changed(["data.fix_sub_seq_length"], "needs --method pretrain")
    if config.data.fix_sub_seq_length:
        config.refuse_changed(["data.cross_document_attention"], "is overruled by --data.fix-sub-seq-length")
    if config.is_benchmark:
        reason = "needs a model worth keeping, and --moe.fix-router and --data.fix-sub-seq-length only measure speed"
        config.refuse_changed(["checkpoint.export_every", "export_dtype", "quant.export", "eval_tasks"], reason)
        config.refuse_changed(["checkpoint.best", "early_stop"], reason)


def _check_monitoring(config: Config) -> None:
    for key, entries in (("profile", config.profile), ("record", config.record)):
        for entry in entries:
            if not re.fullmatch(r"(?:[1-9]\d{0,99}(?:-\d{1,100})?(?:,(?!$)|$))+", entry) or not all(
                listed_steps((entry,))
            ):
                raise SkyliftError(f"{flag(key)} takes steps such as 3 or 10-12, counted from 1, and not {entry!r}.")
    for tracker in ("wandb", "swanlab", "mlflow"):
        if getattr(config, tracker):
            require_extra(tracker, flag(tracker), tracker)


def _check_training(config: Config) -> None:
    if not config.mtp.layers:
        config.refuse_changed(["mtp.weight"], "needs --mtp.layers")
    if config.lora.rank:
        reason = "trains weights that an adapter does not hold. Leave out --lora.rank"
        config.refuse_changed(["indexer_weight"], reason)
    else:
        config.refuse_changed(["lora"], "needs --lora.rank")
    if "" in config.lora.full:
        raise SkyliftError("--lora.full has an empty name. Name a module, such as lm_head.")
    if set(config.media.freeze) == {"encoder", "projector", "language"}:
        raise SkyliftError("--media.freeze leaves nothing to train. Take one part out of it.")
    if config.lora.dora and (config.quant.base != "none" or config.rl.engine == "vllm"):
        other = "--quant.base" if config.quant.base != "none" else "--rl.engine vllm, which loads only plain LoRA"
        raise SkyliftError(f"--lora.dora cannot be used with {other}. Leave out one of them.")
    if not config.fork:
        config.refuse_changed(["fork_skip"], "needs --fork")


def _check_schedule(config: Config) -> None:
    options = config.optim
    if options.schedule != "wsd":
        config.refuse_changed(["optim.decay_share"], "needs --optim.schedule wsd")
    if options.schedule == "constant":
        config.refuse_changed(["optim.min_lr", "optim.decay_after"], "needs a schedule that decays")
    if options.decay_after is not None:
        config.refuse_changed(["optim.decay_share"], "is overruled by --optim.decay-after")
    if options.warmup and options.warmup_share:
        raise SkyliftError("--optim.warmup and --optim.warmup-share both set the warm-up. Give one of them.")


def _check_data(config: Config) -> None:
    data = config.data
    mix.check(data, len(data.files))
    if config.method == "dapo":
        config.refuse_changed(["data.weights_from"], "needs steps of a known size, and dapo draws until it has enough")
    if config.rl.agent:
        config.refuse_changed(["data.system"], "is for rows that are chats, and an agent writes its own")
    if data.validation >= 1 and data.validation % 1:
        raise SkyliftError(f"--data.validation is a share below 1 or a whole count, not {data.validation}.")
    if data.validation and config.eval_data:
        raise SkyliftError("--eval-data and --data.validation both supply the validation samples. Give one of them.")
    if not config.shuffle:
        config.refuse_changed(["media.together"], "needs --shuffle true")
    check_encoding(data.encoding)


def check_encoding(encoding: str | None) -> None:
    if encoding:
        try:
            codecs.lookup(encoding)
            "".encode(encoding)
        except (LookupError, UnicodeError):
            raise SkyliftError(f"--data.encoding {encoding} is no text encoding. Try utf-8 or gbk.") from None


def _check_parallel(config: Config) -> None:
    parallel = config.parallel
    if parallel.cp == 1:
        config.refuse_changed(["parallel.cp_mode"], "needs --parallel.cp")
    if parallel.pp == 1:
        config.refuse_changed([key for key in group("parallel") if ".pp_" in key], "needs --parallel.pp")
    if parallel.pp_schedule not in ("interleaved", "zero-bubble"):
        config.refuse_changed(["parallel.pp_chunks"], "needs --parallel.pp-schedule interleaved or zero-bubble")
    if config.compile and parallel.pp_schedule in SPLIT_BACKWARD:
        raise SkyliftError(
            f"--compile cannot be used with --parallel.pp-schedule {parallel.pp_schedule}, which takes each backward "
            "pass apart. Use interleaved."
        )
    if config.dropout and parallel.cp_mode != "ulysses":
        raise SkyliftError("--dropout cannot be used with ring attention. Use --parallel.cp-mode ulysses.")


def _check_memory(config: Config) -> None:
    memory, parallel = config.memory, config.parallel
    if memory.recompute == "none":
        config.refuse_changed(["memory.recompute_layers"], "needs a --memory.recompute other than none")
    again = memory.recompute not in ("auto", "none") or memory.recompute_layers or memory.mlp_chunk
    if again and parallel.pp_schedule in SPLIT_BACKWARD:
        raise SkyliftError(
            f"--parallel.pp-schedule {parallel.pp_schedule} would recompute a block once for each of its weights. "
            "Use interleaved, or leave out --memory.recompute and --memory.mlp-chunk."
        )
    if memory.batches_per_gather > 1 and parallel.tp * parallel.cp * parallel.pp * parallel.ep > 1:
        raise SkyliftError(
            "--memory.batches-per-gather is for FSDP alone. Leave it out, or leave out tp, cp, pp and ep."
        )


def _check_quantisation(config: Config) -> None:
    if config.lora.rank:
        config.refuse_changed(["quant.aware", "quant.export"], "is for full weights. Merge the adapter first")
    else:
        config.refuse_changed(["quant.base"], "needs --lora.rank")
    for key in ("quant.base", "quant.aware"):
        if flatten(config)[key] != "none" and (config.precision == "fp8" or config.parallel.tp > 1):
            other = (
                "--precision fp8" if config.precision == "fp8" else "--parallel.tp, which would cut through its groups"
            )
            raise SkyliftError(f"{flag(key)} cannot be used with {other}.")
