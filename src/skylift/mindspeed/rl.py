"""Translates the configs of MindSpeed RL and of veRL."""

from typing import Any

from skylift.mindspeed import data, training
from skylift.mindspeed.flags import Flags, same_value
from skylift.mindspeed.translation import Translation

_STAGES = {"ray_grpo": "grpo", "ray_dapo": "dapo", "ray_ppo": "ppo"}
_ACCURACY_REWARDS = ("acc", "base_acc", "math_17k_acc", "acc_for_dapo", "acc_for_ppo", "math_verify_reward")
_REWARDS = dict.fromkeys(_ACCURACY_REWARDS, "math") | {"format": "format"}
_THINK_THEN_ANSWER = r"<think>.*</think>\s*<answer>.*</answer>"
_MATH_NOTE = "Answers are scored 1 or 0 by Skylift's math reward, in place of {}."
_KL_NOTE = "The KL term is the k3 estimate, added to the loss."
_VERL_DEFAULTS = {"batch_size": 1024, "lr": 1e-6, "optim.weight_decay": 0.01, "precision": "bf16"}
_VERL_DEFAULTS |= {"rl.max_new_tokens": 512, "rl.group_size": 1, "rl.clip_high": 0.2}


def mindspeed_rl(flags: Flags) -> list[Translation]:
    flags.accept("defaults.model model config-name")
    if flags.peek().text("stage") in ("sft", "dpo"):
        return training.translate(flags)
    method = flags.choice("stage", _STAGES, "ray_grpo")
    estimator = "gae" if method == "ppo" else "group_norm"
    flags.choice("adv-estimator", (estimator,), estimator)
    options, resolved = training.common_options(flags, method)
    options |= data.sources(flags) | data.validation(flags, options.get("steps"))
    options = {"rl.max_new_tokens": 128, "rl.group_size": 1} | options
    flags.note("data must be the file of prompts and answers, not its .bin and .idx. The model's template renders it.")
    options["max_length"] = flags.integer("max-prompt-length", 512) + options["rl.max_new_tokens"]
    flags.skip("the length is that of a prompt and its answer", "seq-length rollout-max-tokens")
    flags.skip("every sample is on its own", "reset-attention-mask reset-position-ids")
    options["rl.top_k"] = _count_or_off(flags, "sampling-config.top-k")
    options["rl.mini_batches"] = _mini_batches(flags, options, flags.integer("mini-batch-size", 1))
    if flags.on("token-level-loss", True) != (method != "grpo"):
        flags.note(f"The loss is a mean over {'each sample, then over samples' if method == 'grpo' else 'all tokens'}.")
    clip = flags.number("clip-ratio", 0.2)
    low, high = flags.number("clip-ratio-low", 0.1), flags.number("clip-ratio-high", 0.1)
    options["rl.clip"], options["rl.clip_high"] = (low, high) if flags.on("clip-higher-enable") else (clip, clip)
    options |= _mindspeed_rewards(flags)
    if method == "dapo":
        options |= _overlong(flags, "overlong-buffer-enable", "overlong-buffer", "overlong-buffer-penalty-factor")
        options |= _dynamic_sampling(flags, "filter-groups-enable", "filter-groups-max-batches")
    if method == "ppo":
        options |= _mindspeed_critic(flags)
    else:
        flags.skip("only PPO has a critic", "gamma lam cliprange-value")
    kl_estimator, kl_in_reward = flags.text("kl-penalty", "low_var_kl"), flags.on("use-kl-in-reward")
    options["rl.kl"] = flags.number("init-kl-coef", 0.0 if method == "dapo" else 0.01)
    if options["rl.kl"] and (kl_in_reward or kl_estimator != "low_var_kl"):
        flags.note(_KL_NOTE)
    if processes := flags.integer("actor-resource.num-npus"):
        flags.note(f"Start {processes} processes: with nproc on one machine, or by torchrun or Ray on several.")
    return [Translation("train", options, (), resolved.type, resolved.config_folder)]


def _mindspeed_rewards(flags: Flags) -> dict[str, Any]:
    names = flags.values("verifier-function") or ["base_acc"]
    if unknown := set(names) - set(_REWARDS):
        flags.refuse("verifier-function", f"Skylift has no {min(unknown)}. Write it as --rl.reward FILE.py:FUNCTION")
    rewards = [_REWARDS.get(name, name) for name in names]
    if "math" in rewards:
        flags.note(_MATH_NOTE.format(names[rewards.index("math")]))
    options = {"rl.reward": rewards, "rl.reward_weights": flags.numbers("verifier-weight")}
    return options | ({"rl.format": _THINK_THEN_ANSWER} if "format" in rewards else {})


