"""Whether torch's fused AdamW may be used, and how."""

from functools import partial
from typing import Any

import torch

from skylift.devices import npu
from skylift.ops.kernels import Kernel, Make


def _two_steps(fused: bool, weight: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    moved = weight.clone()
    optimizer = torch.optim.AdamW([moved], lr=0.1, weight_decay=0.3, fused=fused, foreach=False)
    for moved.grad in (first, second):
        optimizer.step()
    return moved - weight


def _case(make: Make, size: int) -> tuple[Any, Any, list[torch.Tensor]]:
    return partial(_two_steps, True), partial(_two_steps, False), [make(64 * size, 256 * size).detach() for _ in "wgg"]


FUSED = Kernel("AdamW", lambda _: True, _case, (torch.float32,))


def heeds_scale_and_skip(device: torch.device) -> bool:
    """Ascend's kernel takes `grad_scale` and `found_inf`, and ignores both (FusedAdamWKernelNpuOpApi.cpp)."""
    return not npu.holds(device) and FUSED.usable(device, torch.float32)
