"""Gradients in bf16 (`--optim.gradients bf16`): each moves out of its parameter as soon as autograd has written it."""

from collections import Counter
from functools import partial
from typing import Any

import torch

from skylift.distributed.shards import Shard, Shards
from skylift.ops.stochastic_rounding import to_bf16


class GradientStore:
    def __init__(self, shards: Shards) -> None:
        self._shards, self._additions = shards.trainable, Counter[str]()
        for name, shard in self._shards.items():
            shard.parameter.register_post_accumulate_grad_hook(partial(self._move, name, shard))

    def collect(self) -> None:
        """A zero-bubble pipeline writes gradients without calling their hooks."""
        for name, shard in self._shards.items():
            self._move(name, shard)

    def clear(self) -> None:
        self._additions.clear()
        for shard in self._shards.values():
            shard.stored_grad.clear()

    @torch.no_grad()
    def _move(self, name: str, shard: Shard, _: Any = None) -> None:
        if shard.parameter.grad is None:
            return
        total = shard.stored_grad.pop() if shard.stored_grad else None
        new, shard.parameter.grad = shard.grad, None
        assert new is not None
        self._additions[name] += 1
        shard.stored_grad.append(to_bf16(new, new.new_full((), self._additions[name]), total))