def _mindspeed_critic(flags: Flags) -> dict[str, Any]:
    for name in set(flags.matching("critic.*")) - {"critic.lr", "critic.load"}:
        value, actor_flag = flags[name].text, name.removeprefix("critic.")
        unneeded = (row := flags.row(actor_flag)) and row.kind == "unneeded"
        as_the_actor = actor_flag in flags and same_value(value, flags[actor_flag].text)
        if "parallel" in actor_flag or actor_flag in ("save", "model") or unneeded or as_the_actor:
            flags.skip("the critic has the actor's layout, optimizer and checkpoints", name)
        else:
            flags.refuse(name, f"the critic has the actor's settings but for its rate, and so not {value}")
    options = _critic_model(flags, "critic.load", "load")
    options |= {"rl.gamma": flags.number("gamma", 1.0), "rl.gae_lambda": flags.number("lam", 0.95)}
    return options | {"rl.value_clip": flags.number("cliprange-value", 0.5), "rl.critic_lr": flags.number("critic.lr")}


def _critic_model(flags: Flags, critic_flag: str, actor_flag: str) -> dict[str, Any]:
    critic = flags.text(critic_flag)
    return {"rl.critic": critic} if critic and critic != flags.text(actor_flag) else {}


def _overlong(flags: Flags, switch: str, length_flag: str, penalty_flag: str) -> dict[str, Any]:
    length, penalty = flags.integer(length_flag, 0, least=0), flags.number(penalty_flag, 1)
    length = length if flags.on(switch) else 0
    if length and penalty != 1:
        flags.note(f"An overlong answer costs up to 1, not {penalty}.")
    return {"rl.overlong": length}


def _dynamic_sampling(flags: Flags, switch: str, rounds_flag: str) -> dict[str, Any]:
    rounds = flags.integer(rounds_flag, 1, least=-1)
    rounds = rounds if flags.on(switch) else 1
    if rounds <= 0:  # which there means no limit
        flags.note("A step draws at most 10 batches to find prompts whose rewards differ.")
    return {"rl.max_rounds": rounds if rounds > 0 else 10}


