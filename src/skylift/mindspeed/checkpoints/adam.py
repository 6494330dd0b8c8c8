"""Matches Adam's moments and fp32 master weights in a Megatron checkpoint to the weights that they belong to.

Megatron saves them without names: by index, or as flat buffers whose padding depends on the job's size. So they are
matched by the order of the model's weights, and accepted only if each master weight rounds to its model weight.
"""

from itertools import product
from math import prod
from typing import Any

import torch

from skylift.checkpoint.imported import MOMENTS
from skylift.mindspeed.checkpoints import pickles
from skylift.mindspeed.checkpoints.pickles import LazyTensor, StateDict
from skylift.mindspeed.checkpoints.rank_files import Rank
from skylift.mindspeed.checkpoints.torch_dist import TorchDistCheckpoint

MASTER = "param"
_ALIGNMENT, _MAX_PADDING, _COMPARED_VALUES = 64, 1 << 20, 4096
Key = tuple[int, str]  # a chunk, and a weight's name in it


class RankAdamState:
    def __init__(self, rank: Rank, has_masters: bool) -> None:
        self._has_masters, self._chunks = has_masters, len(rank.chunks)
        tensors = {(chunk, name): x for chunk, state in enumerate(rank.chunks) for name, x in state.items()}
        self._weights = {key: tensor for key, tensor in tensors.items() if not key[1].endswith("expert_bias")}
        self._matched: dict[Key, StateDict] = {}  # each weight's MASTER and MOMENTS
        if isinstance(rank.optimizer, TorchDistCheckpoint):  # It has them by name, or in buckets that are not read.
            for slot, state in rank.optimizer.optimizer.items():
                for name, tensor in state.items():
                    if (0, name) in self._weights and tensor.shape == self._weights[0, name].shape:
                        self._matched.setdefault((0, name), {})[slot] = tensor
        chain = [(each.get("optimizer", each), each.get("fp32_from_fp16_params")) for each in _chain(rank.optimizer)]
        groups = [group for adam, _ in chain for group in adam.get("param_groups", ())]
        states = [state for adam, _ in chain for state in adam.get("state", {}).values()]
        steps = [x["step"] for x in groups + states if x.get("step") is not None]
        self.step = max((int(step.read() if isinstance(step, LazyTensor) else step) for step in steps), default=0)
        for adam, masters in chain:
            if adam.get("state"):
                self._match_indexed(adam, masters, any(group.get("is_expert_parallel") for group in groups))
        if (file := rank.file.with_name("distrib_optim.pt")).exists():
            for saved in _chain(pickles.load(file)):
                for buffer in (buffer for key in saved if isinstance(key, int) for buffer in saved[key].values()):
                    self._match_flat(buffer)

    def state(self, chunk: int, slot: str) -> StateDict:
        return {name: x[slot] for (index, name), x in self._matched.items() if index == chunk and slot in x}

    def _match_indexed(self, adam: dict[str, Any], masters: list[list[LazyTensor]] | None, experts_apart: bool) -> None:
        """The plain optimizer groups the weights by whether they decay and, if `experts_apart`, are an expert's."""
        for index, group in enumerate(adam["param_groups"]):
            keys = [
                key
                for key, tensor in self._weights.items()
                if (len(tensor.shape) == 1) == (group.get("wd_mult") == 0)
                and (experts_apart and ".experts." in key[1]) == bool(group.get("is_expert_parallel"))
            ]
            states = [adam["state"].get(param, {}) for param in group["params"]]
            shapes = [[getattr(state.get(slot), "shape", None) for slot in MOMENTS] for state in states]
            if shapes != [[self._weights[key].shape] * 2 for key in keys]:
                continue
            half_keys = [key for key in keys if self._weights[key].dtype != torch.float32]
            master_of = dict(zip(half_keys, masters[index] if masters and self._has_masters else (), strict=False))
            if all(_rounds_to(master.read().flatten(), self._weights[key]) for key, master in master_of.items()):
                for key, state in zip(keys, states, strict=True):
                    master = {MASTER: master_of[key]} if key in master_of else {}
                    self._matched[key] = {slot: state[slot] for slot in MOMENTS} | master

    def _match_flat(self, buffer: dict[str, LazyTensor]) -> None:
        """The distributed optimizer has a buffer for each chunk and dtype, and perhaps another for the experts."""
        if not all(isinstance(buffer.get(slot), LazyTensor) for slot in (MASTER, *MOMENTS)):
            return
        dtypes = dict.fromkeys(tensor.dtype for tensor in self._weights.values())
        for chunk, dtype, is_expert in product(range(self._chunks), dtypes, ((True, False), (False,), (True,))):
            keys = [
                key
                for key, tensor in reversed(self._weights.items())
                if key[0] == chunk and tensor.dtype == dtype and (".experts." in key[1]) in is_expert
            ]
            if keys and keys[0] not in self._matched and (offsets := self._offsets(keys, buffer[MASTER].read())):
                slots = (MASTER, *MOMENTS) if self._has_masters else MOMENTS
                for key, offset in zip(keys, offsets, strict=True):
                    self._matched[key] = {slot: _view(buffer[slot], offset, self._weights[key].shape) for slot in slots}
                return

    def _offsets(self, keys: list[Key], masters: torch.Tensor) -> list[int]:
        """Where each weight starts in the flat buffer `masters`. Empty unless it holds exactly these weights."""
        offsets: list[int] = []
        end = size = 0
        for weight in (self._weights[key] for key in keys):
            aligned, size, candidates = end + -size % _ALIGNMENT, prod(weight.shape), [end]
            if self._has_masters:  # without them nothing can be checked, and only a buffer with no padding will do
                after_zeros = end + _leading_zeros(masters[end:]) - _leading_zeros(weight.read().flatten())
                candidates = [x for x in (aligned, end, after_zeros) if x >= end]
                candidates = [x for x in candidates if _rounds_to(masters[x : x + size], weight)]
            if not candidates:
                return []
            offsets.append(candidates[0])
            end = candidates[0] + size
        return offsets if end == len(masters) else []


def _chain(saved: Any) -> list[dict[Any, Any]]:
    """Megatron's ChainedOptimizer saves a list, and any other optimizer one dict."""
    return [each for each in (saved if isinstance(saved, list) else [saved]) if isinstance(each, dict)]


def _leading_zeros(values: torch.Tensor) -> int:
    return int((values[:_MAX_PADDING] != 0).byte().argmax()) if len(values) else 0


def _rounds_to(master: torch.Tensor, weight: LazyTensor) -> bool:
    values, ends = weight.read().flatten(), (slice(_COMPARED_VALUES), slice(-_COMPARED_VALUES, None))
    return len(master) == len(values) and all(torch.equal(master[x].to(weight.dtype), values[x]) for x in ends)


def _view(buffer: LazyTensor, offset: int, shape: tuple[int, ...]) -> LazyTensor:
    return LazyTensor(shape, buffer.dtype, lambda: buffer.read()[offset : offset + prod(shape)].view(shape))
