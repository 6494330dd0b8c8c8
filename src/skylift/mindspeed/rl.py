"""The configs of MindSpeed RL and of veRL."""

from typing import Any

from skylift.mindspeed import training
from skylift.mindspeed.flags import Flags
from skylift.mindspeed.translation import Setting, Translation

_STAGES = {"ray_grpo": "grpo", "ray_dapo": "dapo", "ray_ppo": "ppo"}
_ACCURACY = ("acc", "base_acc", "math_17k_acc", "acc_for_dapo", "acc_for_ppo", "math_verify_reward")
_REWARDS = dict.fromkeys(_ACCURACY, "math") | {"format": "format"}
_THINK_THEN_ANSWER = r"<think>.*</think>\s*<answer>.*</answer>"
_MATH = "Answers are scored 1 or 0 by Skylift's math reward, in place of {}."
_K3 = "The KL term is the k3 estimate, added to the loss."


def mindspeed(flags: Flags, setting: Setting) -> list[Translation]:
    flags.accept("defaults.model model config-name")
    if flags.trial().text("stage") in ("sft", "dpo"):
        return training.job(flags, setting)
    method = flags.choice("stage", _STAGES, "ray_grpo")
    estimator = "gae" if method == "ppo" else "group_norm"
    flags.choice("adv-estimator", {estimator: None}, estimator)
    options, found = training.shared(flags, setting, method)
    options |= training.sources(flags) | training.validation(flags, options.get("steps"))
    options = {"rl.max_new_tokens": 128, "rl.group_size": 1} | options
    flags.change(
        "data must be the file of prompts and answers, not its .bin and .idx. The model's template renders it."
    )
    options["max_length"] = flags.count("max-prompt-length", 512) + options["rl.max_new_tokens"]
    flags.skip("the length is that of a prompt and its answer", "seq-length rollout-max-tokens")
    flags.skip("every sample is on its own", "reset-attention-mask reset-position-ids")
    options["rl.top_k"] = max(0, flags.count("sampling-config.top-k", 0, -1))
    options["rl.mini_batches"] = _mini_batches(flags, options, flags.count("mini-batch-size", 1))
    if flags.on("token-level-loss", True) != (method != "grpo"):
        flags.change(
            f"The loss is a mean over {'each sample, then over samples' if method == 'grpo' else 'all tokens'}."
        )
    options |= _clips(flags) | _rewards(flags) | _mindspeed_method(flags, method)
    estimate, in_reward = flags.text("kl-penalty", "low_var_kl"), flags.on("use-kl-in-reward")
    options["rl.kl"] = flags.number("init-kl-coef", 0.0 if method == "dapo" else 0.01)
    if options["rl.kl"] and (in_reward or estimate != "low_var_kl"):
        flags.change(_K3)
    if processes := flags.count("actor-resource.num-npus"):
        flags.change(f"Start {processes} processes: with nproc on one machine, or by torchrun or Ray on several.")
    return [Translation("train", options, (), found.type, found.described_by)]


def _clips(flags: Flags) -> dict[str, Any]:
    both, low, high = (flags.number(f"clip-ratio{x}", value) for x, value in (("", 0.2), ("-low", 0.1), ("-high", 0.1)))
    low, high = (low, high) if flags.on("clip-higher-enable") else (both, both)
    return {"rl.clip": low, "rl.clip_high": high}


def _rewards(flags: Flags) -> dict[str, Any]:
    names = flags.words("verifier-function") or ["base_acc"]
    if unknown := set(names) - set(_REWARDS):
        flags.refuse("verifier-function", f"Skylift has no {min(unknown)}. Write it as --rl.reward FILE.py:FUNCTION")
    rewards = [_REWARDS.get(name, name) for name in names]
    if "math" in rewards:
        flags.change(_MATH.format(names[rewards.index("math")]))
    options = {"rl.reward": rewards, "rl.reward_weights": flags.numbers("verifier-weight")}
    return options | ({"rl.format": _THINK_THEN_ANSWER} if "format" in rewards else {})


