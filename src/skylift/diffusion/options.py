"""Which options a generator takes, and the rules that depend on its pipeline."""

from typing import Any

from skylift.config import Config, ParallelConfig
from skylift.config.changed import DEFAULTS, group
from skylift.config.diffusion import METHODS
from skylift.config.rl_rules import REWARD_MODEL
from skylift.diffusion import adapter
from skylift.diffusion.denoiser import Denoiser
from skylift.diffusion.pictures import check_columns
from skylift.diffusion.pipeline import Pipeline
from skylift.distributed.layout import Layout
from skylift.errors import SkyliftError

# fmt: off
_SUPPORTED = {
    "model", "output", "method", "loss", "callbacks", "steps", "epochs", "batch_size", "batch_ramp", "lr", "seed",
    "shuffle", "precision", "export_dtype", "eval_data", "eval_every", "micro_tokens", "device", "compile", "nproc",
    "profile", "deterministic", "wandb", "swanlab", "mlflow", "data.files", "data.weights", "data.validation",
    "data.columns", "data.documents", "data.encoding", "data.on_error", "data.cache", "media.limit", "media.urls",
    "lora.rank", "lora.alpha", "lora.targets", "quant.base", "memory.recompute", "memory.recompute_layers",
    "memory.offload_optimizer", "memory.offload_activations", "parallel.replicas", "parallel.cp", "parallel.cp_mode",
    "parallel.timeout", "parallel.ray", "parallel.restarts", "dpo.beta", "dpo.label_smoothing", "rl.reward",
    "rl.reward_weights", "rl.group_size", "rl.kl", "rl.updates", "rl.mini_batches", "early_stop", "fork", "fork_skip",
    "overwrite", "data.max_rows",
    *group("diffusion"), *group("checkpoint"), *group("optim"),
} - {"optim.name"}
# fmt: on
_WAN_TEXT = 512  # Wan 2.1 takes whatever comes before this many tokens for the image's


def check(config: Config) -> Config:
    """The rules that need no pipeline. A trainer that a loop of the user's has made gets the method "diffusion"."""
    config = config if config.method in METHODS else config.updated({"method": "diffusion"})
    config.refuse_changed([key for key in DEFAULTS if key not in _SUPPORTED], f"is not for --method {config.method}")
    for given, is_set in (
        ("--precision fp8", config.precision == "fp8"),
        ("--quant.base packed", config.quant.base == "packed"),
    ):
        if is_set:
            raise SkyliftError(f"{given} is not for --method {config.method}. Leave it out.")
    if config.compile and config.parallel.cp > 1:
        raise SkyliftError("a generator cannot be compiled under --parallel.cp. Leave out --compile.")
    if config.diffusion.scheduler_shift:
        config.refuse_changed(["diffusion.shift"], "is overruled by --diffusion.scheduler-shift")
    for name in config.rl.reward:
        if not (name.startswith(REWARD_MODEL) or ".py:" in name):
            raise SkyliftError(f"--rl.reward {name} reads text. For pictures, give model:CLIP or FILE.py:FUNCTION.")
    if not (config.eval_data or config.data.validation):
        config.warn_changed(["diffusion.samples"] * bool(config.diffusion.samples), "needs held-out data")
    check_columns(config.data.columns)
    return config


def check_pipeline(config: Config, pipeline: Pipeline, is_flow: bool) -> None:
    family, sizes = pipeline.family, pipeline.config(pipeline.denoisers[0])
    if not is_flow:
        names = ["diffusion.shift", "diffusion.scheduler_shift", "diffusion.weighting"]
        config.refuse_changed(names, "is for flow matching, and this pipeline predicts noise")
        if config.method == "flow-grpo":
            raise SkyliftError(f"--method flow-grpo is for flow matching, and {config.model} predicts noise.")
    if not family.video:
        config.refuse_changed(["diffusion.frames", "diffusion.frame_interval"], "needs a video model")
    if not pipeline.boundary:
        config.refuse_changed(["diffusion.denoiser"], "needs a pipeline with two denoisers, such as Wan 2.2 A14B")
    if "audio_vae" not in pipeline.parts:
        config.refuse_changed(["diffusion.audio"], "needs a model with sound, such as LTX-2")
    if not family.context:
        config.refuse_changed(["parallel.cp"], "divides a transformer's tokens, and this pipeline has a UNet")
    if sizes.get("image_dim") and pipeline.text_length(config.diffusion) != _WAN_TEXT:
        raise SkyliftError(
            f"this model's attention needs prompts of {_WAN_TEXT} tokens. Leave out --diffusion.text-length."
        )
    if sizes.get("use_meanflow") or sizes.get("time_cond_proj_dim"):
        raise SkyliftError(f"{config.model} was distilled to few steps, by another loss. Train the model it came from.")


def for_adapter(config: Config, pipeline: Pipeline) -> dict[str, Any]:
    """Training goes on with the options of an adapter that --model names, or without LoRA merges it first."""
    stored = adapter.read(pipeline)
    if not stored:
        return {}
    if not config.lora.rank:
        if left := sorted(stored.keys() - set(pipeline.chosen(config.diffusion))):
            raise SkyliftError(f"{config.model} also adapts {left[0]}. To merge it, leave out --diffusion.denoiser.")
        return {}
    ranks = {rank for matrices in stored.values() for rank in adapter.layers_of(matrices).values()}
    if ranks != {config.lora.rank}:
        raise SkyliftError(
            f"{config.model} is an adapter with --lora.rank {max(ranks, default=0)}. Give that value to go on training "
            "it, or leave out --lora.rank to merge it and train every weight."
        )
    config.refuse_changed(["lora.targets"], "cannot change the adapter that --model is")
    return {"lora.alpha": config.lora.alpha or pipeline.record.get("alpha")}


def check_denoiser(config: Config, denoiser: Denoiser) -> None:
    if (config.memory.recompute_layers or 0) > (blocks := len(next(iter(denoiser.roots.values())).blocks)):
        raise SkyliftError(f"--memory.recompute-layers is more than this model's {blocks} blocks. Lower it.")


def layout(options: ParallelConfig, ranks: int, heads: int) -> Layout:
    """Hybrid takes the largest Ulysses size that divides the heads, and leaves the ring at least two ranks."""
    if ranks % (options.replicas * options.cp):
        sizes = "--parallel.replicas" if options.cp == 1 else "--parallel.cp times --parallel.replicas"
        raise SkyliftError(f"{sizes} does not divide the {ranks} processes of this job.")
    ulysses = {"ulysses": options.cp, "ring": 1}.get(options.cp_mode)
    if not ulysses:
        if not (divisors := [size for size in range(2, options.cp) if not options.cp % size]):
            raise SkyliftError(
                "--parallel.cp-mode hybrid needs a --parallel.cp that is a product of two sizes, such as 4."
            )
        ulysses = max((size for size in divisors if not heads % size), default=divisors[0])
    shards = ranks // (options.replicas * options.cp)
    return Layout(replicas=options.replicas, shards=shards, ring=options.cp // ulysses, ulysses=ulysses)
