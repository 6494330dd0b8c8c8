"""Generation through transformers' own `generate`, one sample at a time, for families that carry state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from skylift.models import hf_compat
from skylift.sampling import gumbel
from skylift.sampling.base import Completion, Request, SamplingParams
from skylift.sampling.prompts import Prompts


def generate(
    prompts: Prompts,
    tokenizer: Any,
    requests: list[Request],
    sampling: SamplingParams,
    watch: Callable[[Completion], None],
) -> list[list[Completion]]:
    decoder, model = prompts.decoder, prompts.decoder.model
    device = model.get_input_embeddings().weight.device

    def one(request: Request, seed: int) -> Completion:
        completion, stream = Completion(), np.random.default_rng(seed)

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            """Our sampler decides, and a greedy search follows it."""
            completion.add(*gumbel.draw(logits, sampling, [stream])[0], sampling, tokenizer)
            watch(completion)
            return torch.zeros_like(logits).index_fill_(1, torch.tensor(completion.tokens[-1:], device=device), 1.0)

        if decoder.towers:
            _by_hand(prompts, request, completion, choose)
            return completion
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
    hf_compat.use_own_attention(model)
    try:
        return [[one(request, seed) for seed in request.seeds] for request in requests]
    finally:
        model.generation_config = published
        if not decoder.no_packing_reason:
            hf_compat.use_forest_attention(model)


def _by_hand(prompts: Prompts, request: Request, completion: Completion, choose: Callable[..., Any]) -> None:
    """On the language model's own cache. `generate` would take a sampled placeholder for a medium that is missing."""
    laid = prompts.lay([request])
    inputs, device = laid.inputs, prompts.device
    while not completion.stopped and len(completion.tokens) < request.max_new:
        output = prompts.decoder.body(**inputs, use_cache=True)
        choose(None, prompts.decoder.head.logits(output[0][:, -1]))
        position = len(request.prompt) + laid.shifts[0] + len(completion.tokens) - 1
        inputs = {name: output[name] for name in ("cache", "past_key_values") if name in output}
        inputs["input_ids"], inputs["position_ids"] = (
            device.put(torch.tensor([[x]])) for x in (completion.tokens[-1], position)
        )
