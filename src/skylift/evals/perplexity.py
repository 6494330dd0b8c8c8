"""Perplexity of documents, each scored on its own, in windows that do not overlap."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from skylift.config import DataConfig
from skylift.config.eval_tasks import EvalTask
from skylift.data.readers import READERS, file_format, plain, read_rows
from skylift.errors import SkyliftError
from skylift.evals import records, splits
from skylift.evals.encoding import Encoder
from skylift.evals.eval_model import EvalModel
from skylift.evals.results import Answer, Metrics, Results

_COLUMNS = ("text", "page")


class Perplexity:
    def __init__(self, spec: EvalTask, encoder: Encoder, options: DataConfig) -> None:
        self.name, self.generates = spec.name, False
        self._settings = {"task": spec.name, "data": spec.path, "limit": spec.limit, "max_length": encoder.length}
        self._documents, start, files = [], encoder.start_tokens(), splits.local_files(spec.path)
        names_clash = len({path.name for path in files}) < len(files)
        for path in files:
            found = list(islice((x for x in _read_documents(path, options) if "".join(x).strip()), spec.limit))
            if not found:
                raise SkyliftError(f"{path} has no text. Copy it again, or remove it.")
            tokens = iter(encoder.encode([passage for passages in found for passage in passages], special=False))
            for index, passages in enumerate(found):
                ids = {"subject": str(path) if names_clash else path.name, "index": index}
                windows = encoder.windows(start, np.concatenate(list(islice(tokens, len(passages)))))
                self._documents.append((ids | {"bytes": len("".join(passages).encode())}, windows))
        self.longest = max(span.size for _, windows in self._documents for span in windows)

    def evaluate(self, model: EvalModel) -> Results:
        scores = iter(model.score(self.name, [span for _, windows in self._documents for span in windows]))
        answers = [
            ids | {"tokens": [len(x.targets) for x in windows], "logprobs": [next(scores).logprob for _ in windows]}
            for ids, windows in self._documents
        ]
        return Results.of(self._settings, answers, _metrics)


def _read_documents(path: Path, options: DataConfig) -> Iterator[list[str]]:
    """Yield each document as a list of passages, because tokenizers slow down on long texts."""
    if READERS[file_format(path)] is not plain.read:
        yield from ([record.text(*_COLUMNS, blank=True)] for record in records.read(path, options, _COLUMNS))
        return
    passages: list[str] = []
    for row in read_rows(path, options):
        passages.append(row.value.text)
        if row.value.last:
            yield passages
            passages = []
    yield passages


def _metrics(answers: list[Answer]) -> Metrics:
    """The standard error treats each window as one independent sample."""
    tokens, logprobs = (np.concatenate([answer[name] for answer in answers]) for name in ("tokens", "logprobs"))
    count, loss = len(tokens), -logprobs.sum() / tokens.sum()
    with np.errstate(over="ignore", invalid="ignore"):
        perplexity = np.exp(loss)
        loss_error = np.sqrt(((logprobs + loss * tokens) ** 2).sum() * count / max(count - 1, 1)) / tokens.sum()
        error = float(perplexity * loss_error) if count > 1 else None
    bits = float(-logprobs.sum() / np.log(2) / sum(answer["bytes"] for answer in answers))
    return {"tokens": int(tokens.sum()), "perplexity": float(perplexity), "stderr": error, "bits_per_byte": bits}
