"""Warnings about options that change nothing in a run.

Commands with these options have been accepted, and must stay so. Any other option without effect is an error.
"""

from skylift.config import Config, mix
from skylift.config.changed import warn_changed
from skylift.config.rl_rules import REWARD_MODEL

_FOR_ROLLOUTS = "reward reward_weights format top_k top_p stop max_rounds max_turns max_calls timeout workers server"
_FOR_ROLLOUTS += " judge_prompt tp"


def warn_for_run(config: Config, steps: int | None, ranks: int) -> None:
    """`steps` is the length of the run, if that is known."""
    if len(config.data.weights) == 1:
        warn_changed(config, ["data.weights"], "needs several --data sources")
    if any(len(weights) == 1 for _, weights in mix.changes(config.data)):
        warn_changed(config, ["data.weights_from"], "needs several --data sources")
    if config.lr == 0 and not config.rl.critic_lr:
        optimizer = [
            "optim.name",
            "optim.schedule",
            "optim.warmup",
            "optim.warmup_share",
            "optim.weight_decay",
            "optim.clip",
        ]
        warn_changed(config, optimizer, "needs a --lr above 0, without which no weight changes")
    elif config.optim.min_lr == config.lr:
        warn_changed(config, ["optim.schedule", "optim.decay_share"], "needs a --optim.min-lr below --lr")
    if steps and steps <= config.optim.warmup_steps(steps) + 1:  # The first step after the warm-up is at the peak.
        decay = ["optim.min_lr", "optim.decay_share"] + ["optim.schedule"] * (config.optim.schedule != "constant")
        warn_changed(config, decay, f"is for the steps after the warm-up, and this run ends at step {steps}")
    if steps and steps <= (config.optim.decay_after or 0):
        warn_changed(config, ["optim.decay_after"], f"leaves no step to decay in, since this run ends at step {steps}")
    if steps and any(step > steps for step, _ in mix.changes(config.data)):
        warn_changed(config, ["data.weights_from"], f"names a step beyond the run's {steps}")
    if steps and config.early_stop and config.early_stop + 1 >= steps / (config.eval_every or 100):
        warn_changed(config, ["early_stop"], "needs more validations than this run has. Lower --eval-every")
    if steps and steps < config.checkpoint.export_every:
        warn_changed(config, ["checkpoint.export_every"], f"is more than the run's {steps} steps")
    if not config.checkpoint.every:
        warn_changed(config, ["checkpoint.background"], "needs --checkpoint.every")
    if ranks == 1 and not (config.parallel.restarts or config.parallel.ray or config.rl.engine == "vllm"):
        warn_changed(config, ["parallel.timeout"], "needs several ranks")
    _warn_for_rollouts(config)


def _warn_for_rollouts(config: Config) -> None:
    options = config.rl
    if options.replay:
        reason = "is for sampling and scoring, and --rl.replay takes the saved samples with their rewards"
        return warn_changed(config, [f"rl.{name}" for name in _FOR_ROLLOUTS.split()], reason)
    if options.max_turns == 1:
        warn_changed(config, ["rl.tools"], "needs a --rl.max-turns of 2 or more for a tool to be run")
    if options.agent:
        warn_changed(config, ["rl.max_turns"], "is for tools and environments. An agent's limit is --rl.max-calls")
    if (options.carry_over or 0) >= options.max_new_tokens:
        warn_changed(config, ["rl.carry_over"], "is not below --rl.max-new-tokens, so every episode ends within a step")
    if not (options.tools or options.env or options.agent) and all(
        name.startswith(REWARD_MODEL) for name in options.reward
    ):
        warn_changed(config, ["rl.timeout", "rl.workers"], "is for tools and for rewards that are functions")
    if config.max_length and options.max_new_tokens >= config.max_length:
        reason = f"cannot be reached within --max-length {config.max_length}, which counts the prompt too"
        warn_changed(config, ["rl.max_new_tokens"], reason)
    warn_for_sampling(config)


def warn_for_sampling(config: Config) -> None:
    if not config.rl.temperature:
        warn_changed(config, ["rl.top_k", "rl.top_p"], "needs a temperature above 0")
    elif config.rl.top_k == 1:
        warn_changed(config, ["rl.top_p"], "needs a top-k other than 1")
