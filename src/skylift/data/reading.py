"""All that decides which samples a file gives."""

from dataclasses import dataclass, replace
from typing import Any

from skylift.config import DataConfig
from skylift.data.media.processor import Processor
from skylift.types import View


@dataclass(frozen=True)
class ReadOptions:
    tokenizer: Any
    options: DataConfig
    view: View
    max_length: int
    vocabulary: int
    pad_id: int | None
    tools: list[Any] | None = None  # for RL, and then every row is read as a prompt
    processor: Processor | None = None  # if the model takes media

    def of_whole_rows(self) -> "ReadOptions":
        """For no method in particular: both answers of a pair, and answers labelled no as well."""
        return replace(self, view="all", tools=None)
