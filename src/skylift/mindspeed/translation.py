"""The Skylift command that a MindSpeed command translates to."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Translation:
    command: str  # a Skylift command, such as "train"
    options: dict[str, Any]  # fields of Config, by dotted name
    arguments: tuple[str, ...] = ()  # the command's flags that are not fields of Config
    model_type: str | None = None
    config_folder: str | None = None  # holds the config and tokenizer, if the model is a Megatron checkpoint
    resumes: bool = False  # whether training goes on at that checkpoint's step
    packed: bool = False  # whether batch_size counts packed sequences of max_length tokens, and not samples
    warmup_share: float = 0.0  # the warm-up as a fraction of the steps
    row_limit: int | None = None  # the most rows to take from each data source
