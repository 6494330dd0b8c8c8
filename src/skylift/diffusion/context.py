"""Context parallelism for a diffusers model, by hooks on the one loaded instance.

Each rank takes a run of the picture's tokens where they enter the model, and all get the whole prediction where it
leaves. The prompt's tokens, and any sound, are on every rank. In between, the ranks meet only in attention, whose call
of torch's `scaled_dot_product_attention` is redirected while an attention module runs.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skylift.diffusion.context_attention import SplitAttention
from skylift.distributed.mesh import Mesh
from skylift.errors import SkyliftError


@dataclass(frozen=True)
class Cut:
    """A tensor with an entry for each of the picture's tokens, of which a rank keeps its own."""

    module: str  # a pattern for its path; "" is the model
    dim: int  # of the tokens. A tensor without it is left alone
    value: str | int | None = None  # the name of an argument, an index into the output, or None for the output
    flatten: bool = False  # whether the tokens are still a grid, from `dim` on


@dataclass(frozen=True)
class ContextPlan:
    cuts: tuple[Cut, ...]
    attention: tuple[str, ...]  # patterns for the modules in which the picture's tokens see each other, and any text
    text_first: bool = False  # whether the text's tokens come before the picture's there
    cross_attention: tuple[str, ...] = ()  # those in which only other tokens look at the picture's
    output: str = "proj_out"


class ContextParallel:
    def __init__(self, model: nn.Module, plan: ContextPlan, mesh: Mesh) -> None:
        self._mesh, self._axis = mesh, mesh.context
        self._lengths: list[int] = []  # each rank's tokens in the pass under way
        for cut in plan.cuts:
            for module in _matching(model, cut.module):
                if isinstance(cut.value, str):
                    names = list(inspect.signature(module.forward).parameters)
                    module.register_forward_pre_hook(partial(self._cut_input, cut, names), with_kwargs=True)
                else:
                    module.register_forward_hook(partial(self._cut_output, cut))
        for patterns, has_queries in ((plan.attention, True), (plan.cross_attention, False)):
            for module in _matching(model, *patterns):
                mode = _Redirect(partial(self._attend, plan.text_first, has_queries))
                module.register_forward_pre_hook(mode.start)
                module.register_forward_hook(mode.stop, always_call=True)
        model.get_submodule(plan.output).register_forward_hook(self._gather)

    def _own(self, x: Any, cut: Cut) -> Any:
        if x is None or x.ndim <= cut.dim:
            return x
        x = x.flatten(cut.dim) if cut.flatten else x
        each, rest = divmod(x.shape[cut.dim], self._axis.size)
        self._lengths = [each + (rank < rest) for rank in range(self._axis.size)]
        return x.split(self._lengths, cut.dim)[self._axis.index].clone()  # A view would keep the whole alive.

    def _cut_input(self, cut: Cut, names: list[str], _: nn.Module, args: Any, kwargs: Any) -> Any:
        if cut.value in kwargs:
            return args, kwargs | {cut.value: self._own(kwargs[cut.value], cut)}
        own = (self._own(x, cut) if name == cut.value else x for name, x in zip(names, args, strict=False))
        return tuple(own), kwargs

    def _cut_output(self, cut: Cut, _: nn.Module, __: Any, output: Any) -> Any:
        if cut.value is None:
            return self._own(output, cut)
        return tuple(self._own(x, cut) if index == cut.value else x for index, x in enumerate(output))

    def _gather(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        longest = self._lengths[0]
        padded = nn.functional.pad(output, (0, 0, 0, longest - output.shape[1]))
        parts = self._axis.all_gather(padded, dim=1).split(longest, dim=1)
        return torch.cat([part[:, :length] for part, length in zip(parts, self._lengths, strict=True)], dim=1)

    def _attend(self, text_first: bool, has_queries: bool, *args: Any, **kwargs: Any) -> Tensor:
        return SplitAttention(self._mesh, self._lengths, text_first, has_queries)(*args, **kwargs)


def _matching(model: nn.Module, *patterns: str) -> Iterator[nn.Module]:
    """A star in a pattern does not cross a dot."""
    for path, module in model.named_modules():
        if any(fnmatchcase(path, pattern) and path.count(".") == pattern.count(".") for pattern in patterns):
            yield module


class _Redirect(TorchFunctionMode):
    """From `start` to `stop`, `attend` takes the place of torch's attention on this thread."""

    def __init__(self, attend: Any) -> None:
        super().__init__()
        self._attend, self._was_called = attend, False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.scaled_dot_product_attention:
            function, self._was_called = self._attend, True
        return function(*args, **(kwargs or {}))

    def start(self, *_: Any) -> None:
        self._was_called = False
        self.__enter__()

    def stop(self, _: nn.Module, __: Any, output: Any) -> None:
        self.__exit__(None, None, None)
        if output is not None and not self._was_called:  # There is no output after an exception.
            raise SkyliftError("--parallel.cp needs torch's own attention in diffusers. Unset DIFFUSERS_ATTN_BACKEND.")
