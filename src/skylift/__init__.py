"""Skylift trains language, multimodal and diffusion models. The names below are its whole Python surface."""

from pathlib import Path

from skylift.config import (
    CheckpointConfig,
    Config,
    DataConfig,
    DiffusionConfig,
    DpoConfig,
    LoraConfig,
    MediaConfig,
    MemoryConfig,
    MoeConfig,
    MtpConfig,
    OptimConfig,
    ParallelConfig,
    QuantConfig,
    RlConfig,
)
from skylift.errors import SkyliftError

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "DiffusionConfig",
    "DpoConfig",
    "LoraConfig",
    "MediaConfig",
    "MemoryConfig",
    "MoeConfig",
    "MtpConfig",
    "OptimConfig",
    "ParallelConfig",
    "QuantConfig",
    "RlConfig",
    "SkyliftError",
    "train",
]


def train(config: Config) -> Path:
    """Run or resume the job that `config` describes, and return the folder of the trained model."""
    from functools import partial

    from skylift.config.rules import checked
    from skylift.distributed import env, launch
    from skylift.training import start

    config, here = checked(config), env.current()
    if count := launch.processes(here, config.nproc, config.parallel):
        devices_per_rank = 1 + (config.rl.engine == "process")
        launch.run(partial(start, config), here, count, config.parallel, config.device, devices_per_rank)
        return Path(config.output).expanduser().absolute() / "model"
    return start(config)
