"""Skylift trains language, multimodal and diffusion models. The names in `__all__` are its public Python API.

    model = skylift.train(skylift.Config(model=MODEL, data="chats.jsonl", output="out"))  # as `skylift train`
    trainer = skylift.Trainer.from_pretrained(MODEL)  # for your own loop: forward_backward, optim_step, sample

The guide is docs/python.md, and the reference is docs/api.md.

Names that need torch are imported at first use, so that the command line and the reward workers start quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from skylift.config import (
    CheckpointConfig,
    Config,
    DataConfig,
    DiffusionConfig,
    DistillConfig,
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
from skylift.errors import Interrupted, SkyliftError

if TYPE_CHECKING:
    from skylift import losses
    from skylift.data.loader import DataLoader
    from skylift.diffusion.samples import DiffusionOutput, DiffusionSample, Drawing
    from skylift.diffusion.trainer import DiffusionTrainer
    from skylift.dispatch import train
    from skylift.distill.teacher import Teacher
    from skylift.engine.base import LossFunction
    from skylift.engine.optimizer_step import Metrics
    from skylift.engine.outputs import ModelOutput
    from skylift.monitoring.trackers import MLflowCallback, SwanLabCallback, WandbCallback
    from skylift.rl import advantages
    from skylift.rl.episode import Episode, Rollout
    from skylift.rl.rollout_queue import RolloutQueue, greedy_validation, rollout_metrics
    from skylift.rl.sampler import Sampler
    from skylift.run import Callback, Run
    from skylift.trainer import Trainer, load_data
    from skylift.types import Sample, Sequence

# fmt: off
__all__ = [
    "Callback", "CheckpointConfig", "Config", "DataConfig", "DataLoader", "DiffusionConfig", "DiffusionOutput",
    "DiffusionSample", "DiffusionTrainer", "DistillConfig", "DpoConfig", "Drawing", "Episode", "Interrupted",
    "LoraConfig", "LossFunction", "MLflowCallback", "MediaConfig", "MemoryConfig", "Metrics", "ModelOutput",
    "MoeConfig", "MtpConfig", "OptimConfig", "ParallelConfig", "QuantConfig", "RlConfig", "Rollout", "RolloutQueue",
    "Run", "Sample", "Sampler", "Sequence", "SkyliftError", "SwanLabCallback", "Teacher", "Trainer", "WandbCallback",
    "advantages", "greedy_validation", "load_data", "losses", "rollout_metrics", "train",
]
# fmt: on
_SUBMODULES = {"losses": "losses", "advantages": "rl.advantages"}
_DEFINED_IN = {
    "data.loader": ["DataLoader"],
    "diffusion.samples": ["DiffusionOutput", "DiffusionSample", "Drawing"],
    "diffusion.trainer": ["DiffusionTrainer"],
    "dispatch": ["train"],
    "distill.teacher": ["Teacher"],
    "engine.base": ["LossFunction"],
    "engine.optimizer_step": ["Metrics"],
    "engine.outputs": ["ModelOutput"],
    "monitoring.trackers": ["MLflowCallback", "SwanLabCallback", "WandbCallback"],
    "rl.episode": ["Episode", "Rollout"],
    "rl.rollout_queue": ["RolloutQueue", "greedy_validation", "rollout_metrics"],
    "rl.sampler": ["Sampler"],
    "run": ["Callback", "Run"],
    "trainer": ["Trainer", "load_data"],
    "types": ["Sample", "Sequence"],
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"skylift.{_SUBMODULES[name]}")
        for module, names in _DEFINED_IN.items():
            if name in names:
                return getattr(importlib.import_module(f"skylift.{module}"), name)
        raise AttributeError(f"module 'skylift' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
