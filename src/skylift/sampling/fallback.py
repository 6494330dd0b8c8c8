"""Generation on transformers' own cache, one sample at a time, for models that cannot use sequence packing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from skylift.sampling import gumbel
from skylift.sampling.base import Completion, Request, SamplingParams
from skylift.sampling.prefill import PromptPacker


def generate(
    packer: PromptPacker, tokenizer: Any, requests: list[Request], sampling: SamplingParams, watch: Callable[..., None]
) -> list[list[Completion]]:
    decoder, model = packer.decoder, packer.decoder.model
    device = model.get_input_embeddings().weight.device

    def complete(request: Request, seed: int) -> Completion:
        completion, rng = Completion(), np.random.default_rng(seed)

        def draw(_: torch.Tensor | None, logits: torch.Tensor) -> torch.Tensor:
            """Draw a token with our sampler, and return one-hot logits so that the greedy search takes that token."""
            completion.add(*gumbel.draw(logits, sampling, [rng])[0], sampling, tokenizer)
            watch(completion)
            return torch.zeros_like(logits).index_fill_(1, torch.tensor(completion.tokens[-1:], device=device), 1.0)

        if decoder.media_encoders:
            _decode_with_media(packer, request, completion, draw)
            return completion
        ids = torch.tensor([request.prompt], device=device)
        model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=request.max_new,
            logits_processor=[draw],
            stopping_criteria=[lambda *_, **__: torch.tensor([completion.stopped], device=device)],
        )
        return completion

    # The model's own generation config may have penalties, which would change the logits before `draw` sees them.
    original, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        return [[complete(request, seed) for seed in request.seeds] for request in requests]
    finally:
        model.generation_config = original


def _decode_with_media(packer: PromptPacker, request: Request, completion: Completion, draw: Any) -> None:
    """Call the language model directly. transformers' `generate` would take a sampled placeholder for a lost image."""
    inputs, *_, (shift,) = packer.pack([request])
    while not completion.stopped and len(completion.tokens) < request.max_new:
        output = packer.decoder.body(**inputs, use_cache=True)
        draw(None, packer.decoder.head.logits(output[0][:, -1]))
        cache_name = "cache" if "cache" in output else "past_key_values"  # transformers has renamed the argument.
        position = len(request.prompt) + shift + len(completion.tokens) - 1
        ids, positions = (packer.device.put(torch.tensor([[x]])) for x in (completion.tokens[-1], position))
        inputs = {"input_ids": ids, "position_ids": positions, cache_name: output[cache_name]}
