"""Linear layers for a few rows at a time on the CPU, as in decoding.

BLAS repacks the weight for every matmul, which with 32 rows takes a third of the time. oneDNN can prepack it once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from skylift import torch_compat

_ROWS = 32


class PrepackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias  # Some models read these directly.
        self._packed = torch_compat.onednn_pack_weight(layer.weight.detach(), _ROWS)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch_compat.onednn_linear(x, self._packed, self.bias)


def _can_pack(layer: Any) -> bool:
    plain = type(layer) is nn.Linear and not torch_compat.has_forward_hooks(layer)
    return plain and layer.weight.is_cpu and layer.weight.dtype == torch.float32 and layer.weight.numel() >= 2**16


def prepacked(layer: Any) -> nn.Module:
    """A layer with a prepacked copy of the current weight, or `layer` itself if it is small or not a plain Linear."""
    return PrepackedLinear(layer) if torch.backends.mkldnn.is_available() and _can_pack(layer) else layer


@contextmanager
def prepacked_linears(model: nn.Module) -> Iterator[None]:
    """Prepack the model's linear layers within this context. Their weights must not change meanwhile."""
    found = [(parent, name, x) for parent in model.modules() for name, x in parent.named_children() if _can_pack(x)]
    try:
        for parent, name, layer in found:
            setattr(parent, name, prepacked(layer))
        yield
    finally:
        for parent, name, layer in found:
            setattr(parent, name, layer)
