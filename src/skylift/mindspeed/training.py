"""Translates pretrain_gpt.py and posttrain_gpt.py."""

import math
from typing import Any

from skylift.data.loader import Batching
from skylift.errors import SkyliftError
from skylift.mindspeed import architecture, benchmark_mode, data, model, parallel
from skylift.mindspeed.checkpoints import is_megatron
from skylift.mindspeed.flags import Flags
from skylift.mindspeed.translation import Translation
from skylift.models import mtp
from skylift.models.forest_layers import SPARSE_FAMILIES

_MEGATRON_DEFAULTS = {"seed": 1234, "optim.weight_decay": 0.01}  # where they differ from Skylift's
_SCHEDULES = {"constant": "constant", "linear": "linear", "cosine": "cosine", "WSD": "wsd"}
_FP8_FORMATS = {"mxfp8": "e4m3", "tensorwise": "hybrid"}  # Skylift's two recipes, on Ascend and elsewhere
_UNNAMED_OUTPUT = "skylift-run"


def translate(flags: Flags) -> list[Translation]:
    stage = "dpo" if flags.on("is-pairwise-dataset") else "sft" if flags.on("is-instruction-dataset") else "pretrain"
    stage = "sft" if stage == "pretrain" and flags.invocation.program == "posttrain_gpt.py" else stage
    method = flags.choice("stage", ("pretrain", "sft", "dpo"), stage)
    options, resolved = common_options(flags, method)
    options |= _data(flags, method, options.get("steps")) | _mtp_and_indexer(flags, options, resolved.type)
    options |= _dpo(flags, method) | _fp8(flags, options["precision"])
    benchmark_mode.add_megatron(flags, options)
    if packed := method == "sft" and flags.any_on("pack neat-pack reset-attention-mask"):
        flags.note("A sample never sees another of its pack.")
    if method != "sft":
        flags.skip("the loss is already normalised over the whole step", "calculate-per-token-loss")
    elif not flags.on("calculate-per-token-loss"):
        flags.note("The loss is the mean over the step's tokens, as with --calculate-per-token-loss.")
    resumable = method != "dpo" and "lora.rank" not in options and options["optim.name"] == "adamw"
    if resumes := resumable and not flags.on("finetune") and is_megatron(resolved.path):
        flags.note("If training saved the checkpoint, the run goes on at its step, as by `skylift train --resume`.")
    return [Translation("train", options, (), resolved.type, resolved.config_folder, resumes, packed)]


def common_options(flags: Flags, method: str) -> tuple[dict[str, Any], model.Model]:
    """The options that MindSpeed RL sets by the same flags."""
    options = run_options(flags, method)
    resolved = model.resolve(flags, options.get("output") or flags.overrides().get("output", ""))
    parallel.add_parallelism(flags, options)
    options |= resolved.options()
    parallel.add_activation_checkpointing(flags, options)
    options |= _lora(flags, resolved.config)
    options |= _load_balancing(flags, resolved.config, uses_lora="lora.rank" in options)
    if any(flags.peek().number(name) for name in ("attention-dropout", "hidden-dropout")):
        options["dropout"] = True
    return options, resolved


def run_options(flags: Flags, method: str) -> dict[str, Any]:
    """The options that do not depend on the model, which MindSpeed-MM too sets by the same flags."""
    options = {"method": method, **_MEGATRON_DEFAULTS, **flags.direct_options(), "precision": precision(flags)}
    overrides = flags.overrides()
    if ramp := flags.values("rampup-batch-size"):
        if len(ramp) == 3 and all(x.isdecimal() and int(x) for x in ramp):
            options["batch_ramp"] = list(map(int, ramp))
            flags.note(
                "The learning rate follows the steps. Megatron's follows the samples, so it differs on the ramp."
            )
        else:
            flags.refuse("rampup-batch-size", "it takes three positive numbers")
    if samples := flags.integer("train-samples"):
        options["steps"] = max(1, _steps_within(samples, options | overrides))
    for key, name in (("steps", "train-iters"), ("batch_size", "global-batch-size")):
        if key not in options | flags.left_open and not overrides.keys() & {key, "epochs"}:
            raise SkyliftError(f"--{name} is required.")
    default_output(flags, options)
    options |= _optimizer(flags, options | overrides)
    keep_every_checkpoint(options)
    if flags.on("no-shuffle"):
        options["shuffle"] = False
    return options


