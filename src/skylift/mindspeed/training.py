"""pretrain_gpt.py and posttrain_gpt.py."""

from typing import Any

from skylift.engine import indexer
from skylift.errors import SkyliftError
from skylift.mindspeed import architecture, layout, model, rows
from skylift.mindspeed.checkpoints import is_megatron
from skylift.mindspeed.flags import Flags
from skylift.mindspeed.translation import Setting, Translation
from skylift.models import mtp

_MEGATRON = {"seed": 1234, "optim.weight_decay": 0.01}  # its defaults, where they are not ours
_SCHEDULES = {"constant": "constant", "linear": "linear", "cosine": "cosine", "WSD": "wsd"}
_ATTENTION = {"linear_qkv": ["q_proj", "k_proj", "v_proj"], "linear_proj": ["o_proj"]}
_FUSED_MLP = ("glm", "glm4", "phi3")


def job(flags: Flags, setting: Setting) -> list[Translation]:
    stage = "dpo" if flags.on("is-pairwise-dataset") else "sft" if flags.on("is-instruction-dataset") else "pretrain"
    stage = "sft" if stage == "pretrain" and setting.entry == "posttrain_gpt.py" else stage
    method = flags.choice("stage", {name: name for name in ("pretrain", "sft", "dpo")}, stage)
    options, found = shared(flags, setting, method)
    options |= _data(flags, options) | _extra_losses(flags, options, found.type) | _dpo(flags, method)
    packed = method == "sft" and any([flags.on("pack"), flags.on("neat-pack"), flags.on("reset-attention-mask")])
    if packed:
        flags.change("A sample never sees another of its pack.")
    if method == "sft" and not flags.on("calculate-per-token-loss"):
        flags.change("The loss is the mean over the step's tokens, as with --calculate-per-token-loss.")
    flags.skip("the loss is already normalised over the whole step", "calculate-per-token-loss" * (method != "sft"))
    plain = method != "dpo" and "lora.rank" not in options and options["optim.name"] == "adamw"
    if resumes := plain and not flags.on("finetune") and is_megatron(found.path):
        flags.change("If training saved the checkpoint, the run goes on at its step, as by `skylift train --resume`.")
    return [Translation("train", options, (), found.type, found.described_by, resumes, packed)]


