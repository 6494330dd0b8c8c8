"""Sampling with the Gumbel-max trick, each row from its own random generator.

The trick is applied twice: to choose a block of the vocabulary, and then a token in that block. That takes only
2 sqrt(V) random numbers. Unlike a cumulative sum, it is hardly affected by rounding that depends on the batch.
"""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch

from skylift.sampling.base import Completion, SamplingParams

_TOP_P_CANDIDATES = 512  # The nucleus nearly always lies among this many tokens, which saves a full sort.


def extend(
    completions: list[Completion], logits: torch.Tensor, sampling: SamplingParams, rngs: list[Any], tokenizer: Any
) -> None:
    """Add a token to each completion, drawn from its row of `logits`."""
    if sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty:
        logits = logits.float() + _offsets(completions, logits.shape[1], sampling).to(logits.device)
    if sampling.top_logprobs:
        logprobs = (logits.float() / (sampling.temperature or 1.0)).log_softmax(dim=-1)
        values, tokens = (x.tolist() for x in logprobs.topk(sampling.top_logprobs))
        for completion, own_tokens, own_values in zip(completions, tokens, values, strict=True):
            completion.top_logprobs.append(list(zip(own_tokens, own_values, strict=True)))
    for completion, drawn in zip(completions, draw(logits, sampling, rngs), strict=True):
        completion.add(*drawn, sampling, tokenizer)


def _offsets(completions: list[Completion], vocabulary: int, sampling: SamplingParams) -> torch.Tensor:
    offsets = np.zeros((len(completions), vocabulary), np.float32)
    for token, bias in sampling.logit_bias:
        offsets[:, token] = bias
    for row, completion in zip(offsets, completions, strict=True):
        for token, count in Counter(completion.tokens).items():
            row[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    return torch.from_numpy(offsets)


def draw(logits: torch.Tensor, sampling: SamplingParams, rngs: list[np.random.Generator]) -> list[tuple[int, float]]:
    """Return a token and its log-probability for each row of `logits`, which is [samples, vocabulary]."""
    vocabulary, side = logits.shape[1], math.isqrt(logits.shape[1] - 1) + 1
    padded = logits.new_empty(len(logits), side * side, dtype=torch.float32)
    padded[:, :vocabulary], padded[:, vocabulary:] = logits, -torch.inf
    probs = (padded if sampling.temperature in (0, 1) else padded.div_(sampling.temperature)).softmax(dim=-1)
    if sampling.temperature:
        noise = torch.from_numpy(np.stack([rng.gumbel(size=(2, side)) for rng in rngs])).float()
        noise = noise.to(logits.device, non_blocking=True)
        blocks = _top_k_top_p(probs, sampling).unflatten(1, (side, side))
        block = (blocks.sum(dim=2).log() + noise[:, 0]).argmax(dim=1)
        within = blocks[torch.arange(len(block), device=block.device), block]
        tokens = (block * side + (within.log() + noise[:, 1]).argmax(dim=1)).clamp(max=vocabulary - 1)
    else:
        tokens = logits.argmax(dim=1)
    # One copy to the host, and so one wait. fp32 holds any token id exactly.
    drawn = torch.stack([tokens.float(), probs.gather(1, tokens[:, None])[:, 0].log()], dim=1).tolist()
    return [(int(token), logprob) for token, logprob in drawn]


def _top_k_top_p(probs: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
    """Zero the probabilities outside the top k, and then outside the top p of the rest, as transformers and vLLM do."""
    if not sampling.top_k and sampling.top_p == 1:
        return probs
    top = probs.topk(min(sampling.top_k or _TOP_P_CANDIDATES, probs.shape[1])).values
    if not sampling.top_k and (top.sum(dim=1) < sampling.top_p).any():
        top = probs.sort(descending=True).values
    mass = sampling.top_p * (top.sum(dim=1, keepdim=True) if sampling.top_k else 1.0)
    last = (top.cumsum(dim=1) < mass).sum(dim=1, keepdim=True).clamp(max=top.shape[1] - 1)
    return probs * (probs >= (top[:, -1:] if sampling.top_p == 1 else top.gather(1, last)))
