"""The rules between options. An option that could not take effect is an error."""

import codecs

from skylift.config import Config, diffusion_rules, eval_tasks, loss_rules, rl_rules, watch_rules
from skylift.config.changed import group, refuse_changed
from skylift.config.values import build, flag, flatten, updated
from skylift.errors import SkyliftError

SPLIT_BACKWARD = ("zero-bubble", "dualpipev")  # schedules that run the gradients of inputs and of weights apart


def checked(config: Config, needs_output: bool = True) -> Config:
    """`config` with every value in its declared type, or an error that says what to set."""
    config = build(flatten(config))
    for key, value in (("model", config.model), ("data.files", config.data.files)):
        if not value:
            raise SkyliftError(f"{flag(key)} is required.")
    if needs_output and not config.output:
        raise SkyliftError("--output is required.")
    if config.steps is not None and config.epochs is not None:
        raise SkyliftError("--steps and --epochs both set the length of the run. Give one of them.")
    _check_data(config)
    watch_rules.check(config)
    _check_parallel(config)
    _check_memory(config)
    _check_quantisation(config)
    if needs_output:  # `inspect` takes an RL method, and none of its options
        rl_rules.check(config)
    if not config.lora.rank:
        refuse_changed(config, group("lora"), "needs --lora.rank")
    if config.method != "dpo":
        refuse_changed(config, group("dpo"), "needs --method dpo")
    if not config.shuffle:
        refuse_changed(config, ["media.together"], "needs --shuffle true")
    if set(config.media.freeze) == {"encoder", "projector", "language"}:
        raise SkyliftError("--media.freeze leaves nothing to train. Take one part out of it.")
    diffusion_rules.check(config)
    loss_rules.check(config)
    if config.optim.schedule != "wsd":
        refuse_changed(config, ["optim.decay_share"], "needs --optim.schedule wsd")
    if config.optim.schedule == "constant":
        refuse_changed(config, ["optim.min_lr"], "needs a schedule that decays")
    return updated(config, {"eval_tasks": eval_tasks.anchored(config)})


def _check_data(config: Config) -> None:
    data = config.data
    if data.weights and len(data.weights) != len(data.files):
        raise SkyliftError(
            f"--data.weights has {len(data.weights)} numbers for {len(data.files)} sources. Give one per --data entry."
        )
    if data.validation >= 1 and data.validation % 1:
        raise SkyliftError(f"--data.validation is a share below 1 or a whole count, not {data.validation}.")
    if data.validation and config.eval_data:
        raise SkyliftError("--eval-data and --data.validation both supply the validation samples. Give one of them.")
    if not (data.validation or config.eval_data or config.eval_tasks):
        refuse_changed(config, ["eval_every"], "needs --eval-data, --data.validation or --eval-tasks")
    check_encoding(config)


def check_encoding(config: Config) -> None:
    if encoding := config.data.encoding:
        try:
            codecs.lookup(encoding)
            "".encode(encoding)
        except LookupError:
            raise SkyliftError(f"--data.encoding {encoding} is no text encoding. Try utf-8 or gbk.") from None


def _check_parallel(config: Config) -> None:
    parallel = config.parallel
    if parallel.cp == 1:
        refuse_changed(config, ["parallel.cp_mode"], "needs --parallel.cp")
    if parallel.pp == 1:
        refuse_changed(config, [key for key in group("parallel") if ".pp_" in key], "needs --parallel.pp")
    if parallel.pp_schedule not in ("interleaved", "zero-bubble"):
        refuse_changed(config, ["parallel.pp_chunks"], "needs --parallel.pp-schedule interleaved or zero-bubble")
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
        refuse_changed(config, ["memory.recompute_layers"], "needs a --memory.recompute other than none")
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
        refuse_changed(config, ["quant.aware", "quant.export"], "is for full weights. Merge the adapter first")
    else:
        refuse_changed(config, ["quant.base"], "needs --lora.rank")
    for key in ("quant.base", "quant.aware"):
        if flatten(config)[key] != "none" and (config.precision == "fp8" or config.parallel.tp > 1):
            other = (
                "--precision fp8" if config.precision == "fp8" else "--parallel.tp, which would cut through its groups"
            )
            raise SkyliftError(f"{flag(key)} cannot be used with {other}.")
