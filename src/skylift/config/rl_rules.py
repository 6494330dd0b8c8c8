"""The rules between the options of RL."""

import re
from pathlib import Path
from typing import Any

from skylift.config import RL_METHODS, Config
from skylift.config.changed import group, refuse_changed
from skylift.errors import SkyliftError

REWARD_MODEL = "model:"
_REWARDS = ("math", "exact", "format", "length")
_ONLY_FOR = {
    "grpo": ["rl.variant"],
    "dapo": ["rl.max_rounds", "rl.overlong"],
    "ppo": ["rl.critic", "rl.critic_lr", "rl.gamma", "rl.gae_lambda", "rl.value_clip"],
}


def label(name: str) -> str:
    """What a reward is called in the metrics."""
    return "model" if name.startswith(REWARD_MODEL) else name.rpartition(":")[2]


def defaults(config: Config) -> dict[str, Any]:
    """Those that depend on the method."""
    options = config.rl
    if config.method not in RL_METHODS:
        return {}
    changes: dict[str, Any] = {"rl.group_size": options.group_size or (1 if config.method == "ppo" else 8)}
    if config.method == "dapo":
        overlong = options.max_new_tokens // 5 if options.overlong is None else options.overlong
        changes |= {"rl.clip_high": options.clip_high or 0.28, "rl.overlong": overlong}
    return changes


def check(config: Config) -> None:
    options = config.rl
    if config.method not in _ONLY_FOR:
        return refuse_changed(config, group("rl"), "needs --method grpo, dapo or ppo")
    for method, keys in _ONLY_FOR.items():
        refuse_changed(config, keys if method != config.method else [], f"needs --method {method}")
    if config.dropout or config.lora.dropout:
        raise SkyliftError("dropout cannot be used with RL: the trainer's probabilities must be the generator's.")
    if not options.temperature:
        raise SkyliftError("--rl.temperature 0 gives every sample of a prompt the same answer. Raise it.")
    if options.group_size == 1 and config.method != "ppo":
        raise SkyliftError(f"--method {config.method} compares the samples of a prompt. Raise --rl.group-size.")
    if options.mini_batches > config.batch_size:
        raise SkyliftError("--rl.mini-batches is more than the prompts in a step. Raise --batch-size.")
    if (options.overlong or 0) > options.max_new_tokens:
        raise SkyliftError("--rl.overlong is more than --rl.max-new-tokens. Lower it.")
    if not options.tools:
        refuse_changed(config, ["rl.max_turns"], "needs --rl.tools")
    if not options.staleness and options.engine != "vllm":
        refuse_changed(config, ["rl.correction_cap"], "needs --rl.staleness or --rl.engine vllm")
    if options.replay and (config.eval_data or config.data.validation):
        raise SkyliftError("--rl.replay generates nothing, so it cannot validate. Leave out the validation data.")
    _check_functions(config)
    _check_engine(config)


def _check_functions(config: Config) -> None:
    options = config.rl
    if not (options.reward or options.replay):
        raise SkyliftError(f"--method {config.method} needs --rl.reward: {', '.join(_REWARDS)} or FILE.py:FUNCTION.")
    if options.reward_weights and len(options.reward_weights) != len(options.reward):
        raise SkyliftError(f"--rl.reward-weights needs one number for each of the {len(options.reward)} rewards.")
    own = [name for name in options.reward if name not in _REWARDS and not name.startswith(REWARD_MODEL)]
    for flag, names, others in (
        ("--rl.reward", own, f"{', '.join(_REWARDS)}, model:MODEL or "),
        ("--rl.tools", options.tools, ""),
    ):
        for name in names:
            if not (match := re.fullmatch(r"(.+\.py):\w+", name)):
                raise SkyliftError(f"{flag} takes {others}FILE.py:FUNCTION, not {name!r}.")
            if not options.replay and not Path(match[1]).expanduser().is_file():
                raise SkyliftError(f"{flag}: the file {match[1]} does not exist.")
    for names in (options.reward, options.tools):
        if len(set(map(label, names))) < len(names):
            raise SkyliftError(f"two of {', '.join(names)} have the same name. Rename one.")
    if "format" not in options.reward:
        refuse_changed(config, ["rl.format"], "needs --rl.reward format")
    try:
        re.compile(options.format)
    except re.error as error:
        raise SkyliftError(f"--rl.format is not a regular expression: {error}.") from None


def _check_engine(config: Config) -> None:
    options = config.rl
    if options.engine != "vllm":
        refuse_changed(config, ["rl.server"], "needs --rl.engine vllm")
    elif not re.match("https?://", options.server or ""):
        raise SkyliftError("--rl.engine vllm needs --rl.server, such as http://host:8000.")
    elif config.lora.rank or options.top_k or options.top_p < 1:
        raise SkyliftError(
            "--rl.engine vllm takes full weights, and gives no log-probabilities from before top-k or top-p. "
            "Leave out --lora.rank, --rl.top-k and --rl.top-p, or use the built-in engine."
        )
    apart = config.parallel.pp > 1 or config.memory.batches_per_gather > 1 or config.compile
    if options.replay_routing and (options.engine != "builtin" or apart):
        raise SkyliftError(
            "--rl.replay-routing needs the built-in engine, and cannot be used with --parallel.pp, --compile or "
            "--memory.batches-per-gather."
        )
