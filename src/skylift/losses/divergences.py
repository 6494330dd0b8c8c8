"""Divergences between a student's and a teacher's next-token distributions. Normalise them by "tokens"."""

import math
from typing import Literal

import torch
from torch import Tensor

from skylift.engine.outputs import ModelOutput

Divergence = Literal["forward", "reverse", "jsd"]
_NEGLIGIBLE = -60.0  # Below this log-probability come denormal numbers, which are slow on a CPU.
_LEAST_MASS = 1e-7  # 1 minus a sum of probabilities is rounding below this


def distillation(out: ModelOutput, *, divergence: Divergence = "forward", beta: float = 0.5) -> Tensor:
    """Over the whole vocabulary, for a step that is given a `teacher`.

    "forward" is KL(teacher || student), and "reverse" KL(student || teacher). "jsd" is GKD's (arXiv:2306.13649):
    beta KL(teacher || m) + (1 - beta) KL(student || m), where m = beta teacher + (1 - beta) student.
    """
    return out.total_over_logits(lambda x, y: _divergence(x.log_softmax(-1), y.log_softmax(-1), divergence, beta))


def top_k_distillation(out: ModelOutput, *, divergence: Divergence = "forward", beta: float = 0.5) -> Tensor:
    """Over k + 1 outcomes: the inputs `teacher_tokens` with their `teacher_logprobs`, both [tokens, k], and the rest.

    That is a lower bound on the whole divergence, and reaches it as k grows. A token of -1 is padding.
    """
    tokens = out.inputs["teacher_tokens"]
    both = out.logprobs_of(tokens.clamp(min=0)), out.inputs["teacher_logprobs"]
    student, teacher = (x.where(tokens >= 0, _NEGLIGIBLE) for x in both)
    return _divergence(_with_rest(student), _with_rest(teacher), divergence, beta).sum()


def aligned_distillation(out: ModelOutput, *, divergence: Divergence = "forward", beta: float = 0.5) -> Tensor:
    """For a teacher with another tokenizer, as in ALM (arXiv:2503.20083). It has two outcomes: a piece of text, or not.

    A piece is a run of tokens at whose ends both tokenizers cut. The input `starts_piece` is 1 at each one's first
    token. There, `teacher_logprobs` has the teacher's log-probability of the piece, or NaN if it has none.
    """
    starts, teacher = out.inputs["starts_piece"], out.inputs["teacher_logprobs"]
    pieces = starts.long().cumsum(0) - 1
    student = torch.zeros_like(out.logprobs).index_add(0, pieces, out.logprobs)[pieces]
    counts = (starts > 0) & ~teacher.isnan()
    student, teacher = (_with_rest(x.where(counts, -1.0)[:, None]) for x in (student, teacher))
    return _divergence(student, teacher, divergence, beta).where(counts, 0.0).sum()


def _with_rest(logprobs: Tensor) -> Tensor:
    rest = -torch.expm1(logprobs.logsumexp(dim=-1, keepdim=True))
    return torch.cat([logprobs, rest.clamp(min=_LEAST_MASS).log()], dim=-1)


def _divergence(student: Tensor, teacher: Tensor, name: Divergence, beta: float) -> Tensor:
    """From log-probabilities [rows, outcomes] to [rows]."""
    if name == "jsd":
        mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
        return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)
    return _kl(teacher, student) if name == "forward" else _kl(student, teacher)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.clamp(min=_NEGLIGIBLE).exp() * (first - second)).sum(dim=-1)