def default_output(flags: Flags, options: dict[str, Any]) -> None:
    if "output" not in options | flags.overrides() | flags.left_open:
        options["output"] = _UNNAMED_OUTPUT
        flags.note(f"The script names no folder to save to. A run here always has one: {_UNNAMED_OUTPUT}.")


def keep_every_checkpoint(options: dict[str, Any]) -> None:
    """MindSpeed deletes none."""
    if every := options.get("checkpoint.every"):
        options["checkpoint.keep"] = max(2, math.ceil((options.get("steps") or 0) / every))


def _steps_within(samples: int, options: dict[str, Any]) -> int:
    """How many whole steps so many samples make."""
    size, ramp = options.get("batch_size", 1), tuple(options.get("batch_ramp", ()))
    is_valid = len(ramp) == 3 and ramp[0] + ramp[1] <= size  # The rules between options refuse any other.
    runs = Batching(size, None, None, 0, False, ramp if is_valid else ()).starts(0, None, samples)
    return sum((run.stop - run.start) // run.step for run in runs)


def precision(flags: Flags) -> str:
    given = [name for name in ("bf16", "fp16") if flags.on(name)]
    if len(given) == 2:
        flags.refuse("fp16", "--bf16 is given too")
    return given[0] if given else "fp32"


def _fp8(flags: Flags, precision: str) -> dict[str, Any]:
    if not (number_format := flags.text("fp8-format")):
        flags.skip("it needs --fp8-format", "fp8-recipe no-use-gmm-fp8")
        return {}
    recipe, experts_in_bf16 = flags.text("fp8-recipe", "delayed"), flags.on("no-use-gmm-fp8")
    if _FP8_FORMATS.get(recipe) != number_format:
        ours = " and ".join(f"{name} with --fp8-recipe {key}" for key, name in _FP8_FORMATS.items())
        flags.refuse("fp8-format", f"Skylift has {ours}, and not {number_format} with {recipe}")
    elif precision != "bf16":
        flags.refuse("fp8-format", "what is not in fp8 is in bf16 here, so give --bf16")
    flags.note("The device picks the fp8 recipe: mxfp8 in e4m3 on Ascend 950, and elsewhere tensorwise in hybrid.")
    if flags.peek().integer("num-experts", 0, least=0):
        flags.note(
            "Only on Ascend do the experts stay in bf16."
            if experts_in_bf16
            else "On Ascend the experts stay in bf16, as with --no-use-gmm-fp8."
        )
    return {"precision": "fp8"}


def _optimizer(flags: Flags, given: dict[str, Any]) -> dict[str, Any]:
    steps = given.get("steps") or 0
    schedule, decay_steps = flags.choice("lr-decay-style", _SCHEDULES, "linear"), flags.integer("lr-decay-iters", steps)
    warmup, share = flags.integer("lr-warmup-iters", 0, least=0), flags.number("lr-warmup-fraction", 0)
    warmup = _steps_within(flags.integer("lr-warmup-samples", 0, least=0), given) or warmup
    if (
        (samples := flags.integer("lr-decay-samples"))
        and schedule != "constant"
        and _steps_within(samples, given) != steps
    ):
        flags.refuse("lr-decay-samples", f"the decay ends with the run, at step {steps}")
    optimizer = flags.choice("optimizer", {"adam": "adamw", "muon": "muon"}, "adam")
    options = {"optim.schedule": schedule, "optim.warmup": warmup, "optim.name": optimizer}
    if share and not warmup:  # it is a share of the steps that decay
        options["optim.warmup_share"] = share if decay_steps == steps or not steps else share * decay_steps / steps
    if optimizer == "muon":
        flags.note("Muon is Skylift's, which scales its updates in its own way. Check the learning rate.")
    if warmup or share:
        flags.note("The warm-up is one step ahead of Megatron's, whose first step has a learning rate of 0.")
    if schedule == "constant":
        flags.skip("the learning rate is constant", "min-lr")
    else:
        options["optim.min_lr"] = flags.number("min-lr", 0.0)
        if decay_steps != steps:
            flags.refuse("lr-decay-iters", f"the decay ends with the run, at step {steps}")
    if schedule == "wsd":
        flags.choice("lr-wsd-decay-style", ("linear",), "linear")
        options["optim.decay_share"] = flags.integer("lr-wsd-decay-iters", 1) / max(1, steps)
        if "lr-wsd-decay-style" not in flags:
            flags.note("The final decay is linear, not exponential.")
    return options


def _data(flags: Flags, method: str, steps: int | None) -> dict[str, Any]:
    options = data.sources(flags) | data.validation(flags, steps)
    handler_method, columns = data.handler(flags, method)
    files = options["data.files"]
    if files and not any(map(data.is_raw, files)):
        flags.skip("the data is tokenised already", "handler-name json-keys map-keys append-eod")
        flags.skip("the data is rendered already", "prompt-type enable-thinking")
    else:
        if (handler_method == "pretrain") != (method == "pretrain"):
            flags.skip(f"it is for {handler_method}, and the rows' own columns say what they are", "handler-name")
        options |= data.raw_options(flags, method, files, columns)
    if method == "dpo":
        flags.skip("a step counts pairs", "pack neat-pack")
    documents_apart = flags.any_on("reset-attention-mask reset-position-ids")
    if method == "pretrain":
        options["data.cross_document_attention"] = not documents_apart
        flags.skip("plain text always fills its windows", "pack neat-pack")
    else:
        flags.skip("an answer ends as its template says", "append-eod")
    return options


def _lora(flags: Flags, config: Any) -> dict[str, Any]:
    if not (names := flags.values("lora-target-modules")):
        flags.skip("LoRA needs --lora-target-modules", "lora-r lora-alpha")
        return {}
    options = {"lora.rank": flags.integer("lora-r", 16), "lora.alpha": flags.number("lora-alpha", 32)}
    family = config and config.model_type
    fc1 = ["gate_up_proj"] if family in ("glm", "glm4", "phi3") else ["gate_proj", "up_proj"]
    if "num-experts" in flags:  # experts always have gate and up fused
        has_dense_mlp = flags.number("first-k-dense-replace", 0) > 0 or "n-shared-experts" in flags
        fc1 = ["gate_up_proj", *(fc1 if has_dense_mlp else [])]
    qkv = ["qkv_proj"] if family == "phi3" else ["q_proj", "k_proj", "v_proj"]
    targets = {"linear_qkv": qkv, "linear_proj": ["o_proj"], "linear_fc1": fc1, "linear_fc2": ["down_proj"]}
    if getattr(config, "kv_lora_rank", None):
        targets["linear_qkv"] = ["q_a_proj" if config.q_lora_rank else "q_proj", "kv_a_proj_with_mqa"]
        targets |= {"linear_q_up_proj": ["q_b_proj"], "linear_kv_up_proj": ["kv_b_proj"]}
    if family == "deepseek_v4":
        targets |= {"linear_q": ["q_a_proj"], "linear_kv": ["kv_proj"]}
    if unknown := set(names) - set(targets):
        flags.refuse("lora-target-modules", f"{min(unknown)} has no counterpart here. Use --lora.targets")
    flags.note("LoRA adapts the layers of transformers: where Megatron fuses several, each gets its own adapter.")
    return options | {"lora.targets": [target for name in names for target in targets.get(name, ())]}


def _load_balancing(flags: Flags, config: Any, uses_lora: bool) -> dict[str, Any]:
    peek, top_k = flags.peek(), getattr(config, "num_experts_per_tok", None)
    has_experts = top_k and peek.integer("num-experts", 1, least=0)
    if not has_experts or (config.model_type == "qwen3_next" and not config.num_experts):
        flags.skip(
            "the model has no experts", "moe-aux-loss-coeff moe-z-loss-coeff seq-aux moe-router-bias-update-rate"
        )
        return {}
    per_sequence, router = flags.on("seq-aux"), peek.text("moe-router-load-balancing-type", "aux_loss")
    weight = flags.number("moe-aux-loss-coeff", 0) * (per_sequence or router != "none")
    has_bias = peek.on("moe-router-enable-expert-bias")
    options = {"moe.z_weight": z} if (z := flags.number("moe-z-loss-coeff", 0)) else {}
    has_own_loss = not has_bias and hasattr(config, "router_aux_loss_coef") and "moe-aux-loss-coeff" in flags
    if weight and (per_sequence or router == "seq_aux_loss" or not has_own_loss):
        options |= {"moe.seq_aux_weight": weight} | ({"moe.aux_weight": 0.0} if has_own_loss else {})
        if not (per_sequence or router == "seq_aux_loss"):
            flags.note("The balancing loss is taken for each sequence, so that it does not depend on the packing.")
    elif has_own_loss:
        # At perfect balance Megatron's auxiliary loss is 1 for each layer, and that of transformers is top-k in all.
        layers = architecture.layer_count(config) - len(getattr(config, "mlp_only_layers", ()))
        flags.note("The balancing loss is that of transformers, for each sequence, weighted to be as large.")
        options["moe.aux_weight"] = weight * layers / top_k
    if has_bias and uses_lora:
        flags.skip("an adapter does not hold the routers' bias", "moe-router-bias-update-rate")
    elif has_bias:
        options["moe.bias_rate"] = flags.number("moe-router-bias-update-rate", 1e-3)
    return options


def _mtp_and_indexer(flags: Flags, options: dict[str, Any], family: str | None) -> dict[str, Any]:
    losses, full_training = {}, not options.get("lora.rank") and options["method"] != "dpo"
    weight = flags.number("mtp-loss-scaling-factor", 0.1)
    if not options.get("mtp.layers"):
        flags.skip("it needs --mtp-num-layers", "mtp-loss-scaling-factor")
    elif options["method"] == "dpo":
        flags.refuse("mtp-num-layers", "it is trained only by pretraining or SFT")
    elif family and family not in mtp.FAMILIES:
        supported = ", ".join(mtp.FAMILIES)
        flags.refuse("mtp-num-layers", f"Skylift has multi-token prediction for {supported}, not {family}")
    elif not weight:
        losses["mtp.layers"] = 0
    else:
        losses["mtp.weight"] = weight
        flags.note("Multi-token prediction reads the hidden state after the final norm, and MindSpeed's before it.")
    if not flags.peek().on("enable-dsa-indexer"):
        flags.skip("the model has no indexer", "indexer-loss-coeff")
    elif full_training:
        losses["indexer_weight"] = flags.number("indexer-loss-coeff", 1.0)
        if losses["indexer_weight"] and family and family not in SPARSE_FAMILIES:
            name = "indexer-loss-coeff" if "indexer-loss-coeff" in flags else "enable-dsa-indexer"
            flags.refuse(name, f"Skylift cannot train the indexer of {family}. Give --indexer-loss-coeff 0")
    else:
        flags.skip("the indexer is trained only with every weight, by pretraining or SFT", "indexer-loss-coeff")
    return losses


def _dpo(flags: Flags, method: str) -> dict[str, Any]:
    if method != "dpo":
        flags.skip("it needs --stage dpo", "dpo-loss-type dpo-beta dpo-label-smoothing ref-model pref-ftx")
        return {}
    if flags.text("ref-model", flags.text("load")).rstrip("/") != flags.text("load").rstrip("/"):
        flags.refuse("ref-model", "the reference is the model that the run starts from")
    loss, beta = flags.choice("dpo-loss-type", ("sigmoid", "hinge", "ipo"), "sigmoid"), flags.number("dpo-beta", 0.1)
    options = {"dpo.loss": loss, "dpo.beta": beta, "dpo.label_smoothing": flags.number("dpo-label-smoothing", 0.0)}
    return options | ({"dpo.sft_weight": weight} if (weight := flags.number("pref-ftx")) else {})
