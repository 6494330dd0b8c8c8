"""Whether torch's fused AdamW is usable on a device."""

from functools import partial

import torch

from skylift.devices import npu
from skylift.ops.kernels import Case, Kernel, Randn


def _two_step_update(fused: bool, weight: torch.Tensor, *grads: torch.Tensor) -> torch.Tensor:
    parameter = weight.clone()
    optimizer = torch.optim.AdamW([parameter], lr=0.1, weight_decay=0.3, fused=fused, foreach=False)
    for parameter.grad in grads:
        optimizer.step()
    return parameter - weight


def _case(randn: Randn, size: int) -> Case:
    weight_and_grads = [randn(64 * size, 256 * size).detach() for _ in range(3)]
    return partial(_two_step_update, True), partial(_two_step_update, False), weight_and_grads


FUSED = Kernel("AdamW", lambda _: True, _case, (torch.float32,))


def supports_grad_scale(device: torch.device) -> bool:
    """Ascend's kernel accepts `grad_scale` and `found_inf`, but ignores both (FusedAdamWKernelNpuOpApi.cpp)."""
    return not npu.is_npu(device) and FUSED.usable(device, torch.float32)
