"""The rules for the options of sampling, rewards and tools, which every RL method has."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from skylift.config import Config, RlConfig
from skylift.errors import SkyliftError

REWARD_MODEL, JUDGE = "model:", "llm:"
BUILTIN_REWARDS = ("math", "exact", "format", "length")


def label(name: str) -> str:
    """What a reward is called in the metrics."""
    return name.partition(":")[0] if name.startswith((REWARD_MODEL, JUDGE)) else name.rpartition(":")[2]


def reward_functions(options: RlConfig) -> list[str]:
    """The rewards that are Python functions, built in or the user's."""
    return [name for name in options.reward if not name.startswith((REWARD_MODEL, JUDGE))]


def servers(options: RlConfig) -> list[str]:
    return [address.strip().rstrip("/") for address in (options.server or "").split(",")]


def check_function(flag: str, name: str, others: str = "", must_exist: bool = True) -> None:
    """Fail unless `name` is FILE.py:FUNCTION. `others` lists what else the flag takes."""
    if not (match := re.fullmatch(r"(.+\.py):\w+", name)):
        raise SkyliftError(f"{flag} takes {others}FILE.py:FUNCTION, not {name!r}.")
    if must_exist and not Path(match[1]).expanduser().is_file():
        raise SkyliftError(f"{flag}: the file {match[1]} does not exist.")


def check(config: Config) -> None:
    options = config.rl
    if options.agent:
        config.refuse_changed(["rl.tools", "rl.env"], "is for Skylift's own loop, and --rl.agent has a loop of its own")
        config.refuse_changed(["data.columns"], "names a prompt's columns, and --rl.agent gets each row as it is")
    else:
        config.refuse_changed(["rl.max_calls"], "needs --rl.agent")
    if not (options.tools or options.env or options.agent):
        config.refuse_changed(["rl.max_turns"], "needs --rl.tools or --rl.env")
    if options.carry_over and (options.agent or options.env):
        raise SkyliftError(
            "--rl.carry-over cannot pause an agent or an environment, since no checkpoint could hold its state. "
            "Use --rl.staleness to keep the devices busy during long episodes."
        )
    if not options.is_off_policy:
        config.refuse_changed(["rl.correction_cap"], "needs --rl.staleness, --rl.carry-over or --rl.engine vllm")
    if options.replay and (config.eval_data or config.data.validation):
        raise SkyliftError("--rl.replay generates nothing, so it cannot validate. Leave out the validation data.")
    _check_functions(config)
    _check_engine(config)


def check_on_policy(config: Config) -> None:
    """The further rules of a method that trains on its own samples."""
    options = config.rl
    if config.dropout or config.lora.dropout:
        raise SkyliftError("dropout cannot be used with RL: the trainer's probabilities must be the sampler's.")
    if not options.temperature:
        raise SkyliftError("--rl.temperature 0 gives every sample of a prompt the same answer. Raise it.")
    if options.mini_batches > (*config.batch_ramp, config.batch_size)[0]:
        size = "the start of --batch-ramp" if config.batch_ramp else "--batch-size"
        raise SkyliftError(f"--rl.mini-batches is more than the prompts in a step. Raise {size}.")
    if not (options.reward or options.replay or options.agent or options.env):
        raise SkyliftError(f"RL needs --rl.reward: {', '.join(BUILTIN_REWARDS)} or FILE.py:FUNCTION.")


def _check_functions(config: Config) -> None:
    options = config.rl
    if options.reward_weights and len(options.reward_weights) != len(options.reward):
        raise SkyliftError(f"--rl.reward-weights needs one number for each of the {len(options.reward)} rewards.")
    for name in options.reward:
        if name.startswith(JUDGE) and not _is_address(name.removeprefix(JUDGE)):
            raise SkyliftError(f"--rl.reward {name} needs a server's address, such as llm:http://host:8000/v1.")
    if not any(name.startswith(JUDGE) for name in options.reward):
        config.refuse_changed(["rl.judge_prompt"], "needs --rl.reward llm:URL")
    for flag, function in (("--rl.agent", options.agent), ("--rl.env", options.env)):
        if function:
            check_function(flag, function, must_exist=not options.replay)
    for name in reward_functions(options):
        if name not in BUILTIN_REWARDS:
            check_function(
                "--rl.reward", name, f"{', '.join(BUILTIN_REWARDS)}, model:MODEL, llm:URL or ", not options.replay
            )
    for name in options.tools:
        check_function("--rl.tools", name, must_exist=not options.replay)
    for names in ((*options.reward, *filter(None, [options.agent, options.env])), options.tools):
        if len(set(map(label, names))) < len(names):
            raise SkyliftError(f"two of {', '.join(names)} have the same name. Rename one.")
    if "format" not in options.reward:
        config.refuse_changed(["rl.format"], "needs --rl.reward format")
    try:
        re.compile(options.format)
    except (re.error, OverflowError, RecursionError) as error:
        raise SkyliftError(f"--rl.format is not a regular expression: {error}.") from None


def _is_address(server: str) -> bool:
    try:
        address = urlsplit(server)
        return address.scheme in ("http", "https") and bool(address.hostname) and address.port != 0
    except ValueError:
        return False


def _check_engine(config: Config) -> None:
    options = config.rl
    if options.engine != "vllm":
        config.refuse_changed(["rl.server"], "needs --rl.engine vllm")
    elif not all(map(_is_address, servers(options))):
        raise SkyliftError("--rl.engine vllm needs --rl.server, such as http://host:8000.")
    elif config.lora.rank:
        config.refuse_changed(["lora.full"], "cannot be loaded by vLLM, which takes only LoRA's own matrices")
    if options.engine != "builtin":
        config.refuse_changed(["rl.tp"], "needs --rl.engine builtin")
    if options.tp > 1 and config.quant.base != "none":
        raise SkyliftError("--rl.tp cannot divide quantised weights. Leave out --quant.base.")
    apart = config.parallel.pp > 1 or config.memory.batches_per_gather > 1 or config.compile
    if options.replay_routing and (options.engine != "builtin" or apart):
        raise SkyliftError(
            "--rl.replay-routing needs the built-in engine, and cannot be used with --parallel.pp, --compile or "
            "--memory.batches-per-gather."
        )
