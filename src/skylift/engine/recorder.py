"""Statistics of each module that do not depend on the layout, to tell where two runs part or a value turns non-finite.

Forward, they are sums over every token of every sequence, so a shared token counts once for each that has it, and
filler not at all. Backward, a shared token has the sum of its uses' gradients, so only plain sums are the same.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch

from skylift.data.batching.batch import Batch
from skylift.distributed.shards import Shards
from skylift.models import hf_compat
from skylift.ops.precision import exact

_DIRECTIONS = 8
Record = dict[str, dict[str, list[float | None]]]  # for each way and in its order, as `insight.compare` reads it


@cache
def _directions(width: int, device: torch.device) -> torch.Tensor:
    return torch.randn(width, _DIRECTIONS, generator=torch.Generator().manual_seed(0)).to(device)


class ModuleRecorder(ExitStack):
    """It watches each block and the block's children, until it is closed."""

    def __init__(self, model: Any, shards: Shards) -> None:
        super().__init__()
        self._shards = shards
        self._uses: torch.Tensor | None = None  # during a pass: how many sequences have each token
        self._sums: dict[tuple[str, str], torch.Tensor] = {}  # of the update in progress
        self._updates: list[dict[tuple[str, str], torch.Tensor]] = []  # a step of RL has several
        self._places: dict[str, tuple[int, int]] = {}  # each one's layer, and its turn in that
        self._rows: dict[str, int] = {}  # how many of this pass's it has seen
        self._prefix, blocks = hf_compat.block_list(model)
        self.enter_context(torch.compiler.set_stance("force_eager"))  # compiled blocks would not call the hooks
        for layer, block in enumerate(blocks):
            path = f"{self._prefix}.{layer}"
            for name, module in [*((f"{path}.{x}", child) for x, child in block.named_children()), (path, block)]:
                enter = partial(self._enter, name, layer == 0 and module is block)
                self.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                self.enter_context(module.register_forward_hook(partial(self._leave, name, layer)))

    @contextmanager
    def watching(self, batch: Batch) -> Iterator[None]:
        """Around a forward pass that learns. What is computed again later does not count."""
        self._uses, self._rows = torch.bincount(batch.places, minlength=len(batch.tokens)).float(), {}
        try:
            yield
        finally:
            self._uses = None

    def _add(self, way: str, name: str, figures: torch.Tensor) -> None:
        self._sums[way, name] = self._sums.get((way, name), 0.0) + figures.double().cpu()

    def _note(self, way: str, name: str, x: torch.Tensor, uses: torch.Tensor | None) -> None:
        with exact(x):
            x = x.detach().flatten(0, -2).float()
            uses_of_all = x.new_ones(len(x)) if uses is None else uses
            squares = x.new_zeros(1) if uses is None else uses[None] @ x.square().sum(dim=1)
            self._add(way, name, torch.cat([squares, uses_of_all @ x @ _directions(x.shape[1], x.device)]))

    def _enter(self, name: str, is_first: bool, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def watched(x: Any) -> Any:
            if is_first and self._uses is not None:
                self._leave("the embedding", -1, None, None, x)
            if not (torch.is_tensor(x) and x.requires_grad):
                return x
            x, waiting = x.view_as(x), [name] * (self._uses is not None)  # so that it has this module's gradient alone
            x.register_hook(lambda grad: self._note("backward", waiting.pop(), grad, None) if waiting else None)
            return x

        return hf_compat.with_hidden(watched, args, kwargs) if args or "hidden_states" in kwargs else None

    def _leave(self, name: str, layer: int, _: Any, __: Any, output: Any) -> None:
        x = output[0] if isinstance(output, tuple) else output
        if self._uses is not None and torch.is_tensor(x) and x.ndim > 1:
            self._places.setdefault(name, (layer, len(self._places)))
            start, rows = self._rows.get(name, 0), x.shape[:-1].numel()
            self._rows[name] = start + rows
            if start + rows <= len(self._uses):
                self._note("forward", name, x, self._uses[start : start + rows])

    def note_gradients(self, loss: torch.Tensor | None, scale: float) -> None:
        """Once they are summed over the ranks. They are `scale` times too large."""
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

    def forget(self) -> None:
        """The passes since the last update, which are to be run again."""
        self._sums = {}

    def take_back(self) -> None:
        """The last update, which is to be made again."""
        self._updates.pop()

    def gathered(self) -> Record:
        """On every rank."""
        noted = (item for update in self._updates for item in update.items())
        own = [(way, name, [x if math.isfinite(x) else None for x in y.tolist()]) for (way, name), y in noted]
        sums: dict[tuple[str, str], list[float | None]] = {}
        places: dict[str, list[float]] = {}
        for entries, theirs in self._shards.mesh.world.all_gather_object([own, self._places]):
            places = {name: list(place) for name, place in theirs.items()} | places
            for way, name, figures in entries:
                pairs = zip(sums.get((way, name), [0.0] * len(figures)), figures, strict=True)
                sums[way, name] = [None if a is None or b is None else a + b for a, b in pairs]

        def turn(way: str, name: str) -> list[float]:
            """Backward, a module's weights follow it, and a block follows its children."""
            owner = max((x for x in places if f"{name}.".startswith(f"{x}.")), key=len, default=None)
            if owner is None:
                is_early = "embed" in name or ".wte" in name or ".wpe" in name
                return [math.inf if is_early or way == "forward" else -math.inf]
            layer, place = places[owner]
            is_block = owner == f"{self._prefix}.{layer}"
            return [layer, place] if way == "forward" else [-layer, is_block, -place, name != owner]

        ordered = sorted(sums, key=lambda key: turn(*key))
        return {
            way: {name: sums[way, name] for each, name in ordered if each == way} for way in ("forward", "backward")
        }


def first_non_finite(record: Record) -> str | None:
    return next((f"{way} in {name}" for way, own in record.items() for name, x in own.items() if None in x), None)
