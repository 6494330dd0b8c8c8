"""Frozen weights that stay in 4 or 8 bits, under LoRA. Each is dequantised when it is used, in both passes.

A weight [..., out, in] is kept in parts that have its leading dims, so it can be sharded by rows and by experts:
`codes` are bytes, `scales` has one number for each group of a row, and integers may have such `zeros` too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from skylift.ops import nf4
from skylift.ops.precision import compute_dtype

PARTS = ("codes", "scales", "zeros")


@dataclass(frozen=True)
class IntegerFormat:
    """A weight is (code - zero) * scale. Without stored zeros, zero is the middle code."""

    bits: int  # 4, with the first of two codes in the high half of a byte, or 8
    groups: int  # in a row
    scale_dtype: torch.dtype
    has_zeros: bool

    def empty_parts(self, shape: torch.Size) -> dict[str, Tensor]:
        sizes = [(shape[-1] * self.bits // 8, torch.uint8), (self.groups, self.scale_dtype), (self.groups, torch.uint8)]
        named = zip(PARTS[: 2 + self.has_zeros], sizes, strict=False)
        return {name: torch.empty(*shape[:-1], size, dtype=dtype, device="meta") for name, (size, dtype) in named}

    def dequantise(self, dtype: torch.dtype, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        """The product is rounded to the scales' type, as by the libraries that made the weights."""
        codes = torch.stack([codes // 16, codes % 16], dim=-1) if self.bits == 4 else codes
        zero = 2 ** (self.bits - 1) if zeros is None else zeros[..., None].to(scales.dtype)
        return codes.view(*scales.shape, -1).to(scales.dtype).sub_(zero).mul_(scales[..., None]).flatten(-2).to(dtype)


class PackedWeight(nn.Module):
    """It stands where the parameter of stacked experts stood, and tells its shape as that did."""

    def __init__(self, weight: Tensor, integers: IntegerFormat | None) -> None:
        """Without `integers` it is `weight` in NF4. With them its parts are left on the meta device, to be loaded."""
        super().__init__()
        parts = integers.empty_parts(weight.shape) if integers else nf4.quantise(weight.detach())
        for name, part in parts.items():
            self.register_parameter(name, nn.Parameter(part, requires_grad=False))
        self._names, self._integers, self.in_features = tuple(parts), integers, weight.shape[-1]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.get_parameter("codes").shape[:-1], self.in_features])

    def __len__(self) -> int:
        return self.shape[0]

    def multiply(self, x: Tensor, matmul: Callable[[Tensor, Tensor], Tensor], transposed: bool = False) -> Tensor:
        """`matmul(x, weight.mT)`, or without that transpose if the weight is stored `transposed`."""
        return _Matmul.apply(x, matmul, transposed, self._integers, *(getattr(self, name) for name in self._names))


class PackedLinear(PackedWeight):
    def __init__(self, layer: nn.Linear, integers: IntegerFormat | None) -> None:
        super().__init__(layer.weight, integers)
        self.out_features, self.bias = layer.out_features, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        output = self.multiply(x.to(compute_dtype(x)), torch.matmul)
        return output if self.bias is None else output + self.bias.to(output.dtype)


def _dequantise(integers: IntegerFormat | None, dtype: torch.dtype, *parts: Tensor) -> Tensor:
    return integers.dequantise(dtype, *parts) if integers else nf4.dequantise(parts[0], parts[1], dtype)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matmul: Any, transposed: bool, integers: Any, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)
        ctx.matmul, ctx.transposed, ctx.integers = matmul, transposed, integers
        weight = _dequantise(integers, x.dtype, *parts)
        return matmul(x, weight if transposed else weight.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.saved_tensors
        weight = _dequantise(ctx.integers, grad.dtype, *parts)
        return ctx.matmul(grad.contiguous(), weight.mT if ctx.transposed else weight), *[None] * (3 + len(parts))
