"""What `skylift generate` and `skylift chat` share: their flags, and a model that is ready to sample from."""

from typing import Any

from skylift.cli.flags import Parser, description, placeholder
from skylift.config import Config
from skylift.config.values import updated

MODEL_KEYS = ["max_length", "precision", "device", "seed", "model_config", "allow_pickle"]
_SAMPLING = ["rl.max_new_tokens", "rl.temperature", "rl.top_k", "rl.top_p", "rl.stop"]


def add_flags(parser: Parser) -> None:
    for key in _SAMPLING:
        name, many = key.removeprefix("rl.").replace("_", "-"), {"nargs": "+"} if key == "rl.stop" else {}
        flags = f"--{name}", f"--rl.{name}"
        parser.add_argument(*flags, dest=key, metavar=placeholder(key), help=description(key), **many)  # type: ignore[arg-type]


def opened(config: Config) -> tuple[Config, Any, Any]:
    """(the config, the model's source, how to read prompts for it)."""
    from skylift.training.inputs import open_model

    return open_model(updated(config, {"method": "grpo"}))


def started(config: Config, source: Any, stop_ids: list[int]) -> tuple[Any, Any]:
    """(the generator, how to sample)."""
    from skylift import devices
    from skylift.sampling.base import SamplingParams
    from skylift.training import whole

    device = devices.select(config.device)
    config = updated(config, {"precision": device.precision(config.precision)})
    return whole.generator(config, source, device), SamplingParams.of(config.rl, [*source.stop_ids(), *stop_ids])
