"""Which options diffusion takes. It shares the loop, the optimizer and the run folder, and little else."""

from skylift.config import Config
from skylift.config.changed import DEFAULTS, group, refuse_changed
from skylift.errors import SkyliftError

# fmt: off
_TAKEN = {
    "model", "output", "method", "steps", "epochs", "batch_size", "lr", "seed", "shuffle", "precision", "export_dtype",
    "eval_data", "eval_every", "micro_tokens", "device", "compile", "nproc", "deterministic", "profile", "wandb",
    "data.files", "data.weights", "data.validation", "data.columns", "data.encoding", "data.on_error", "data.cache",
    "media.limit", "media.urls", "lora.rank", "lora.alpha", "lora.targets",
    "memory.recompute", "memory.offload_optimizer",
    "parallel.replicas", "parallel.timeout", "parallel.ray", "parallel.restarts",
    *group("diffusion"), *group("checkpoint"), *group("optim"),
} - {"optim.name"}
# fmt: on


def check(config: Config) -> None:
    if config.method != "diffusion":
        return refuse_changed(config, group("diffusion"), "needs --method diffusion")
    refuse_changed(config, [key for key in DEFAULTS if key not in _TAKEN], "is not for --method diffusion")
    if config.precision == "fp8" or config.memory.recompute == "selective":
        given = "--precision fp8" if config.precision == "fp8" else "--memory.recompute selective"
        raise SkyliftError(f"{given} is not for --method diffusion. Leave it out.")
