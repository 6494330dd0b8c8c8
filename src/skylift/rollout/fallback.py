"""Generation through transformers' own `generate`, one sample at a time, for families that carry state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from skylift.models import seams
from skylift.models.decoder import Decoder
from skylift.rollout import sampler
from skylift.rollout.base import Completion, Request, Sampling


def generate(
    decoder: Decoder, tokenizer: Any, requests: list[Request], sampling: Sampling, watch: Callable[[Completion], None]
) -> list[list[Completion]]:
    model = decoder.model
    device = model.get_input_embeddings().weight.device

    def one(request: Request, seed: int) -> Completion:
        completion, stream = Completion(), np.random.default_rng(seed)

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            """Our sampler decides, and a greedy search follows it."""
            completion.add(*sampler.draw(logits, sampling, [stream])[0], sampling, tokenizer)
            watch(completion)
            return torch.zeros_like(logits).index_fill_(1, torch.tensor(completion.tokens[-1:], device=device), 1.0)

        ids = torch.tensor([request.prompt], device=device)
        model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=request.max_new,
            logits_processor=[choose],
            stopping_criteria=[lambda *_, **__: torch.tensor([completion.stopped], device=device)],
        )
        return completion

    published, model.generation_config = model.generation_config, transformers.GenerationConfig()  # no penalties
    seams.use_own_attention(model)
    try:
        return [[one(request, seed) for seed in request.seeds] for request in requests]
    finally:
        model.generation_config = published
        if not decoder.obstacle:
            seams.use_forest_attention(model)
