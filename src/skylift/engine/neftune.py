"""NEFTune (arXiv:2310.05914): uniform noise on the token embeddings, of size alpha / sqrt(length * hidden size).

A sequence's noise depends only on the seed, the step and its own tokens, and so not on the layout.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from skylift.data.batching.batch import Batch
from skylift.models.load import seed_for


class Neftune:
    def __init__(self, model: Any, alpha: float, seed: int) -> None:
        self._embedding, self._alpha, self._seed = model.get_input_embeddings(), alpha, seed
        self.step = 0

    @contextmanager
    def forward_pass(self, batch: Batch) -> Iterator[None]:
        """`batch` shares no prefixes. A model that cannot pack embeds it in several calls, a segment at a time."""
        remaining: torch.Tensor | None = None

        def add_noise(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
            nonlocal remaining
            if not torch.is_grad_enabled():
                return output
            remaining = self._noise(batch, output) if remaining is None else remaining
            own, remaining = remaining[: output.shape[-2]], remaining[output.shape[-2] :]
            return output + own.to(output.dtype)

        with self._embedding.register_forward_hook(add_noise):
            yield

    def _noise(self, batch: Batch, like: torch.Tensor) -> torch.Tensor:
        """[this rank's tokens, hidden size]."""
        noise, generator = (
            like.new_zeros(len(batch.sharers), like.shape[-1], dtype=torch.float32),
            torch.Generator(like.device),
        )
        for sequence, start in zip(batch.sequences, batch.starts, strict=True):
            name = f"neftune/{self.step}/{zlib.crc32(sequence.keys.astype('<i8').tobytes())}"
            size = self._alpha / (len(sequence) * like.shape[-1]) ** 0.5
            generator.manual_seed(seed_for(self._seed, name))
            noise[start : start + len(sequence)].uniform_(-size, size, generator=generator)
        return noise[batch.local_indices]
