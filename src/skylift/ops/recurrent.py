"""The part of a recurrent layer in which tokens meet: a short causal convolution, then perhaps linear attention.

Over a `Forest`, a segment's convolution starts from its ancestors' last inputs, and its state from its parent's final
one. Gradients flow back through both.
"""

from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from skylift.ops import linear_attention, linear_attention_fla
from skylift.ops.forest import Forest
from skylift.ops.linear_attention import Inputs
from skylift.ops.precision import compute_dtype, no_autocast


class Recurrence(NamedTuple):
    """What linear attention needs beside the queries, keys and values, which the convolution gives."""

    log_decay: Tensor  # [tokens, heads, 1 or key dim]
    strength: Tensor  # [tokens, heads]
    key_heads: int  # Each serves a run of neighbouring heads.
    key_dim: int
    skip: Tensor | None = None  # [heads] Mamba-2's D, by which the values are added to the output

    @property
    def delta(self) -> bool:
        """Whether this is a delta rule, whose channels are queries, keys and values. Mamba-2 has them in reverse."""
        return self.skip is None

    def split(self, x: Tensor) -> list[Tensor]:
        """[..., channels] into the queries, keys and values, each [..., its heads, its dim]."""
        order, width = 1 if self.delta else -1, self.key_heads * self.key_dim
        parts = x.split([width, width, x.shape[-1] - 2 * width][::order], dim=-1)[::order]
        heads = self.key_heads, self.key_heads, self.strength.shape[1]
        return [part.unflatten(-1, (count, -1)) for part, count in zip(parts, heads, strict=True)]

    def join(self, parts: list[Tensor]) -> Tensor:
        """The inverse of `split`."""
        return torch.cat([part.flatten(-2) for part in parts[:: 1 if self.delta else -1]], dim=-1)

    def inputs(self, x: Tensor) -> Inputs:
        """From the convolution's output `x` [tokens, channels]."""
        query, key, value = self.split(F.silu(x))
        if self.delta:
            query, key = (
                y * (y.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt() for y in (query.float(), key.float())
            )
            query = query * self.key_dim**-0.5
        group = value.shape[1] // self.key_heads
        query, key = (y[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for y in (query, key))
        return Inputs(query, key, value, self.log_decay, self.strength)

    def finish(self, output: Tensor, value: Tensor) -> Tensor:
        """The heads' outputs side by side, [tokens, heads * value dim]."""
        return (output if self.skip is None else output + self.skip[:, None] * value).flatten(1).to(value.dtype)


class Mixer(NamedTuple):
    weight: Tensor  # [channels, 1, taps] of a depthwise convolution
    bias: Tensor | None
    recurrence: Recurrence | None = None  # If there is one, SiLU comes between the convolution and it.


class States(NamedTuple):
    """All that a layer remembers of each of some sequences."""

    inputs: Tensor  # [sequences, taps - 1, channels] the convolution's last inputs
    state: Tensor  # [sequences, heads, key dim, value dim] in fp32. It is empty without a recurrence.


def mix(x: Tensor, mixer: Mixer, forest: Forest) -> Tensor:
    """From `x` [tokens, channels] to the convolution's output or, if there is a recurrence, that of its heads."""
    return _mix(x, mixer, forest, False)[0]


def mix_with_states(x: Tensor, mixer: Mixer, forest: Forest, initial: States | None = None) -> tuple[Tensor, States]:
    """`mix`, and the states at the end of each segment. The forest's roots go on from `initial`, which has one each."""
    output, state = _mix(x, mixer, forest, True, initial)
    tails = _convolution_rows(forest, mixer.weight.shape[2], x.device, initial is not None)[2]
    inputs = _with_earlier(x.to(output.dtype), initial)[tails]
    return output, States(inputs, x.new_empty(len(tails), 0, dtype=torch.float32) if state is None else state)


def step_(x: Tensor, mixer: Mixer, states: States, slots: Tensor) -> Tensor:
    """`mix` for one more token of each sequence. It advances the rows `slots` of `states` in place."""
    window, recurrence = torch.cat([states.inputs[slots], x[:, None].to(states.inputs.dtype)], dim=1), mixer.recurrence
    states.inputs[slots] = window[:, 1:]
    with no_autocast(x):
        x = (window.float() * mixer.weight[:, 0].T.to(window.dtype)).sum(dim=1)
        x = (x if mixer.bias is None else x + mixer.bias).to(window.dtype)
        if recurrence is None:
            return x
        # The states are large and stay where they are. Zeros in the other rows leave those states unchanged.
        inputs = recurrence.inputs(x)
        by_slot = (y.new_zeros(len(states.state), *y.shape[1:]).index_copy_(0, slots, y) for y in inputs)
        output = linear_attention.step_(states.state, Inputs(*by_slot), recurrence.delta)
        return recurrence.finish(output.index_select(0, slots), inputs.value)


def _mix(
    x: Tensor, mixer: Mixer, forest: Forest, with_states: bool, initial: States | None = None
) -> tuple[Tensor, Tensor | None]:
    x, recurrence = x.to(compute_dtype(x)), mixer.recurrence
    if recurrence is None:
        return _convolve(x, mixer, forest, initial), None
    is_fused = linear_attention_fla.is_usable(x, recurrence.key_dim, recurrence.delta, recurrence.log_decay)
    attend = (linear_attention_fla if is_fused else linear_attention).attend

    def run(x: Tensor, log_decay: Tensor, strength: Tensor) -> tuple[Tensor, Tensor | None]:
        with no_autocast(x):
            convolved = _convolve(x, mixer, forest, initial)
            inputs = recurrence._replace(log_decay=log_decay, strength=strength).inputs(convolved)
            output, states = attend(inputs, forest, recurrence.delta, with_states, initial.state if initial else None)
            return recurrence.finish(output, inputs.value), states

    tensors = x, recurrence.log_decay, recurrence.strength
    if is_fused or not torch.is_grad_enabled():
        return run(*tensors)
    # The plain form would keep some fifteen times its input, in fp32.
    return checkpoint(run, *tensors, use_reentrant=False, preserve_rng_state=False)


@lru_cache(maxsize=64)
def _convolution_rows(forest: Forest, taps: int, device: torch.device, goes_on: bool) -> tuple[Tensor, ...]:
    """Three indices. The first puts each segment after the `taps - 1` tokens before it, and the second picks the
    tokens out of the convolution of that. The third has each segment's last inputs. They index `_with_earlier`.
    """
    tails, rows, kept, length = list[np.ndarray](), [], [], 0
    earlier = (forest.tokens + goes_on * (root * (taps - 1) + np.arange(taps - 1)) for root in count())
    for segment in forest.segments:
        before = tails[segment.parent] if segment.parent >= 0 else next(earlier)
        rows.append(np.concatenate([before, np.arange(segment.start, segment.end)]))
        tails.append(rows[-1][len(segment) :])
        kept.append(np.arange(length, length + len(segment)))
        length += len(rows[-1])
    indices = np.concatenate(rows), np.concatenate(kept), np.stack(tails)
    return tuple(torch.from_numpy(x).to(device, non_blocking=True) for x in indices)


def _with_earlier(x: Tensor, initial: States | None) -> Tensor:
    """`x`, and then the inputs that come before the roots: a row of zeros, unless they go on from `initial`."""
    return torch.cat([x, initial.inputs.flatten(0, 1).to(x.dtype)]) if initial else F.pad(x, (0, 0, 0, 1))


def _convolve(x: Tensor, mixer: Mixer, forest: Forest, initial: States | None) -> Tensor:
    rows, kept, _ = _convolution_rows(forest, mixer.weight.shape[2], x.device, initial is not None)
    # As an image one pixel wide with its channels last, the tokens need no transposing.
    image = _with_earlier(x, initial).index_select(0, rows)[None, :, None].permute(0, 3, 1, 2)
    bias = None if mixer.bias is None else mixer.bias.to(x.dtype)
    output = F.conv2d(image, mixer.weight[..., None].to(x.dtype), bias, groups=x.shape[1])
    return output.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, kept)
