"""SwiGLU, and a gated MLP that can take a long run of tokens in chunks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from skylift.devices import npu
from skylift.ops.kernels import Kernel


def plain_swiglu(joined: torch.Tensor) -> torch.Tensor:
    gate, up = joined.chunk(2, dim=-1)
    return F.silu(gate) * up


def _ascend(joined: torch.Tensor) -> torch.Tensor:
    return npu.library().npu_swiglu(joined.contiguous(), dim=-1)


_ASCEND = Kernel("Ascend SwiGLU", npu.holds, lambda make, n: (_ascend, plain_swiglu, [make(50 * n, 128 * n)]))


def is_fused(device: torch.device) -> bool:
    return _ASCEND.fits(device)


def swiglu(joined: torch.Tensor) -> torch.Tensor:
    """[..., gate and up side by side]. Ascend's kernel takes no empty tensor."""
    return _ascend(joined) if joined.numel() and _ASCEND.takes(joined) else plain_swiglu(joined)


class GatedMlp(nn.Module):
    """Takes over a model's own layers, under their names.

    With `chunk`, the wide activations exist for only that many tokens at a time, and are computed again going backward.
    """

    def __init__(self, layers: dict[str, nn.Module], activation: Any, is_swiglu: bool, chunk: int) -> None:
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.activation, self._is_swiglu, self._chunk = activation, is_swiglu, chunk

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if not self._chunk or hidden_states.shape[-2] <= self._chunk:
            return self._whole(hidden_states)
        parts = hidden_states.split(self._chunk, dim=-2)
        return torch.cat([checkpoint(self._whole, part, use_reentrant=False) for part in parts], dim=-2)

    def _whole(self, x: torch.Tensor) -> torch.Tensor:
        layers: Any = self
        parts = [layers.gate_up_proj(x)] if hasattr(self, "gate_up_proj") else [layers.gate_proj(x), layers.up_proj(x)]
        if self._is_swiglu and _ASCEND.takes(parts[0]):
            return layers.down_proj(swiglu(torch.cat(parts, dim=-1) if len(parts) == 2 else parts[0]))
        gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=-1)
        return layers.down_proj(self.activation(gate) * up)
