"""A reference model without a second model: the trained one, with its starting weights swapped in for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from skylift.engine.engine import Engine
from skylift.engine.model_loader import ModelLoader, preserved_random_state
from skylift.errors import SkyliftError
from skylift.models.weights import StoredWeights


class ReferenceWeights:
    def __init__(self, engine: Engine, loader: ModelLoader, fingerprint: str) -> None:
        """Must be made before the first update. The weights are read again at first use, and then kept on the host."""
        self._engine, self._loader, self._fingerprint = engine, loader, fingerprint
        self._buffers = [buffer.tensor.to("cpu", copy=True) for buffer in engine.extra_state()]
        self._other: list[torch.Tensor] = []  # whichever weights are not in the model

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._other = self._other or self._read()
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def release(self) -> None:
        self._other = []

    def _read(self) -> list[torch.Tensor]:
        engine, source = self._engine, self._loader.source
        with engine.mesh.world.propagate_errors(), preserved_random_state(engine.device):
            if StoredWeights(source, self._loader.options.allow_pickle).fingerprint() != self._fingerprint:
                raise SkyliftError(f"the reference is {source.base}, which has changed since. Put its weights back.")
            initial, shards = self._loader.initial_weights(), engine.shards.trainable.values()
            weights = [initial.read(x.key, x.region) if x.region.numel() else x.tensor.detach() for x in shards]
        return weights + self._buffers

    @torch.no_grad()
    def _swap(self) -> None:
        for index, weight in enumerate(self._engine.weights()):
            other, self._other[index] = self._other[index], weight.tensor.detach().to("cpu", copy=True)
            weight.tensor.copy_(other)
