"""What a MindSpeed command comes to."""

from dataclasses import dataclass, field
from typing import Any

from skylift.errors import SkyliftError
from skylift.mindspeed.flags import Flags


@dataclass(frozen=True)
class Setting:
    """Where the flags are read."""

    entry: str
    processes: int | None = None  # on all machines
    running: bool = False  # if not, the files that they name may be on another machine


@dataclass(frozen=True)
class Translation:
    command: str  # of Skylift
    options: dict[str, Any]  # by dotted name
    arguments: tuple[str, ...] = ()  # the command's flags that are not options
    model_type: str | None = None
    described_by: str | None = None  # the config and tokenizer of a Megatron checkpoint
    resumes: bool = False  # whether it goes on at that checkpoint's step
    packed: bool = False  # whether batch_size counts packs of max_length tokens
    warmup_share: float = 0.0  # of the steps
    row_limit: int | None = None  # of each source


@dataclass(frozen=True)
class TranslationResult:
    flags: Flags
    jobs: list[Translation] = field(default_factory=list)

    def check(self) -> None:
        if refused := [
            f"{fate.flag}: {fate.reason.rstrip('.')}" for fate in self.flags.fates() if fate.verdict == "refused"
        ]:
            many = "these flags" if refused[1:] else "this flag"
            raise SkyliftError(
                f"Skylift cannot follow {many}, and the result would differ. Change or remove:\n  "
                + "\n  ".join(refused)
            )
