"""When each tensor of a forward and backward pass is made and freed, and the memory that follows from that."""

import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from skylift.torch_compat import TorchDispatchMode

# A compiler fuses every other op into its neighbours, so only what these ops read and write has to be in memory.
_UNFUSED = re.compile(r"^(?!aten\.|prim\.)|mm\b|convolution|attention|sort|topk|cumsum|solve")
# A compiled graph keeps a fused op's result in place of its sources once those take this many times its bytes.
_WORTH_KEEPING = 1.5


@dataclass(eq=False)
class Allocation:
    nbytes: int
    degree: int  # Its size grows with this power of the length: 0 for weights, 1 for activations and 2 for scores.
    owner: int  # whatever `Tape.owner` was when it was made
    start: int
    end: int = 2**62
    sources: list["Allocation"] = field(default_factory=list)
    fused: bool = True


class Tape(TorchDispatchMode):
    """Records the ops that run within it. Tensors from before, such as weights, are left out."""

    def __init__(self, tokens: int | None, weight_sizes: set[int]) -> None:
        """`tokens` is a prime, so a tensor's size shows how it grows. With None, all but weights grow linearly."""
        super().__init__()
        self.owner, self.time = -1, 0
        self._tokens, self._weight_sizes = tokens, weight_sizes
        self._allocations: list[Allocation] = []
        self._alive: dict[int, Allocation] = {}

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = str(op), kwargs or {}
        result = _grouped_mm(*args, **kwargs) if name == "aten._grouped_mm.default" else op(*args, **kwargs)
        if not (outputs := list(_tensors(result))):
            return result
        self.time += 1
        inputs = [id(x.untyped_storage()) for x in _tensors([args, list(kwargs.values())])]
        sources, fused = [self._alive[x] for x in inputs if x in self._alive], not _UNFUSED.search(name)
        for source in sources:
            source.fused &= fused
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if (key := id(storage)) not in self._alive and key not in inputs:
                degree = self._degree(storage.nbytes() // tensor.itemsize)
                self._alive[key] = Allocation(storage.nbytes(), degree, self.owner, self.time, 2**62, sources, fused)
                self._allocations.append(self._alive[key])
                weakref.finalize(storage, self._free, key)
        return result

    def _free(self, key: int) -> None:
        self._alive.pop(key).end = self.time + 1

    def _degree(self, size: int) -> int:
        if self._tokens and size and size % self._tokens == 0:
            return 2 if size % self._tokens**2 == 0 else 1
        return 0 if size in self._weight_sizes else 1

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy that is in memory even under a compiler, as a graph's input or output is."""
        copy = tensor.clone()
        self._alive[id(copy.untyped_storage())].fused = False
        return copy

    def bytes_alive(self, owners: int, compiled: bool) -> np.ndarray:
        """[owners + 1, time, 3] by owner, with -1 last, and by degree. `compiled` leaves out the ops of owner -1."""
        changes = np.zeros((owners + 1, self.time + 2, 3))
        for x, end in (self._compiled_ends() if compiled else {x: x.end for x in self._allocations}).items():
            changes[x.owner, x.start, x.degree] += x.nbytes
            changes[x.owner, min(end, self.time + 1), x.degree] -= x.nbytes
        return changes.cumsum(axis=1)[:, :-1]

    def _compiled_ends(self) -> dict[Allocation, int]:
        """What is left in memory by the min-cut partitioner of torch.compile, nearly, and until when.

        A fused op's result is computed again from its sources wherever it is needed, so they live as long as it would.
        """
        ends: dict[Allocation, int] = {}
        stand_ins: dict[Allocation, set[Allocation]] = {}
        for x in self._allocations:
            sources = {each for source in x.sources for each in stand_ins[source]}
            costly = sum(each.nbytes for each in sources) >= _WORTH_KEEPING * x.nbytes
            stand_ins[x] = {x} if costly or not x.fused or x.owner < 0 else sources
            for each in stand_ins[x]:
                ends[each] = max(ends.get(each, 0), x.end)
        return ends


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


def _grouped_mm(left: torch.Tensor, right: torch.Tensor, offs: Any, *_: Any, **__: Any) -> torch.Tensor:
    """torch's rule for this op's shape refuses fp32, which its CPU kernel takes."""
    return left.new_empty(*([len(offs)] if right.ndim == 2 else []), len(left), right.shape[-1])
