"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "skipped", "note", "differs"]
    subject: str  # what was asked
    text: str
    cause: str = ""  # of a difference, in a few words
    fix: str = ""
