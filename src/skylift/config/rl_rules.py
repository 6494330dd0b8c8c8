"""The rules for the options of sampling, rewards and tools, which every RL method has."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from skylift.config import Config
from skylift.errors import SkyliftError

REWARD_MODEL = "model:"
BUILTIN_REWARDS = ("math", "exact", "format", "length")


def label(name: str) -> str:
    """What a reward is called in the metrics."""
    return "model" if name.startswith(REWARD_MODEL) else name.rpartition(":")[2]


def check_function(flag: str, name: str, others: str = "", must_exist: bool = True) -> None:
    """Fail unless `name` is FILE.py:FUNCTION. `others` lists what else the flag takes."""
    if not (match := re.fullmatch(r"(.+\.py):\w+", name)):
        raise SkyliftError(f"{flag} takes {others}FILE.py:FUNCTION, not {name!r}.")
    if must_exist and not Path(match[1]).expanduser().is_file():
        raise SkyliftError(f"{flag}: the file {match[1]} does not exist.")


def check(config: Config) -> None:
    options = config.rl
    if not options.tools:
        config.refuse_changed(["rl.max_turns"], "needs --rl.tools")
    if not options.staleness and options.engine != "vllm":
        config.refuse_changed(["rl.correction_cap"], "needs --rl.staleness or --rl.engine vllm")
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
    if not (options.reward or options.replay):
        raise SkyliftError(f"RL needs --rl.reward: {', '.join(BUILTIN_REWARDS)} or FILE.py:FUNCTION.")


def _check_functions(config: Config) -> None:
    options = config.rl
    if options.reward_weights and len(options.reward_weights) != len(options.reward):
        raise SkyliftError(f"--rl.reward-weights needs one number for each of the {len(options.reward)} rewards.")
    for name in options.reward:
        if name not in BUILTIN_REWARDS and not name.startswith(REWARD_MODEL):
            check_function("--rl.reward", name, f"{', '.join(BUILTIN_REWARDS)}, model:MODEL or ", not options.replay)
    for name in options.tools:
        check_function("--rl.tools", name, must_exist=not options.replay)
    for names in (options.reward, options.tools):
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
    elif not _is_address(options.server or ""):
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
