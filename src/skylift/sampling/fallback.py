"""Generation on transformers' own cache, one sample at a time, for models that cannot use sequence packing."""

from collections import deque
from typing import Any

import numpy as np
import torch
import transformers

from skylift.sampling import gumbel
from skylift.sampling.base import Completion, Job, Request
from skylift.sampling.prefill import PromptPacker
from skylift.sampling.prompt_logprobs import score_prompt


class SerialEngine:
    """An `Engine` whose step is one whole job."""

    def __init__(self, packer: PromptPacker, tokenizer: Any) -> None:
        self._packer, self._tokenizer, self._waiting = packer, tokenizer, deque[Job]()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, job: Job) -> None:
        score_prompt(self._packer, job)
        self._waiting.append(job)

    def may_close(self, is_done: bool) -> bool:
        return is_done

    def step(self) -> None:
        if not self._waiting:
            return
        job, model = self._waiting.popleft(), self._packer.decoder.model
        # The model's own generation config may have penalties, which would change the logits before `draw` sees them.
        original, model.generation_config = model.generation_config, transformers.GenerationConfig()
        try:
            for seed, completion in zip(job.request.seeds, job.completions, strict=True):
                if not job.cancelled:
                    self._complete(job, np.random.default_rng(seed), completion)
        finally:
            model.generation_config = original
        job.on_done()

    def _complete(self, job: Job, rng: np.random.Generator, completion: Completion) -> None:
        decoder, device = self._packer.decoder, self._packer.device.torch_device

        def draw(_: torch.Tensor | None, logits: torch.Tensor) -> torch.Tensor:
            """Draw a token with our sampler, and return one-hot logits so that the greedy search takes that token."""
            gumbel.extend([completion], logits, job.sampling, [rng], self._tokenizer)
            job.on_token(completion)
            completion.stopped |= job.cancelled
            return torch.zeros_like(logits).index_fill_(1, torch.tensor(completion.tokens[-1:], device=device), 1.0)

        if decoder.media_encoders:
            _decode_with_media(self._packer, job.request, completion, draw)
            return
        ids = torch.tensor([job.request.prompt], device=device)
        decoder.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=job.request.max_new,
            logits_processor=[draw],
            stopping_criteria=[lambda *_, **__: torch.tensor([completion.stopped], device=device)],
        )


def _decode_with_media(packer: PromptPacker, request: Request, completion: Completion, draw: Any) -> None:
    """Call the language model directly. transformers' `generate` would take a sampled placeholder for a lost image."""
    batch = packer.pack([request], [0], [[]])
    inputs, (shift,) = batch.inputs, batch.position_shifts
    while not completion.stopped and len(completion.tokens) < request.max_new:
        output = packer.decoder.body(**inputs, use_cache=True)
        draw(None, packer.decoder.head.logits(output[0][:, -1]))
        cache_name = "cache" if "cache" in output else "past_key_values"  # transformers has renamed the argument.
        position = len(request.prompt) + shift + len(completion.tokens) - 1
        ids, positions = (packer.device.put(torch.tensor([[x]])) for x in (completion.tokens[-1], position))
        inputs = {"input_ids": ids, "position_ids": positions, cache_name: output[cache_name]}
