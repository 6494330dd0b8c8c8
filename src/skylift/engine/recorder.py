"""Statistics of each module's activations and gradients, to find where two runs diverge or a value turns non-finite.

They do not depend on the parallel layout or on prefix sharing. For an output they are its sum of squares and the sums
of some random projections, where a shared token counts once for each sequence and padding does not count. The gradient
of a shared token is already summed over its sequences, so for an input's gradient only the projections are kept.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch

from skylift.data.batching.batch import Batch
from skylift.distributed.shards import Shards
from skylift.models import structure
from skylift.ops.precision import no_autocast

_PROJECTIONS = 8
Record = dict[str, dict[str, list[float | None]]]  # By direction and then by module, in the order in which they run.


@cache
def _projections(width: int, device: torch.device) -> torch.Tensor:
    return torch.randn(width, _PROJECTIONS, generator=torch.Generator().manual_seed(0)).to(device)


class ModuleRecorder(ExitStack):
    """It hooks each transformer block and the block's children until it is closed."""

    def __init__(self, model: Any, shards: Shards) -> None:
        super().__init__()
        self._shards = shards
        self._counts: torch.Tensor | None = None  # [tokens], how many sequences have each. None between passes.
        self._sums: dict[tuple[str, str], torch.Tensor] = {}  # For the optimizer step in progress.
        self._updates: list[dict[tuple[str, str], torch.Tensor]] = []  # A step of RL has several.
        self._order: dict[str, tuple[int, int]] = {}  # Each module's layer, and the order in which it first returned.
        self._rows: dict[str, int] = {}  # How many tokens each module has seen in this pass. It may run in chunks.
        self._prefix, blocks = structure.block_list(model)
        for layer, block in enumerate(blocks):
            path = f"{self._prefix}.{layer}"
            for name, module in [*((f"{path}.{x}", child) for x, child in block.named_children()), (path, block)]:
                hook = partial(self._pre_hook, name, layer == 0 and module is block)
                self.enter_context(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
                self.enter_context(module.register_forward_hook(partial(self._forward_hook, name, layer)))

    @contextmanager
    def forward_pass(self, batch: Batch) -> Iterator[None]:
        """Record one training forward pass. A recomputation by activation checkpointing is not recorded again."""
        self._counts, self._rows = torch.bincount(batch.token_indices, minlength=len(batch.tokens)).float(), {}
        try:
            yield
        finally:
            self._counts = None

    def _add(self, direction: str, name: str, stats: torch.Tensor) -> None:
        self._sums[direction, name] = self._sums.get((direction, name), 0.0) + stats.double().cpu()

    def _record(self, direction: str, name: str, x: torch.Tensor, counts: torch.Tensor | None) -> None:
        with no_autocast(x):
            x = x.detach().flatten(0, -2).float()
            weights = x.new_ones(len(x)) if counts is None else counts
            squares = x.new_zeros(1) if counts is None else counts[None] @ x.square().sum(dim=1)
            self._add(direction, name, torch.cat([squares, weights @ x @ _projections(x.shape[1], x.device)]))

    def _pre_hook(self, name: str, is_first: bool, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def hook_gradient(x: Any) -> Any:
            if is_first and self._counts is not None:
                self._forward_hook("the embedding", -1, None, None, x)
            if not (torch.is_tensor(x) and x.requires_grad):
                return x
            # A new view gets the gradient from this module alone. A recomputation must make the same view.
            x, pending = x.view_as(x), [name] * (self._counts is not None)
            x.register_hook(lambda grad: self._record("backward", pending.pop(), grad, None) if pending else None)
            return x

        return structure.map_hidden_input(hook_gradient, args, kwargs) if args or "hidden_states" in kwargs else None

    def _forward_hook(self, name: str, layer: int, _: Any, __: Any, output: Any) -> None:
        x = output[0] if isinstance(output, tuple) else output
        if self._counts is not None and torch.is_tensor(x) and x.ndim > 1:
            self._order.setdefault(name, (layer, len(self._order)))
            start, rows = self._rows.get(name, 0), x.shape[:-1].numel()
            self._rows[name] = start + rows
            if start + rows <= len(self._counts):
                self._record("forward", name, x, self._counts[start : start + rows])

    def record_gradients(self, loss: torch.Tensor | None, scale: float) -> None:
        """End an optimizer step. The gradients must be reduced over the ranks, and still have the loss `scale`."""
        for key in self._sums:
            self._sums[key] /= scale if key[0] == "backward" else 1.0
        if loss is not None:
            self._add("forward", "the head or the loss", torch.stack([0 * loss, loss]))
        for shard in self._shards.trainable.values():
            if shard.primary and shard.grad is not None:
                grad = shard.grad.double() / scale
                self._add("backward", f"{shard.key}'s gradient", torch.stack([grad.square().sum(), grad.sum()]))
        self._updates.append(self._sums)
        self._sums = {}

    def discard_passes(self) -> None:
        """Discard the passes since the last optimizer step, because they will be run again."""
        self._sums = {}

    def discard_update(self) -> None:
        """Discard the last optimizer step, because it will be taken again."""
        self._updates.pop()

    def all_reduce(self) -> Record:
        """Sum the statistics over all ranks. A value that is not finite becomes None."""
        own = [(*key, stats.tolist()) for update in self._updates for key, stats in update.items()]
        sums: dict[tuple[str, str], Any] = {}
        order: dict[str, Any] = {}
        for entries, their_order in self._shards.mesh.world.all_gather_object([own, self._order]):
            order = their_order | order
            for direction, name, stats in entries:
                sums[direction, name] = sums.get((direction, name), 0.0) + torch.tensor(stats, dtype=torch.float64)

        def sort_key(direction: str, name: str) -> list[float]:
            """In the backward pass, a module's weights follow the module, and a block follows its children."""
            owner = max((x for x in order if f"{name}.".startswith(f"{x}.")), key=len, default=None)
            if owner is None:
                is_embedding = "embed" in name or ".wte" in name or ".wpe" in name
                return [math.inf if is_embedding or direction == "forward" else -math.inf]
            layer, index = order[owner]
            is_block = owner == f"{self._prefix}.{layer}"
            return [layer, index] if direction == "forward" else [-layer, is_block, -index, name != owner]

        record: Record = {"forward": {}, "backward": {}}
        for direction, name in sorted(sums, key=lambda key: sort_key(*key)):
            record[direction][name] = [x if math.isfinite(x) else None for x in sums[direction, name].tolist()]
        return record


def first_non_finite(record: Record) -> str | None:
    return next((f"{key} in {name}" for key, own in record.items() for name, x in own.items() if None in x), None)
