"""Drawing tokens, each row from its own stream of random numbers.

A token is the largest of log-probability plus Gumbel noise: first among blocks of the vocabulary, then within the
block. That takes 2 sqrt(V) random numbers, and unlike a cumulative sum it is not swayed by a batch's rounding.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

from skylift.sampling.base import SamplingParams

_LIKELIEST = 512  # top-p nearly always ends among these, which saves sorting the rest


def draw(logits: torch.Tensor, sampling: SamplingParams, streams: list[np.random.Generator]) -> list[tuple[int, float]]:
    """(token, its log-probability) for each row."""
    logprobs = (logits.float() / (sampling.temperature or 1.0)).log_softmax(dim=-1)
    if sampling.temperature:
        side = math.isqrt(logits.shape[1] - 1) + 1
        noise = torch.from_numpy(np.stack([stream.gumbel(size=(2, side)) for stream in streams])).float()
        noise = noise.to(logits.device, non_blocking=True)
        blocks = F.pad(_kept(logprobs.exp(), sampling), (0, side * side - logits.shape[1])).unflatten(1, (side, side))
        block = (blocks.sum(dim=2).log() + noise[:, 0]).argmax(dim=1)
        within = blocks[torch.arange(len(block), device=block.device), block]
        tokens = (block * side + (within.log() + noise[:, 1]).argmax(dim=1)).clamp(max=logits.shape[1] - 1)
    else:
        tokens = logprobs.argmax(dim=1)
    return list(zip(tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist(), strict=True))


def _kept(chances: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
    """Top-k, and then top-p of what that leaves, as transformers and vLLM have it."""
    if not sampling.top_k and sampling.top_p == 1:
        return chances
    top = chances.topk(min(sampling.top_k or _LIKELIEST, chances.shape[1])).values
    if not sampling.top_k and (top.sum(dim=1) < sampling.top_p).any():
        top = chances.sort(descending=True).values
    wanted = sampling.top_p * (top.sum(dim=1, keepdim=True) if sampling.top_k else 1.0)
    last = (top.cumsum(dim=1) < wanted).sum(dim=1, keepdim=True).clamp(max=top.shape[1] - 1)
    return chances * (chances >= (top[:, -1:] if sampling.top_p == 1 else top.gather(1, last)))
