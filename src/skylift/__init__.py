"""Skylift trains language models. The names below are its whole Python surface."""

from pathlib import Path

from skylift.config import CheckpointConfig, Config, DataConfig, DpoConfig, LoraConfig, MoeConfig, OptimConfig
from skylift.errors import SkyliftError

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "DpoConfig",
    "LoraConfig",
    "MoeConfig",
    "OptimConfig",
    "SkyliftError",
    "train",
]


def train(config: Config) -> Path:
    """Run or resume the job that `config` describes, and return the folder of the trained model."""
    from skylift.training.loop import run  # imports torch, which `skylift --help` must not wait for

    return run(config)
