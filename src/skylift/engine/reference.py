"""A reference model without a second model: the trained one, with its starting weights swapped in for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch

from skylift.devices.host_copies import HostCopies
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
        self._copies = None if engine.device.is_host else HostCopies(engine.device)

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
            weights = (initial.read(x.key, x.region) if x.region.numel() else x.tensor.detach() for x in shards)
            pairs = zip(chain(weights, self._buffers), engine.weights(), strict=True)
            return [engine.device.host_like(like.tensor).copy_(value) for value, like in pairs]

    @torch.no_grad()
    def _swap(self) -> None:
        """On an accelerator the host does not wait, and one weight leaves while the next one arrives."""
        for host, weight in zip(self._other, self._engine.weights(), strict=True):
            leaving = weight.tensor.clone()
            weight.tensor.copy_(host, non_blocking=True)
            if self._copies:
                self._copies.start(host, leaving)
            else:
                host.copy_(leaving)
        if self._copies:
            self._copies.finish()
