"""SwiGLU, and a gated MLP that can process a long sequence in chunks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from skylift.devices import npu
from skylift.ops.kernels import Case, Kernel, Randn, is_cpu
from skylift.ops.linear_cpu import Projections
from skylift.torch_compat import silu_backward


def reference_swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def _ascend(gate_up: torch.Tensor) -> torch.Tensor:
    return npu.library().npu_swiglu(gate_up.contiguous(), dim=-1)


_ASCEND = Kernel("Ascend SwiGLU", npu.is_npu, lambda randn, n: (_ascend, reference_swiglu, [randn(50 * n, 128 * n)]))


class _OnCpu(torch.autograd.Function):
    """Keeps only its inputs. Autograd would also keep the activation, which is an eighth of a block's memory."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        return silu_backward(grad, gate).mul_(up), F.silu(gate).mul_(grad)


def _cpu_case(randn: Randn, size: int) -> Case:
    return _OnCpu.apply, lambda gate, up: F.silu(gate) * up, [randn(50 * size, 128 * size) for _ in range(2)]


_CPU = Kernel("SwiGLU", is_cpu, _cpu_case)


def is_fused(device: torch.device) -> bool:
    """Whether `swiglu` is one kernel."""
    return _ASCEND.runs_on(device)


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    """`gate_up` is [..., 2 * width]: the gate, then the up projection. Ascend's kernel rejects empty tensors."""
    return _ascend(gate_up) if gate_up.numel() and _ASCEND.usable_for(gate_up) else reference_swiglu(gate_up)


class GatedMlp(Projections, nn.Module):
    """Replaces a model's MLP, and keeps its linear layers under the same names.

    With `chunk`, it runs that many tokens at a time under activation checkpointing, so the wide activations stay small.
    """

    def __init__(self, layers: dict[str, nn.Module], activation: Any, is_swiglu: bool, chunk: int) -> None:
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.activation, self._is_swiglu, self._chunk = activation, is_swiglu, chunk
        self.projections = ("gate_up_proj",) if "gate_up_proj" in layers else ("gate_proj", "up_proj")

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if not self._chunk or hidden_states.shape[-2] <= self._chunk:
            return self._mlp(hidden_states)
        parts = hidden_states.split(self._chunk, dim=-2)
        return torch.cat([checkpoint(self._mlp, part, use_reentrant=False) for part in parts], dim=-2)

    def _mlp(self, x: torch.Tensor) -> torch.Tensor:
        layers: Any = self
        parts = self.project(x)
        if self._is_swiglu and _ASCEND.usable_for(parts[0]):
            return layers.down_proj(swiglu(torch.cat(parts, dim=-1) if len(parts) == 2 else parts[0]))
        gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=-1)
        if self._is_swiglu and gate.requires_grad and not torch.compiler.is_compiling() and _CPU.usable_for(gate):
            return layers.down_proj(_OnCpu.apply(gate, up))
        return layers.down_proj(self.activation(gate) * up)
