"""The loss and token accuracy on the answers of a chat file, which is read and masked as it is for training."""

from typing import Any

import numpy as np

from skylift.config.eval_tasks import EvalTask
from skylift.data.dataset import open_entries
from skylift.data.loader import report
from skylift.data.read_options import ReadOptions
from skylift.errors import SkyliftError
from skylift.evals.eval_model import EvalModel, Span
from skylift.evals.results import Answer, Metrics, Results
from skylift.types import Sequence


class ChatLoss:
    def __init__(self, spec: EvalTask, reading: ReadOptions) -> None:
        self.name, self.generates = spec.name, False
        self._settings = {"task": spec.name, "data": spec.path, "limit": spec.limit, "max_length": reading.max_length}
        (parts,) = open_entries([spec.path], reading, training=False)
        report(parts)
        self._samples: list[tuple[dict[str, Any], list[Span]]] = []
        for part in parts:
            if part.kind == "documents":
                raise SkyliftError(f"{part.name} holds plain text, and no chats. Use --task perplexity.")
            if part.manifest.get("media"):
                raise SkyliftError(f"{part.name} has media, and --task chat scores text. Give it to --eval-data.")
            if not len(part.samples) or part.kind == "prompts":
                raise SkyliftError(f"{part.name} has no answer within --max-length {reading.max_length} to score.")
            for index in range(len(part.samples))[: spec.limit]:
                spans = [span for sequence in part.samples[index] for span in _answers(sequence)]
                self._samples.append(({"subject": part.name, "index": index}, spans))
        self.longest = max(span.size for _, spans in self._samples for span in spans)

    def evaluate(self, model: EvalModel) -> Results:
        scores, answers = iter(model.score(self.name, [x for _, spans in self._samples for x in spans])), []
        for ids, spans in self._samples:
            own = [next(scores) for _ in spans]
            counts = {"tokens": sum(len(x.targets) for x in spans), "correct_tokens": sum(x.correct or 0 for x in own)}
            answers.append(ids | counts | {"logprob": sum(x.logprob for x in own)})
        return Results.of(self._settings, answers, _metrics)


def _answers(sequence: Sequence) -> list[Span]:
    """A span for each run of supervised tokens. Prefix sharing computes their common history once."""
    return [Span(sequence.tokens[: x.start], sequence.tokens[x.start : x.stop]) for x in sequence.answer_spans()]


def _metrics(answers: list[Answer]) -> Metrics:
    """Means over tokens. The standard error of the loss treats each chat as one independent sample."""
    tokens, logprobs, correct = (np.array([x[k] for x in answers]) for k in ("tokens", "logprob", "correct_tokens"))
    count, total = len(answers), int(tokens.sum())
    loss = -logprobs.sum() / total
    error = float(np.sqrt(((logprobs + loss * tokens) ** 2).sum() * count / (count - 1)) / total) if count > 1 else None
    accuracy = float(correct.sum() / total)
    return {"chats": count, "tokens": total, "loss": float(loss), "stderr": error, "token_accuracy": accuracy}
