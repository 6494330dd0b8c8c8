"""Linear layers on the CPU: on the fastest matmul back end for training, and with prepacked weights for decoding.

A matmul first packs its weight, which with 32 rows takes a third of the time. oneDNN can prepack it once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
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
    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias  # Some models read these directly.
        self._packed = torch_compat.onednn_pack_weight(layer.weight.detach().to(dtype), _ROWS)
        self._bias, self._dtype = None if layer.bias is None else layer.bias.detach().to(dtype), dtype

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not x.numel() or (self._dtype != torch.float32 and not torch.is_autocast_enabled("cpu")):
            return nn.functional.linear(x, self.weight, self.bias)
        return torch_compat.onednn_linear(x.to(self._dtype), self._packed, self._bias)


def can_prepack(dtype: torch.dtype) -> bool:
    in_bf16 = dtype == torch.bfloat16 and cpu_matmuls.has_bf16()
    return in_bf16 or (dtype == torch.float32 and torch.backends.mkldnn.is_available())


def _is_worth_packing(layer: Any) -> bool:
    plain = is_plain_linear(layer) and not torch_compat.has_forward_hooks(layer)
    return plain and layer.weight.is_cpu and layer.weight.numel() >= matmul_cpu.MIN_WEIGHTS


def prepacked(layer: Any, dtype: torch.dtype) -> nn.Module:
    """A layer with a prepacked copy of the current weight, or `layer` itself if it is small or not a plain Linear."""
    return PrepackedLinear(layer, dtype) if _is_worth_packing(layer) else layer


@contextmanager
def prepacked_linears(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Prepack the model's linear layers within this context. Their weights must not change meanwhile."""
    found = [(up, name, x) for up in model.modules() for name, x in up.named_children() if _is_worth_packing(x)]
    try:
        for parent, name, layer in found:
            setattr(parent, name, PrepackedLinear(layer, dtype))
        yield
    finally:
        for parent, name, layer in found:
            setattr(parent, name, layer)
