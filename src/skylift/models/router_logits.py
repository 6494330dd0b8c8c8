"""Collecting each MoE layer's router logits, for the load-balancing loss.

transformers' `output_router_logits` would do, but its hooks read a context variable, which splits a compiled block into
several graphs before torch 2.14.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from skylift.models import hf_compat


class RouterLogits:
    def __init__(self, model: Any) -> None:
        self._model, self._hooked = model, False
        self.found: list[torch.Tensor] | None = None  # in the order of the calls, or None while none are wanted

    @contextmanager
    def collecting(self, wanted: bool) -> Iterator[list[torch.Tensor]]:
        if wanted and not self._hooked:
            self._hooked = True
            for router, index in hf_compat.routers(self._model):
                router.register_forward_hook(partial(self._add, index))
        before, own = self.found, list[torch.Tensor]()
        self.found = own if wanted else None
        try:
            yield own
        finally:
            self.found = before

    def _add(self, index: int, _: Any, __: Any, output: Any) -> None:
        if self.found is not None:
            self.found.append(output[index] if isinstance(output, tuple) else output)