def _mindspeed_method(flags: Flags, method: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if method == "dapo":
        rounds, penalty = "filter-groups-max-batches", "overlong-buffer-penalty-factor"
        options |= _dapo(flags, "filter-groups-enable", rounds, "overlong-buffer-enable", "overlong-buffer", penalty)
    if method != "ppo":
        flags.skip("only PPO has a critic", "gamma lam cliprange-value")
        return options
    for name in flags.matching("critic.*"):
        theirs, ours = " ".join(flags.words(name)), name.removeprefix("critic.")
        if ours in ("lr", "load"):
            continue
        if "parallel" in ours or ours in ("save", "model") or flags.is_unneeded(ours) or flags.is_like(name, ours):
            flags.skip("the critic has the actor's layout, optimizer and checkpoints", name)
        else:
            flags.refuse(name, f"the critic has the actor's settings but for its rate, and so not {theirs}")
    if (critic := flags.text("critic.load")) and critic != flags.text("load"):
        options["rl.critic"] = critic
    options |= {"rl.gamma": flags.number("gamma", 1.0), "rl.gae_lambda": flags.number("lam", 0.95)}
    return options | {"rl.value_clip": flags.number("cliprange-value", 0.5), "rl.critic_lr": flags.number("critic.lr")}


def _dapo(flags: Flags, filters: str, rounds: str, penalises: str, length: str, factor: str) -> dict[str, Any]:
    most, tokens, weight = flags.count(rounds, 1, -1), flags.count(length, 0, 0), flags.number(factor, 1)
    options = {"rl.overlong": tokens * flags.on(penalises), "rl.max_rounds": 1}
    if options["rl.overlong"] and weight != 1:
        flags.change(f"An overlong answer costs up to 1, not {weight}.")
    if flags.on(filters):
        options["rl.max_rounds"] = most if most > 0 else 10
        if most <= 0:
            flags.change("A step draws at most 10 batches to find prompts whose rewards differ.")
    return options


def _mini_batches(flags: Flags, options: dict[str, Any], size: int) -> int:
    return max(1, (options | flags.own_options())["batch_size"] // size)


def verl(flags: Flags, _: Setting) -> list[Translation]:
    defaults = {
        "batch_size": 1024,
        "rl.max_new_tokens": 512,
        "lr": 1e-6,
        "optim.weight_decay": 0.01,
        "rl.group_size": 1,
    }
    options = defaults | {"precision": "bf16"} | flags.options() | _verl_method(flags)
    options["max_length"] = flags.count("data.max-prompt-length", 512) + options["rl.max_new_tokens"]
    options["data.files"], options["eval_data"] = (_paths(flags, f"data.{part}-files") for part in ("train", "val"))
    names = {"prompt": flags.text("data.prompt-key", "prompt"), "images": flags.text("data.image-key", "images")}
    options["data.columns"] = {standard: own for standard, own in names.items() if own != standard}
    run = [flags.text("trainer.project-name", "verl_examples"), flags.text("trainer.experiment-name", "gsm8k")]
    options.setdefault("output", "/".join(["checkpoints", *run]))
    epochs, steps = flags.number("trainer.total-epochs", 30), flags.count("trainer.total-training-steps")
    options |= {"steps": steps} if steps else {"epochs": epochs}
    options["checkpoint.every"] = max(0, flags.count("trainer.save-freq", 0, -1))
    if (every := flags.count("trainer.test-freq", 0, -1)) > 0 and options["eval_data"]:
        options["eval_every"] = every
    if (machines := flags.count("trainer.nnodes", 1)) > 1:
        flags.change(f"Start it on {machines} machines, by torchrun or with parallel.ray.")
    options["optim.schedule"] = flags.choice(
        "actor.optim.lr-scheduler-type", {x: x for x in ("constant", "cosine")}, "constant"
    )
    options["optim.warmup"] = max(0, flags.count("actor.optim.lr-warmup-steps", 0, -1))
    share = flags.number("actor.optim.lr-warmup-steps-ratio", 0) * (not options["optim.warmup"])
    if flags.on("model.enable-gradient-checkpointing"):
        options["memory.recompute"] = "full"
    options["rl.top_k"] = max(0, flags.count("rollout.top-k", 0, -1))
    options["rl.mini_batches"] = _mini_batches(flags, options, flags.count("actor.ppo-mini-batch-size", 256))
    options["rl.clip"] = flags.number("actor.clip-ratio-low", flags.number("actor.clip-ratio", 0.2))
    options.setdefault("rl.clip_high", 0.2)
    flags.change(
        f"The ratio is not also capped at {flags.number('actor.clip-ratio-c', 3)} where the advantage is negative."
    )
    return [Translation("train", options | _verl_reward(flags) | _verl_lora(flags), warmup_share=share)]


def _paths(flags: Flags, name: str) -> list[str]:
    return [path.strip(" '\"") for word in flags.words(name) for path in word.strip("[]").split(",")]


def _verl_method(flags: Flags) -> dict[str, Any]:
    estimator = flags.choice("algorithm.adv-estimator", {name: name for name in ("gae", "grpo", "rloo")}, "gae")
    variant = flags.choice("actor.policy-loss.loss-mode", {"vanilla": estimator, "gspo": "gspo"}, "vanilla")
    variant = variant if flags.on("algorithm.norm-adv-by-std-in-grpo", True) else "dr_grpo"
    mean, buffer = flags.text("actor.loss-agg-mode", "token-mean"), "reward-model.reward-kwargs.overlong-buffer-cfg."
    options: dict[str, Any]
    if estimator == "gae":
        options = {"method": "ppo", "rl.gamma": flags.number("algorithm.gamma", 1.0)}
        options |= {
            "rl.gae_lambda": flags.number("algorithm.lam", 1.0),
            "rl.critic_lr": flags.number("critic.optim.lr", 1e-5),
        }
        options["rl.value_clip"] = flags.number("critic.cliprange-value", 0.5)
        if (critic := flags.text("critic.model.path")) and critic != flags.text("model.path"):
            options["rl.critic"] = critic
    elif variant == "grpo" and mean == "token-mean":  # which is DAPO's loss
        groups = "algorithm.filter-groups."
        names = (
            f"{groups}enable",
            f"{groups}max-num-gen-batches",
            *(buffer + x for x in ("enable", "len", "penalty-factor")),
        )
        options = {"method": "dapo", **_dapo(flags, *names)}
        flags.skip("the run folder has the metrics of every step", f"{buffer}log")
    else:
        options = {"method": "grpo", "rl.variant": variant}
    if estimator != "gae":
        flags.skip("only PPO has a critic", " ".join(["algorithm.gamma algorithm.lam", *flags.matching("critic.*")]))
    ours = {"dr_grpo": "seq-mean-token-sum-norm"}.get(variant, "seq-mean-token-mean")
    if mean != (ours := ours if options["method"] == "grpo" else "token-mean"):
        flags.change(f"The loss is averaged as by {ours}, not {mean}.")
    in_loss = flags.number("actor.kl-loss-coef", 0.001) * flags.on("actor.use-kl-loss")
    in_reward = flags.number("algorithm.kl-ctrl.kl-coef", 0.001) * flags.on("algorithm.use-kl-in-reward")
    if (flags.text("actor.kl-loss-type", "k3") not in ("low_var_kl", "k3") and in_loss) or in_reward:
        flags.change(_K3)
    return options | {"rl.kl": in_loss + in_reward}


def _verl_reward(flags: Flags) -> dict[str, Any]:
    manager, path = flags.text("reward-model.reward-manager", "naive"), flags.text("reward-model.model.path")
    if flags.on("reward-model.enable"):
        return {"rl.reward": [f"model:{path}"]}
    flags.change(_MATH.format(f"the rule that veRL's {manager} manager picks for each data source"))
    return {"rl.reward": ["math"]}


def _verl_lora(flags: Flags) -> dict[str, Any]:
    rank, alpha = flags.count("model.lora-rank", 0, 0), flags.number("model.lora-alpha", 16)
    targets = [name for name in _paths(flags, "model.target-modules") if name != "all-linear"]
    return {"lora.rank": rank, "lora.alpha": alpha, "lora.targets": targets} if rank else {}
