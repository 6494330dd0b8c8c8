"""A linear layer whose three matmuls run in MXFP8 on Ascend 950: e4m3, with a power-of-two scale for each 32.

The calls are those of mindspeed/fsdp/quantization/module/linear_mxfp8.py in Ascend/MindSpeed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from skylift.devices import npu
from skylift.ops.kernels import Kernel
from skylift.ops.precision import compute_dtype


def _matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.T`. Blocks run along the dim that is summed over, and their scales come in pairs."""
    library, dtype = npu.library(), left.dtype
    (left, left_scales), (right, right_scales) = (
        library.npu_dynamic_mx_quant(F.pad(x, (0, -x.shape[1] % 64)).contiguous(), dst_type=torch.float8_e4m3fn)
        for x in (left, right)
    )
    e8m0 = library.float8_e8m0fnu
    options = {"output_dtype": dtype, "scale_dtype": e8m0, "pertoken_scale_dtype": e8m0, "group_sizes": [1, 1, 32]}
    return library.npu_quant_matmul(left, right.T, right_scales.transpose(0, 1), pertoken_scale=left_scales, **options)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows, weight)
        return _matmul(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        rows, weight = ctx.saved_tensors
        return _matmul(grad, weight.T), _matmul(grad.T, rows.T) if ctx.needs_input_grad[1] else None


_KERNEL = Kernel(
    "Ascend MXFP8 matmul",
    lambda device: npu.is_npu(device) and npu.has_mxfp8(device.index),
    lambda randn, size: (_Linear.apply, F.linear, [randn(100 * size, 128 * size), randn(96 * size, 128 * size)]),
    (torch.bfloat16,),
    tolerance=0.1,
)


class MxLinear(nn.Linear):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.to(compute_dtype(input)).flatten(0, -2)
        if not _KERNEL.usable_for(rows):
            return super().forward(input)
        output = _Linear.apply(rows, self.weight.to(rows.dtype)).unflatten(0, input.shape[:-1])
        return output if self.bias is None else output + self.bias.to(rows.dtype)
