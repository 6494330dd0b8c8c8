"""What `skylift inspect` prints: samples as the model will see them."""

import json
from itertools import pairwise
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from skylift.console import printable
from skylift.data.dataset import TokenizedData
from skylift.data.views import RowDataset
from skylift.types import Sequence

_OPEN, _CLOSE = "⟦", "⟧"  # so that the marks survive a pipe, which takes no colour
_LONGEST_RUN = 1200  # characters shown of one supervised or unsupervised span
_BAR_WIDTH = 40


def print_report(parts: list[TokenizedData], tokenizer: Any, count: int) -> None:
    console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
    for part in parts:
        console.print(printable(part.summary()), style="bold")
        for note in part.warnings():
            console.print(printable(f"warning: {note}"), style="yellow")
        console.print("\nTokens per row:")
        bins = histogram(part.lengths)
        for low, high, rows in bins:
            bar = "#" * -(-_BAR_WIDTH * rows // max(each for _, _, each in bins))
            console.print(f"{low:>10,} to {high:<10,}{rows:>10,}  {bar}")
        for index in range(min(count, len(part.samples))):
            sample = part.samples[index]
            for number, sequence in enumerate(sample):
                which = f", {_role(part, number, len(sample))}" if len(sample) > 1 else ""
                labels = f", labels {[int(label) for label in sequence.labels]}" if sequence.labels else ""
                sizes = f"{len(sequence):,} tokens, {sequence.mask.sum():,} {_OPEN}supervised{_CLOSE}"
                console.print(f"\nSample {index + 1}{which}: {sizes}{labels}", style="bold")
                console.print(_highlighted(sequence, tokenizer))
            if "truth" in (extra := _extra(part, index)):
                console.print(printable(f"Ground truth: {extra['truth']}"))
        console.print()


def print_json(parts: list[TokenizedData], _: Any, count: int) -> None:
    """Print one line of JSON for each part."""
    for part in parts:
        samples = []
        for index in range(min(count, len(part.samples))):
            sequences = [{"ids": x.tokens.tolist(), "mask": x.mask.astype(int).tolist()} for x in part.samples[index]]
            samples.append({"sequences": sequences} | {k: v for k, v in _extra(part, index).items() if k != "closed"})
        counts = {name: part.manifest.get(name) for name in ("schema", "kind", "rows", "empty", "duplicates", "bad")}
        cut = part.samples.num_truncated if isinstance(part.samples, RowDataset) else 0
        counts |= {"cut": cut, "unused": part.manifest.get("unused", {}), "warnings": part.warnings()}
        print(json.dumps({**counts, "histogram": histogram(part.lengths), "samples": samples}))


def histogram(lengths: np.ndarray) -> list[tuple[int, int, int]]:
    """(shortest, longest, rows) for each bin. The bins double in width."""
    counts = np.bincount(np.ceil(np.log2(np.maximum(lengths, 1))).astype(int))
    first = int(np.flatnonzero(counts)[0]) if counts.any() else 0
    return [(2**power // 2 + 1, 2**power, int(counts[power])) for power in range(first, len(counts))]


def _extra(part: TokenizedData, index: int) -> dict[str, Any]:
    return part.samples.extra(index) if isinstance(part.samples, RowDataset) else {}


def _role(part: TokenizedData, number: int, total: int) -> str:
    if part.kind == "pairs":
        return ("chosen", "rejected")[number]
    return f"{'document' if part.kind == 'documents' else 'sequence'} {number + 1} of {total}"


def _highlighted(sequence: Sequence, tokenizer: Any) -> Text:
    text = Text()
    edges = [0, *(np.flatnonzero(np.diff(sequence.mask)) + 1), len(sequence)]
    for start, end in pairwise(edges):
        run = printable(tokenizer.decode(sequence.tokens[start:end].tolist(), clean_up_tokenization_spaces=False))
        if (hidden := len(run) - _LONGEST_RUN) > 100:
            run = f"{run[: _LONGEST_RUN // 2]} [... {hidden:,} more characters ...] {run[-_LONGEST_RUN // 2 :]}"
        text.append(*((f"{_OPEN}{run}{_CLOSE}", "bold green") if sequence.mask[start] else (run, "dim")))
    return text
