"""The Skylift command that a MindSpeed command translates to."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Rows:
    """Data in a layout of MindSpeed-MM, which `skylift mindspeed rows` rewrites before it is trained on."""

    layout: Literal["chats", "pictures"]
    sources: tuple[str, ...]
    media: str = ""  # the folder in which relative paths of media start
    columns: dict[str, str] = field(default_factory=dict)  # as `data.columns`
    prompt: str = ""  # of every picture, in place of its caption

    @property
    def file_name(self) -> str:
        return f"{Path(self.sources[0]).stem or 'data'}.rows.jsonl"

    def arguments(self) -> list[str]:
        words = [self.layout, *self.sources, *(["--media", self.media] if self.media else [])]
        words += ["--columns", *(f"{ours}={own}" for ours, own in self.columns.items())] if self.columns else []
        return words + (["--prompt", self.prompt] if self.prompt else [])


@dataclass(frozen=True)
class Translation:
    command: str  # a Skylift command, such as "train"
    options: dict[str, Any]  # fields of Config, by dotted name
    arguments: tuple[str, ...] = ()  # the command's flags that are not fields of Config
    model_type: str | None = None
    config_folder: str | None = None  # holds the config and tokenizer, if the model is a Megatron checkpoint
    resumes: bool = False  # whether training goes on at that checkpoint's step
    packed: bool = False  # whether batch_size counts packed sequences of max_length tokens, and not samples
    rows: dict[str, Rows] = field(default_factory=dict)  # by the option that names the rewritten file
