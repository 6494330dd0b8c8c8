"""The one option that can be worked out only from the data: how many samples a step of packs holds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from skylift import recipes
from skylift.config.values import build, flatten
from skylift.console import muted
from skylift.data.dataset import TokenizedData, open_entries
from skylift.engine.resolve import open_model
from skylift.mindspeed.flags import Flags
from skylift.mindspeed.translation import Translation


def resolve_from_data(translation: Translation, flags: Flags, running: bool) -> Translation:
    if not translation.packed:
        return translation
    if not (running or _is_here(translation.options)):
        flags.note("batch_size counted packs, and counts samples here. Multiply it by the samples in a pack.")
        return translation
    with muted(True):  # training says it all again
        config = build(flatten(translation.options))
        _, reading = open_model(config, recipes.pick(config).VIEW)
        parts = [part for entry in open_entries(config.data.files, reading) for part in entry]
    if (each := _in_a_pack(parts, reading.max_length)) < 1.5:  # they are packs already
        return translation
    samples = round(config.batch_size * each)
    flags.note(f"A step of {config.batch_size} packs is taken as {samples} samples, their mean number.")
    return replace(translation, options=translation.options | {"batch_size": samples})


def _is_here(options: dict[str, Any]) -> bool:
    paths = [Path(options.get("model", ""), "config.json"), *options.get("data.files", ())]
    return len(paths) > 1 and all(Path(path).expanduser().exists() for path in paths)


def _in_a_pack(parts: list[TokenizedData], length: int) -> float:
    lengths = np.minimum(np.concatenate(list(map(_row_lengths, parts))), length)
    return max(1.0, float(length / lengths.mean()) - 0.5)  # the sample that does not fit leaves half its length empty


def _row_lengths(part: TokenizedData) -> np.ndarray:
    """A row that MindSpeed prepared may hold several chats."""
    if not part.manifest["schema"].startswith("MindSpeed"):
        return part.lengths
    some = np.linspace(0, len(part.samples) - 1, min(len(part.samples), 1024), dtype=int)
    return np.resize([sum(len(chat.tokens) for chat in part.samples[index]) for index in some], len(part.lengths))
