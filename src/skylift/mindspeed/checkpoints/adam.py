"""Adam's moments and master weights, under the names of the weights that they belong to.

Megatron saves them without names: by number, or as flat buffers with padding that depends on the job's size. So each
is placed by its model's order, and is accepted only if its master weight rounds to the weight that it was placed by.
"""

from itertools import product
from math import prod
from typing import Any

import torch

from skylift.checkpoint.imported import MOMENTS
from skylift.mindspeed.checkpoints import folder, pickles
from skylift.mindspeed.checkpoints.pickles import Lazy
from skylift.mindspeed.checkpoints.ranks import Rank, State

MASTER = "param"
_ALIGNMENT, _MOST_PADDING, _COMPARED = 64, 1 << 20, 4096
Key = tuple[int, str]  # a chunk, and a name in it


class RankAdam:
    """`found` has each weight's slots, if this rank saved them and they could be placed."""

    def __init__(self, rank: Rank, has_masters: bool) -> None:
        self._has_masters = has_masters
        self._weights = {
            (chunk, name): tensor
            for chunk, state in enumerate(rank.chunks)
            for name, tensor in state.items()
            if not name.endswith("expert_bias")
        }
        self.found: dict[Key, State] = {}
        self.steps: set[int] = set()
        chain = [(saved.get("optimizer", saved), saved) for saved in _each(rank.optimizer)]
        for inner, _ in chain:
            for slots in [*inner.get("param_groups", ()), *inner.get("state", {}).values()]:
                step = slots.get("step")
                self.steps |= {int(step.read() if isinstance(step, Lazy) else step)} if step is not None else set()
        apart = any(group.get("is_expert_parallel") for inner, _ in chain for group in inner.get("param_groups", ()))
        for inner, saved in chain:
            if inner.get("state"):
                self._numbered(inner, saved.get("fp32_from_fp16_params"), apart)
        if (file := rank.file.with_name(folder.OPTIMIZER_FILE)).exists():
            for saved in _each(pickles.load(file)):
                for buffers in (value for key, value in saved.items() if isinstance(key, int)):
                    for buffer in buffers.values():
                        self._flat(buffer, len(rank.chunks))

    def state(self, chunk: int, slot: str) -> State:
        return {name: slots[slot] for (own, name), slots in self.found.items() if own == chunk and slot in slots}

    def _numbered(self, saved: dict[str, Any], masters: list[list[Lazy]] | None, apart: bool) -> None:
        """The plain optimizer has a group for each kind of weight. `apart` is whether experts are a kind."""
        for number, group in enumerate(saved["param_groups"]):
            keys = [
                key
                for key, tensor in self._weights.items()
                if (len(tensor.shape) == 1) == (group.get("wd_mult") == 0)
                and (apart and ".experts." in key[1]) == bool(group.get("is_expert_parallel"))
            ]
            slots = [saved["state"].get(index, {}) for index in group["params"]]
            shapes = [[getattr(own.get(slot), "shape", None) for slot in MOMENTS] for own in slots]
            if shapes != [[self._weights[key].shape] * 2 for key in keys]:
                continue
            found = {key: {slot: own[slot] for slot in MOMENTS} for key, own in zip(keys, slots, strict=True)}
            halves = [key for key in keys if self._weights[key].dtype != torch.float32]
            for key, master in zip(halves, masters[number] if masters and self._has_masters else (), strict=False):
                found[key][MASTER] = master
            pairs = ((own[MASTER], self._weights[key]) for key, own in found.items() if MASTER in own)
            if all(_rounds_to(master.read().flatten(), weight) for master, weight in pairs):
                self.found |= found

    def _flat(self, buffer: dict[str, Lazy], chunks: int) -> None:
        """The distributed optimizer has a buffer for each chunk and type, and perhaps another for the experts."""
        if not all(isinstance(buffer.get(slot), Lazy) for slot in (MASTER, *MOMENTS)):
            return
        dtypes = dict.fromkeys(tensor.dtype for tensor in self._weights.values())
        for chunk, dtype, experts in product(range(chunks), dtypes, ((True, False), (False,), (True,))):
            keys = [
                key
                for key, tensor in reversed(self._weights.items())
                if key[0] == chunk and tensor.dtype == dtype and (".experts." in key[1]) in experts
            ]
            if keys and keys[0] not in self.found and (starts := self._starts(keys, buffer[MASTER].read())):
                slots = (MASTER, *MOMENTS) if self._has_masters else MOMENTS
                for key, start in zip(keys, starts, strict=True):
                    self.found[key] = {slot: _part(buffer[slot], start, self._weights[key].shape) for slot in slots}
                return

    def _starts(self, keys: list[Key], masters: torch.Tensor) -> list[int]:
        """Where each weight lies in the buffer. Empty if it is not of just these."""
        starts: list[int] = []
        end = size = 0
        for weight in map(self._weights.__getitem__, keys):
            aligned, size, places = end + -size % _ALIGNMENT, prod(weight.shape), [end]
            if self._has_masters:  # else nothing can be checked, and only a buffer with no padding at all will do
                after_zeros = end + _zeros(masters[end:]) - _zeros(weight.read().flatten())
                places = [
                    x for x in (aligned, end, after_zeros) if x >= end and _rounds_to(masters[x : x + size], weight)
                ]
            if not places:
                return []
            starts.append(places[0])
            end = places[0] + size
        return starts if end == len(masters) else []


def _each(saved: Any) -> list[dict[Any, Any]]:
    """A chain of optimizers saves a list."""
    return [each for each in (saved if isinstance(saved, list) else [saved]) if isinstance(each, dict)]


def _zeros(values: torch.Tensor) -> int:
    return int((values[:_MOST_PADDING] != 0).byte().argmax()) if len(values) else 0


def _rounds_to(master: torch.Tensor, weight: Lazy) -> bool:
    values = weight.read().flatten()
    ends = slice(_COMPARED), slice(-_COMPARED, None)
    return len(master) == len(values) and all(torch.equal(master[x].to(weight.dtype), values[x]) for x in ends)


def _part(buffer: Lazy, start: int, shape: tuple[int, ...]) -> Lazy:
    return Lazy(shape, buffer.dtype, lambda: buffer.read()[start : start + prod(shape)].view(shape))