def _mini_batches(flags: Flags, options: dict[str, Any], size: int) -> int:
    return max(1, (options | flags.overrides())["batch_size"] // size)


def _count_or_off(flags: Flags, name: str) -> int:
    """They turn a setting off with -1, and Skylift with 0."""
    return max(0, flags.integer(name, 0, least=-1))


def verl(flags: Flags) -> list[Translation]:
    options: dict[str, Any] = _VERL_DEFAULTS | flags.direct_options() | _verl_algorithm(flags)
    options["max_length"] = flags.integer("data.max-prompt-length", 512) + options["rl.max_new_tokens"]
    options |= {"data.files": _hydra_list(flags, "data.train-files"), "eval_data": _hydra_list(flags, "data.val-files")}
    columns = {"prompt": flags.text("data.prompt-key", "prompt"), "images": flags.text("data.image-key", "images")}
    options["data.columns"] = {standard: name for standard, name in columns.items() if name != standard}
    project = flags.text("trainer.project-name", "verl_examples")
    options.setdefault("output", f"checkpoints/{project}/{flags.text('trainer.experiment-name', 'gsm8k')}")
    epochs, steps = flags.number("trainer.total-epochs", 30), flags.integer("trainer.total-training-steps")
    options |= {"steps": steps} if steps else {"epochs": epochs}
    options["checkpoint.every"] = _count_or_off(flags, "trainer.save-freq")
    if (every := _count_or_off(flags, "trainer.test-freq")) and options["eval_data"]:
        options["eval_every"] = every
    if (machines := flags.integer("trainer.nnodes", 1)) > 1:
        flags.note(f"Start it on {machines} machines, by torchrun or with parallel.ray.")
    options["optim.schedule"] = flags.choice("actor.optim.lr-scheduler-type", ("constant", "cosine"), "constant")
    options["optim.warmup"] = _count_or_off(flags, "actor.optim.lr-warmup-steps")
    if (share := flags.number("actor.optim.lr-warmup-steps-ratio")) and not options["optim.warmup"]:
        options["optim.warmup_share"] = share
    if rows := _count_or_off(flags, "data.train-max-samples"):
        options["data.max_rows"] = rows
        flags.note(f"The first {rows} rows of each file are trained on. veRL draws that many from all of them.")
    if flags.choice("trainer.resume-mode", ("auto", "disable"), "auto") == "disable":
        options["overwrite"] = True
        flags.note("overwrite starts the run anew each time. Take it out to resume one.")
    if flags.on("model.enable-gradient-checkpointing"):
        options["memory.recompute"] = "full"
    options["rl.top_k"] = _count_or_off(flags, "rollout.top-k")
    options["rl.mini_batches"] = _mini_batches(flags, options, flags.integer("actor.ppo-mini-batch-size", 256))
    options["rl.clip"] = flags.number("actor.clip-ratio-low", flags.number("actor.clip-ratio", 0.2))
    dual_clip = flags.number("actor.clip-ratio-c", 3)
    flags.note(f"The ratio is not also capped at {dual_clip} where the advantage is negative.")
    options["rl.reward"] = [_verl_reward(flags)]
    rank, alpha = flags.integer("model.lora-rank", 0, least=0), flags.number("model.lora-alpha", 16)
    targets = [name for name in _hydra_list(flags, "model.target-modules") if name != "all-linear"]
    if flags.on("actor.freeze-vision-tower"):
        options["media.freeze"] = ["encoder", "projector"]
    if adapter := flags.text("model.lora-adapter-path"):
        options["model"] = adapter
        flags.skip("an adapter knows its own shape", "model.lora-rank model.lora-alpha model.target-modules")
    elif rank:
        options |= {"lora.rank": rank, "lora.alpha": alpha, "lora.targets": targets}
    if flags.choice("model.lora.type", ("lora", "dora"), "lora") == "dora" and rank:
        options["lora.dora"] = True
    return [Translation("train", options)]


def _verl_reward(flags: Flags) -> str:
    manager, model = flags.text("reward-model.reward-manager", "naive"), flags.text("reward-model.model.path")
    file, function = (flags.text(f"custom-reward-function.{name}") for name in ("path", "name"))
    if flags.on("reward-model.enable"):
        flags.skip("the reward model's score is used", "custom-reward-function.path custom-reward-function.name")
        return f"model:{model}"
    if file:
        return f"{file.removeprefix('file://')}:{function or 'compute_score'}"
    flags.note(_MATH_NOTE.format(f"the rule that veRL's {manager} manager picks for each data source"))
    return "math"


def _hydra_list(flags: Flags, name: str) -> list[str]:
    return [item.strip(" '\"") for value in flags.values(name) for item in value.strip("[]").split(",")]


def _verl_algorithm(flags: Flags) -> dict[str, Any]:
    estimator = flags.choice("algorithm.adv-estimator", ("gae", "grpo", "rloo"), "gae")
    variant = flags.choice("actor.policy-loss.loss-mode", {"vanilla": estimator, "gspo": "gspo"}, "vanilla")
    variant = variant if flags.on("algorithm.norm-adv-by-std-in-grpo", True) else "dr_grpo"
    aggregation, our_aggregation = flags.text("actor.loss-agg-mode", "token-mean"), "token-mean"
    options: dict[str, Any]
    if estimator == "gae":
        options = {"method": "ppo", "rl.gamma": flags.number("algorithm.gamma", 1.0)}
        options["rl.gae_lambda"] = flags.number("algorithm.lam", 1.0)
        options["rl.critic_lr"] = flags.number("critic.optim.lr", 1e-5)
        options["rl.value_clip"] = flags.number("critic.cliprange-value", 0.5)
        options |= _critic_model(flags, "critic.model.path", "model.path")
    elif variant == "grpo" and aggregation == "token-mean":  # that is DAPO's loss
        buffer, groups = "reward-model.reward-kwargs.overlong-buffer-cfg", "algorithm.filter-groups"
        options = _overlong(flags, f"{buffer}.enable", f"{buffer}.len", f"{buffer}.penalty-factor")
        options |= {"method": "dapo"} | _dynamic_sampling(flags, f"{groups}.enable", f"{groups}.max-num-gen-batches")
        flags.skip("the run folder has the metrics of every step", f"{buffer}.log")
    else:
        options = {"method": "grpo", "rl.variant": variant}
        our_aggregation = "seq-mean-token-sum-norm" if variant == "dr_grpo" else "seq-mean-token-mean"
    if estimator != "gae":
        flags.skip("only PPO has a critic", " ".join(["algorithm.gamma algorithm.lam", *flags.matching("critic.*")]))
    if aggregation != our_aggregation:
        flags.note(f"The loss is averaged as by {our_aggregation}, not {aggregation}.")
    kl_in_loss = flags.number("actor.kl-loss-coef", 0.001) * flags.on("actor.use-kl-loss")
    kl_in_reward = flags.number("algorithm.kl-ctrl.kl-coef", 0.001) * flags.on("algorithm.use-kl-in-reward")
    if (flags.text("actor.kl-loss-type", "k3") not in ("low_var_kl", "k3") and kl_in_loss) or kl_in_reward:
        flags.note(_KL_NOTE)
    return options | {"rl.kl": kl_in_loss + kl_in_reward}
