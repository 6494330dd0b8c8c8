"""Linear attention over a `Forest` on the Triton kernels of flash-linear-attention, where that is installed.

The kernels take packed sequences, each with an initial state, and are differentiable in that state and in the final
one. So there is one call for each level of the forest, and siblings run together.
"""

import importlib
import importlib.util
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skylift.ops import linear_attention
from skylift.ops.forest import Forest, Segment
from skylift.ops.kernels import HALF_DTYPES, Case, Kernel, Randn
from skylift.ops.linear_attention import Inputs

# By (whether it is a delta rule, whether each key dim has its own decay): the module in `fla.ops`.
_MODULES = {(True, False): "gated_delta_rule", (True, True): "kda", (False, False): "simple_gla"}
_MAX_KEY_DIM = 256


@dataclass(frozen=True)
class _Level:
    rows: Tensor  # the tokens of its segments
    cu_seqlens: Tensor
    parents: Tensor | None  # each segment's parent, as an index into the level before


@lru_cache(maxsize=64)
def _levels(forest: Forest, device: torch.device) -> tuple[list[_Level], Tensor, Tensor]:
    """The levels, and where each token and each segment is when they are laid end to end."""
    levels: list[list[int]] = []
    places: list[tuple[int, int]] = []  # each segment's level, and its index there
    for index, segment in enumerate(forest.segments):
        depth = places[segment.parent][0] + 1 if segment.parent >= 0 else 0
        if depth == len(levels):
            levels.append([])
        places.append((depth, len(levels[depth])))
        levels[depth].append(index)

    def put(values: Any) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(device, non_blocking=True)

    found, rows = list[_Level](), []
    for level in levels:
        segments = [forest.segments[index] for index in level]
        rows.append(np.concatenate([np.arange(x.start, x.end) for x in segments]))
        parents = put([places[x.parent][1] for x in segments]) if found else None
        found.append(_Level(put(rows[-1]), put([0, *accumulate(map(len, segments))]), parents))
    return found, put(np.concatenate(rows).argsort()), put(np.concatenate(levels).argsort())


def is_usable(like: Tensor, key_dim: int, delta: bool, log_decay: Tensor) -> bool:
    """`like` has the device and the dtype of the values."""
    return key_dim <= _MAX_KEY_DIM and _KERNELS[delta, log_decay.shape[2] > 1].usable_for(like)


def attend(
    inputs: Inputs, forest: Forest, delta: bool, with_states: bool = False, initial: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Like `linear_attention.attend`, but the outputs have the dtype of the values."""
    name, dtype = _MODULES[delta, inputs.log_decay.shape[2] > 1], inputs.value.dtype
    kernel = getattr(importlib.import_module(f"fla.ops.{name}"), f"chunk_{name}")
    tensors = {"q": inputs.query.to(dtype), "k": inputs.key.to(dtype), "g": inputs.log_decay.float().squeeze(2)}
    if delta:
        tensors |= {"v": inputs.value, "beta": inputs.strength.to(dtype)}
    else:
        tensors |= {"v": (inputs.value * inputs.strength[..., None]).to(dtype)}
    levels, token_places, segment_places = _levels(forest, inputs.key.device)
    outputs, states = [], list[Tensor]()
    for level in levels:
        output, state = kernel(
            **{key: (x.index_select(0, level.rows) if len(levels) > 1 else x)[None] for key, x in tensors.items()},
            scale=1.0,
            initial_state=initial if level.parents is None else states[-1].index_select(0, level.parents),
            output_final_state=with_states or level is not levels[-1],
            cu_seqlens=level.cu_seqlens,
        )
        outputs.append(output[0])
        states.append(state)
    joined = torch.cat(outputs).index_select(0, token_places) if len(levels) > 1 else outputs[0]
    return joined, torch.cat(states).index_select(0, segment_places) if with_states else None


def _runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("fla") is not None


def _case(delta: bool, decays_each_dim: bool, randn: Randn, size: int) -> Case:
    """The forest is three deep, with a second root. The state hardly fades, so a wrong initial state shows."""
    a, b, c, d, e = (size * end for end in (70, 101, 103, 150, 192))
    forest = Forest([Segment(0, a), Segment(a, b, 0, a), Segment(b, c, 1, b), Segment(c, d, 0, a), Segment(d, e)])

    def run(function: Any, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor) -> Tensor:
        query, key = (F.normalize(x, dim=-1) for x in (query, key))
        return function(Inputs(query, key, value, -0.02 * decay.float().sigmoid(), strength.sigmoid()), forest, delta)[
            0
        ]

    tensors = [*(randn(e, 4, 128) for _ in range(3)), randn(e, 4, 128 if decays_each_dim else 1), randn(e, 4)]
    return partial(run, attend), partial(run, linear_attention.attend), tensors


_KERNELS = {
    kind: Kernel(f"flash-linear-attention's {name}", _runs_on, partial(_case, *kind), HALF_DTYPES)
    for kind, name in _MODULES.items()
}
