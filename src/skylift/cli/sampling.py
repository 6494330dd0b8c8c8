"""What `skylift generate` and `skylift chat` share: their flags, and a model that is ready to sample from."""

from typing import Any

from skylift.cli.flags import Parser, description, placeholder
from skylift.config import Config
from skylift.config.no_effect import warn_for_sampling

MODEL_KEYS = ["max_length", "precision", "device", "seed", "model_config", "allow_pickle"]
_SAMPLING = ["rl.max_new_tokens", "rl.temperature", "rl.top_k", "rl.top_p", "rl.stop"]
_FOR_TRAINING = ["output", "steps", "epochs", "batch_size", "lr", "optim", "checkpoint", "parallel", "nproc", "dpo"]
_FOR_TRAINING += ["eval_data", "eval_tasks", "loss", "callbacks", "rl.reward", "rl.tools", "rl.group_size", "rl.engine"]
_FOR_TRAINING += ["batch_ramp", "rl.agent", "rl.env"]


def add_flags(parser: Parser) -> None:
    for key in _SAMPLING:
        name, many = (
            key.removeprefix("rl.").replace("_", "-"),
            {"nargs": "+", "action": "extend"} if key == "rl.stop" else {},
        )
        flags = f"--{name}", f"--rl.{name}"
        parser.add_argument(*flags, dest=key, metavar=placeholder(key), help=description(key), **many)  # type: ignore[arg-type]


def start_sampler(config: Config, source: Any, reading: Any, stop_ids: list[int]) -> tuple[Any, Any]:
    """The sampler, and the parameters to sample with."""
    from skylift import devices
    from skylift.engine.model_loader import load_sampler
    from skylift.models.options import ModelOptions
    from skylift.sampling.base import SamplingParams

    config.warn_changed(_FOR_TRAINING, "is for `skylift train`")  # A YAML file may set them.
    warn_for_sampling(config)
    device = devices.select(config.device)
    options = ModelOptions.of(config.updated({"precision": device.precision(config.precision)}))
    return load_sampler(options, source, reading, device), SamplingParams.of(config.rl, [*source.stop_ids(), *stop_ids])
