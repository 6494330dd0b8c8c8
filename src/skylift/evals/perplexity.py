"""Perplexity of documents, each scored on its own, in windows that do not overlap."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from skylift.config import DataConfig
from skylift.config.eval_tasks import EvalTask
from skylift.data.readers import READERS, container, plain, read_rows
from skylift.errors import SkyliftError
from skylift.evals import layout, records
from skylift.evals.encoding import Encoder
from skylift.evals.eval_model import EvalModel
from skylift.evals.results import Answer, Figures, Results

_COLUMNS = ("text", "page")


class Perplexity:
    def __init__(self, wanted: EvalTask, encoder: Encoder, options: DataConfig) -> None:
        self.name, self.writes = wanted.name, False
        self._settings = {"task": wanted.name, "data": wanted.path, "limit": wanted.limit, "max_length": encoder.length}
        self._documents, opening, files = [], encoder.opening(), layout.files_of(wanted.path)
        alike = len({path.name for path in files}) < len(files)
        for path in files:
            found = list(islice((x for x in _documents(path, options) if "".join(x).strip()), wanted.limit))
            if not found:
                raise SkyliftError(f"{path} has no text. Copy it again, or remove it.")
            tokens = iter(encoder.encode([passage for passages in found for passage in passages], special=False))
            for index, passages in enumerate(found):
                about = {"subject": str(path) if alike else path.name, "index": index}
                windows = encoder.windows(opening, np.concatenate(list(islice(tokens, len(passages)))))
                self._documents.append((about | {"bytes": len("".join(passages).encode())}, windows))
        self.longest = max(span.size for _, windows in self._documents for span in windows)

    def take(self, examinee: EvalModel) -> Results:
        scores = iter(examinee.score(self.name, [span for _, windows in self._documents for span in windows]))
        answers = [
            about | {"tokens": [len(x.targets) for x in windows], "logprobs": [next(scores).logprob for _ in windows]}
            for about, windows in self._documents
        ]
        return Results.of(self._settings, answers, _figures)


def _documents(path: Path, options: DataConfig) -> Iterator[list[str]]:
    """Each as passages, since tokenizers slow down on long texts."""
    if READERS[container(path)] is not plain.read:
        yield from ([record.text(*_COLUMNS, blank=True)] for record in records.read(path, options, _COLUMNS))
        return
    passages: list[str] = []
    for row in read_rows(path, options):
        passages.append(row.value.text)
        if row.value.last:
            yield passages
            passages = []
    yield passages


def _figures(answers: list[Answer]) -> Figures:
    """The standard error takes each window for one draw."""
    tokens, logprobs = (np.concatenate([answer[name] for answer in answers]) for name in ("tokens", "logprobs"))
    count, loss = len(tokens), -logprobs.sum() / tokens.sum()
    with np.errstate(over="ignore", invalid="ignore"):
        perplexity = np.exp(loss)
        spread = np.sqrt(((logprobs + loss * tokens) ** 2).sum() * count / max(count - 1, 1)) / tokens.sum()
        error = float(perplexity * spread) if count > 1 else None
    bits = float(-logprobs.sum() / np.log(2) / sum(answer["bytes"] for answer in answers))
    return {"tokens": int(tokens.sum()), "perplexity": float(perplexity), "stderr": error, "bits_per_byte": bits}
