"""The options that decide which samples a row gives."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from skylift.config import DataConfig
from skylift.data.media.processor import Processor
from skylift.errors import SkyliftError
from skylift.types import View


@dataclass(frozen=True)
class ReadOptions:
    tokenizer: Any
    options: DataConfig
    view: View
    max_length: int
    vocabulary: int  # the number of tokens that the model has embeddings for
    pad_id: int | None
    tools: list[Any] | None = None  # the schemas of RL's tools, which the prompts view offers in every prompt
    processor: Processor | None = None  # if the model takes media
    raw_rows: bool = False  # in the prompts view: keep each row as it is, for an agent or an environment
    keeps_chats: bool = False  # keep each chat's messages as metadata, for a teacher with a template of its own

    @property
    def prompt_tools(self) -> list[Any] | None:
        """The tools to offer if rows are read as prompts, and otherwise None."""
        return (self.tools or []) if self.view == "prompts" else None

    @property
    def imitates(self) -> bool:
        return self.view == "supervised"

    def check_vocabulary(self, name: str, tokens: np.ndarray, media_kinds: Collection[str]) -> None:
        """Fail if the model has no embedding for one of `tokens`. A placeholder for media needs none."""
        beyond = set(np.unique(tokens[tokens >= self.vocabulary]).tolist())
        if beyond.difference(map(self.processor.placeholder, media_kinds) if self.processor else ()):
            raise SkyliftError(
                f"{name} uses tokens beyond the {self.vocabulary} that the model has embeddings for. "
                "Use the model's own tokenizer, or resize its embeddings first."
            )