def shared(flags: Flags, setting: Setting, method: str) -> tuple[dict[str, Any], model.Model]:
    """What RL has too."""
    options = {"method": method, **_MEGATRON, **flags.options(), "precision": precision(flags)}
    own = flags.own_options()
    if samples := flags.count("train-samples"):
        options["steps"] = max(1, samples // (options | own).get("batch_size", 1))
    for key, name in (("steps", "train-iters"), ("batch_size", "global-batch-size")):
        if key not in options and not own.keys() & {key, "epochs"}:
            raise SkyliftError(f"--{name} is required.")
    if setting.running and "output" not in options | own:
        raise SkyliftError("--save is required: a run always writes its folder.")
    found = model.resolve(flags, setting, options.get("output") or own.get("output", ""))
    options |= found.options() | layout.parallel(flags, options) | _optimizer(flags, options | own)
    options |= layout.recompute(flags, options) | _lora(flags, found.config)
    options |= _balancing(flags, found.config, options)
    if every := options.get("checkpoint.every"):  # Megatron deletes none
        options["checkpoint.keep"] = max(2, -(-options.get("steps", 0) // every))
    if any(flags.trial().number(name) for name in ("attention-dropout", "hidden-dropout")):
        options["dropout"] = True
    if flags.on("no-shuffle"):
        options["shuffle"] = False
    return options, found


def precision(flags: Flags) -> str:
    if all(halves := [flags.on("bf16"), flags.on("fp16")]):
        flags.refuse("fp16", "--bf16 is given too")
    return "bf16" if halves[0] else "fp16" if halves[1] else "fp32"


def _optimizer(flags: Flags, options: dict[str, Any]) -> dict[str, Any]:
    steps, schedule = options.get("steps") or 0, flags.choice("lr-decay-style", _SCHEDULES, "linear")
    length = flags.count("lr-decay-iters", steps)
    warmup = flags.count("lr-warmup-iters", 0, 0) or round(flags.number("lr-warmup-fraction", 0) * length)
    flags.accept("lr-warmup-fraction")
    found = {"optim.schedule": schedule, "optim.warmup": warmup}
    found["optim.name"] = flags.choice("optimizer", {"adam": "adamw", "muon": "muon"}, "adam")
    if found["optim.name"] == "muon":
        flags.change("Muon is Skylift's, which scales its updates in its own way. Check the learning rate.")
    if warmup:
        flags.change("The warm-up is one step ahead of Megatron's, whose first step has a learning rate of 0.")
    if schedule == "constant":
        flags.skip("the learning rate is constant", "min-lr")
    else:
        found["optim.min_lr"] = flags.number("min-lr", 0.0)
        if length != steps:
            flags.refuse("lr-decay-iters", f"the decay ends with the run, at step {steps}")
    if schedule == "wsd":
        flags.choice("lr-wsd-decay-style", {"linear": None}, "linear")
        found["optim.decay_share"] = flags.count("lr-wsd-decay-iters", 1) / max(1, steps)
        if "lr-wsd-decay-style" not in flags:
            flags.change("The final decay is linear, not exponential.")
    return found


def sources(flags: Flags) -> dict[str, Any]:
    """Megatron's list of paths, in which a weight may stand before each."""
    name = "train-data-path" if "train-data-path" in flags else "data-path"
    words = [part for word in flags.words(name) for part in word.split(",") if part]
    if name in flags and not words:
        raise flags.error(name, "needs a value")
    if len(words) % 2 == 0 and all(word.replace(".", "", 1).isdecimal() for word in words[::2]) and words[2:]:
        return {"data.files": words[1::2], "data.weights": list(map(float, words[::2]))}
    return {"data.files": words[1:] if len(words) == 2 and words[0].replace(".", "", 1).isdecimal() else words}


def _data(flags: Flags, options: dict[str, Any]) -> dict[str, Any]:
    method, found = options["method"], sources(flags) | validation(flags, options.get("steps"))
    kind, mapping = rows.handled(flags, method)
    if not (files := found["data.files"]) or any(map(rows.is_raw, files)):
        if (kind == "pretrain") != (method == "pretrain"):
            flags.skip(f"it is for {kind}, and the rows' own columns say what they are", "handler-name")
        mapping = rows.text_alone(files[0], mapping) if method == "pretrain" and files else mapping
        found |= {"data.columns": mapping}
        if method == "pretrain":
            flags.skip("plain text takes no template", "prompt-type enable-thinking")
        else:
            found |= rows.template(flags, "prompt-type")
        if method == "pretrain" and not flags.on("append-eod"):
            flags.change("Each document ends with the end-of-text token, as with --append-eod.")
    else:
        flags.skip("the data is tokenised already", "handler-name json-keys map-keys append-eod")
        flags.skip("the data is rendered already", "prompt-type enable-thinking")
    if method == "dpo":
        flags.skip("a step counts pairs", "pack neat-pack")
    apart = [flags.on("reset-attention-mask"), flags.on("reset-position-ids")]
    if method == "pretrain":
        found["data.cross_document_attention"] = not any(apart)
        flags.skip("plain text always fills its windows", "pack neat-pack")
    else:
        flags.skip("an answer ends as its template says", "append-eod")
    return found


def validation(flags: Flags, steps: int | None) -> dict[str, Any]:
    shares, files = flags.numbers("split") or [1], flags.words("valid-data-path")
    if shares[3:] or min(shares) < 0 or not shares[0]:
        raise flags.error("split", "takes the shares of training, validation and testing, as in 99,1,0")
    if not (files or sum(shares[1:])):
        flags.skip("no data is held out", "eval-interval eval-iters")
        return {}
    every = flags.count("eval-interval", 1000)
    every = every if flags.count("eval-iters", 1, 0) else steps
    flags.change(
        "Each validation, and one at the end, takes all of the data that is held out, the test share included."
    )
    return {"eval_every": every} | ({"eval_data": files} if files else {"data.validation": 1 - shares[0] / sum(shares)})


def _lora(flags: Flags, config: Any) -> dict[str, Any]:
    if not (names := flags.words("lora-target-modules")):
        flags.skip("LoRA needs --lora-target-modules", "lora-r lora-alpha")
        return {}
    found = {"lora.rank": flags.count("lora-r", 16), "lora.alpha": flags.number("lora-alpha", 32)}
    kind, experts = config and config.model_type, "num-experts" in flags
    first = ["gate_up_proj"] if kind in _FUSED_MLP else ["gate_proj", "up_proj"]
    if experts:
        first = ["gate_up_proj", *first * (flags.number("first-k-dense-replace", 0) > 0 or "n-shared-experts" in flags)]
    targets = _ATTENTION | {"linear_fc1": first, "linear_fc2": ["down_proj"]}
    if kind == "phi3":
        targets["linear_qkv"] = ["qkv_proj"]
    if getattr(config, "kv_lora_rank", None):
        query = "q_a_proj" if config.q_lora_rank else "q_proj"
        targets |= {"linear_qkv": [query, "kv_a_proj_with_mqa"], "linear_q_up_proj": ["q_b_proj"]}
        targets |= {"linear_kv_up_proj": ["kv_b_proj"]}
    if kind == "deepseek_v4":
        targets |= {"linear_q": ["q_a_proj"], "linear_kv": ["kv_proj"]}
    if unknown := set(names) - set(targets):
        flags.refuse("lora-target-modules", f"{min(unknown)} has no counterpart here. Use --lora.targets")
    flags.change("LoRA adapts the layers of transformers: where Megatron fuses several, each gets its own adapter.")
    return found | {"lora.targets": [target for name in names for target in targets.get(name, ())]}


def _balancing(flags: Flags, config: Any, options: dict[str, Any]) -> dict[str, Any]:
    trial = flags.trial()
    if config is None or not getattr(config, "num_experts_per_tok", None) or not trial.count("num-experts", 1, 0):
        flags.skip("the model has no experts", "moe-aux-loss-coeff seq-aux moe-router-bias-update-rate")
        return {}
    if config.model_type == "qwen3_next" and not config.num_experts:
        return _balancing(flags, None, options)
    per_sequence, router = flags.on("seq-aux"), trial.text("moe-router-load-balancing-type", "aux_loss")
    weight = flags.number("moe-aux-loss-coeff", 0) * (per_sequence or router != "none")
    biased = trial.on("moe-router-enable-expert-bias")
    if not biased and hasattr(config, "router_aux_loss_coef") and "moe-aux-loss-coeff" in flags:
        # Megatron adds up a loss that is 1 in each balanced layer. That of transformers is top-k in all of them.
        layers = architecture.depth(config) - len(getattr(config, "mlp_only_layers", ()))
        flags.change("The balancing loss is that of transformers, for each sequence, weighted to be as large.")
        return {"moe.aux_weight": weight * layers / config.num_experts_per_tok}
    if weight:
        flags.change(f"A {config.model_type} has no balancing loss here: the one of weight {weight} is left out.")
    if biased and options.get("lora.rank"):
        flags.skip("an adapter does not hold the routers' bias", "moe-router-bias-update-rate")
    return (
        {"moe.bias_rate": flags.number("moe-router-bias-update-rate", 1e-3)}
        if biased and "lora.rank" not in options
        else {}
    )


def _extra_losses(flags: Flags, options: dict[str, Any], kind: str | None) -> dict[str, Any]:
    found, whole = {}, not options.get("lora.rank") and options["method"] != "dpo"
    weight = flags.number("mtp-loss-scaling-factor", 0.1)
    if not options.get("mtp.layers"):
        flags.skip("it needs --mtp-num-layers", "mtp-loss-scaling-factor")
    elif not whole:
        flags.refuse("mtp-num-layers", "it is trained only with every weight, by pretraining or SFT")
    elif kind and kind not in mtp.FAMILIES:
        flags.refuse("mtp-num-layers", f"Skylift has multi-token prediction for {', '.join(mtp.FAMILIES)}, not {kind}")
    elif not weight:
        found["mtp.layers"] = 0
    else:
        found["mtp.weight"] = weight
        flags.change("Multi-token prediction reads the hidden state after the final norm, and MindSpeed's before it.")
    if not flags.trial().on("enable-dsa-indexer"):
        flags.skip("the model has no indexer", "indexer-loss-coeff")
    elif whole:
        found["indexer_weight"] = flags.number("indexer-loss-coeff", 1.0)
        if found["indexer_weight"] and kind and kind not in indexer.FAMILIES:
            name = "indexer-loss-coeff" if "indexer-loss-coeff" in flags else "enable-dsa-indexer"
            flags.refuse(name, f"Skylift cannot train the indexer of {kind}. Give --indexer-loss-coeff 0")
    else:
        flags.skip("the indexer is trained only with every weight, by pretraining or SFT", "indexer-loss-coeff")
    return found


def _dpo(flags: Flags, method: str) -> dict[str, Any]:
    if method != "dpo":
        flags.skip("it needs --stage dpo", "dpo-loss-type dpo-beta dpo-label-smoothing ref-model")
        return {}
    if flags.text("ref-model", flags.text("load")).rstrip("/") != flags.text("load").rstrip("/"):
        flags.refuse("ref-model", "the reference is the model that the run starts from")
    loss = flags.choice("dpo-loss-type", {name: name for name in ("sigmoid", "hinge", "ipo")}, "sigmoid")
    found = {"dpo.loss": loss, "dpo.beta": flags.number("dpo-beta", 0.1)}
    return found | {"dpo.label_smoothing": flags.number("dpo-label-smoothing", 0.0)}
