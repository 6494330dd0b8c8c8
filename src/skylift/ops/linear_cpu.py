"""Linear layers on the CPU: on the fastest matmul back end for training, and with prepacked weights for decoding.

A matmul first packs its weight, which with 32 rows takes a third of the time. oneDNN can prepack it once.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from skylift import torch_compat
from skylift.devices import cpu_matmuls
from skylift.ops import matmul_cpu

_ROWS = 32


class CpuLinear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return matmul_cpu.linear(input, self.weight, self.bias)


def is_plain_linear(layer: Any) -> bool:
    """Whether it does nothing but apply its weight and bias."""
    return type(layer) in (nn.Linear, CpuLinear)


class PrepackedLinear(nn.Module):
    """One or more linear layers as a single matmul, whose result has their outputs side by side."""

    def __init__(self, layers: list[nn.Linear], dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = layers[0].weight, layers[0].bias  # Some models read these directly.
        self.widths, self._dtype = [len(x.weight) for x in layers], dtype
        self._packed = torch_compat.onednn_pack_weight(torch.cat([x.weight.detach().to(dtype) for x in layers]), _ROWS)
        self._bias = None if self.bias is None else torch.cat([x.bias.detach().to(dtype) for x in layers])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if len(self.widths) == 1 and self._dtype != torch.float32 and not torch.is_autocast_enabled("cpu"):
            return nn.functional.linear(x, self.weight, self.bias)  # The model wants this layer in fp32.
        if not x.numel():
            return x.new_empty(*x.shape[:-1], sum(self.widths), dtype=self._dtype)
        return torch_compat.onednn_linear(x.to(self._dtype), self._packed, self._bias)


class Projections:
    """A mixin for a module in which several linear layers read one input. Decoding joins them."""

    projections: tuple[str, ...]  # their names
    joined: PrepackedLinear | None = None

    def project(self, x: torch.Tensor) -> list[torch.Tensor]:
        if self.joined is None:
            return [getattr(self, name)(x) for name in self.projections]
        return list(self.joined.forward(x).split(self.joined.widths, dim=-1))


def can_prepack(dtype: torch.dtype) -> bool:
    in_bf16 = dtype == torch.bfloat16 and cpu_matmuls.has_bf16()
    return in_bf16 or (dtype == torch.float32 and torch.backends.mkldnn.is_available())


def _is_worth_packing(layer: Any) -> bool:
    plain = is_plain_linear(layer) and not torch_compat.has_forward_hooks(layer)
    return plain and layer.weight.is_cpu and layer.weight.numel() >= matmul_cpu.MIN_WEIGHTS


def prepacked(layer: Any, dtype: torch.dtype) -> nn.Module:
    """A layer with a prepacked copy of the current weight, or `layer` itself if it is small or not a plain Linear."""
    return PrepackedLinear([layer], dtype) if _is_worth_packing(layer) else layer


@contextmanager
def prepacked_linears(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Prepack the model's linear layers within this context. Their weights must not change meanwhile."""
    with ExitStack() as undo:
        for parent in list(model.modules()):
            layers: dict[str, Any] = {name: x for name, x in parent.named_children() if _is_worth_packing(x)}
            names = parent.projections if isinstance(parent, Projections) else ()
            if names and set(names) <= layers.keys() and len({layers[x].bias is None for x in names}) == 1:
                vars(parent)["joined"] = PrepackedLinear([layers.pop(name) for name in names], dtype)  # not a child
                undo.callback(vars(parent).pop, "joined")
            for name, layer in layers.items():
                setattr(parent, name, PrepackedLinear([layer], dtype))
                undo.callback(setattr, parent, name, layer)
        yield
