"""The options that can be worked out only from the data: the samples in a pack, and the steps in an epoch."""

import math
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
    options, share = dict(translation.options), translation.warmup_share
    if share and options.get("steps"):
        options["optim.warmup"], share = math.ceil(share * options["steps"]), 0
    if not (translation.packed or share or translation.row_limit):
        return replace(translation, options=options)
    if not (running or _is_here(options)):
        for wanted, sentence in (
            (
                translation.packed,
                "batch_size counted packs, and counts samples here. Multiply it by the samples in a pack.",
            ),
            (
                share,
                f"The data cannot be counted here, so set optim.warmup to {share:.0%} of the steps.",
            ),
            (
                translation.row_limit,
                f"Every row is trained on, not only the first {translation.row_limit} of each data set.",
            ),
        ):
            if wanted:
                flags.note(sentence)
        return replace(translation, options=options)
    with muted(True):  # training says it all again
        config = build(flatten(options))
        _, reading = open_model(config, recipes.pick(config).VIEW)
        parts = [part for entry in open_entries(config.data.files, reading) for part in entry]
    if translation.row_limit and any(part.manifest["rows"] > translation.row_limit for part in parts):
        flags.refuse("max-samples", "a data set has more rows than that, and is read whole. Cut the file")
    if translation.packed and (each := _in_a_pack(parts, reading.max_length)) >= 1.5:  # or they are packs already
        options["batch_size"] = round(config.batch_size * each)
        flags.note(
            f"A step of {config.batch_size} packs is taken as {options['batch_size']} samples, their mean number."
        )
    if share:
        samples = sum(len(part.samples) for part in parts) * (config.epochs or 1)
        options["optim.warmup"] = math.ceil(share * math.ceil(samples / options["batch_size"]))
    return replace(translation, options=options)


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
