"""The optimizer's moments between steps: quantised to 8 bits, offloaded to host memory, or both.

In 8 bits each block of 256 values has a scale, and values are rounded on a power curve so that small ones keep their
precision. Quantising a restored moment gives the same codes again, so a checkpoint can hold fp32 and lose nothing.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from skylift.devices import Device

BLOCK = 256
_MIN_QUANTISED = 4096  # A smaller tensor stays in fp32.


@dataclass(frozen=True)
class StoredMoment:
    shape: torch.Size
    values: torch.Tensor  # the fp32 moment, or its 8-bit codes [blocks, BLOCK]
    scales: torch.Tensor | None = None  # [blocks, 1] if it is quantised

    def restore(self, device: torch.device) -> torch.Tensor:
        non_blocking = device.type != "cpu"  # The host would read a copy before it has arrived.
        values = self.values.to(device, non_blocking=non_blocking)
        if self.scales is None:
            return values
        ratios = values.float() / torch.iinfo(values.dtype).max
        ratios = ratios * ratios.abs() if values.dtype == torch.int8 else ratios.square().square()
        blocks = ratios * self.scales.to(device, non_blocking=non_blocking)
        return blocks.flatten()[: self.shape.numel()].view(self.shape)


@dataclass(frozen=True)
class OptimizerStateStore:
    device: Device
    int8: bool
    on_host: bool

    def store_moment(self, moment: torch.Tensor, is_second: bool, previous: StoredMoment | None) -> StoredMoment:
        """`is_second` marks Adam's second moment, which is never negative. `previous` lends its pinned buffers."""
        tensors = _quantise(moment, is_second) if self.int8 and moment.numel() >= _MIN_QUANTISED else [moment]
        if self.on_host:
            buffers: Any = (
                (previous.values, previous.scales) if previous else [self.device.host_like(x) for x in tensors]
            )
            tensors = [buffer.copy_(x, non_blocking=True) for buffer, x in zip(buffers, tensors, strict=False)]
        return StoredMoment(moment.shape, *tensors)


def _quantise(moment: torch.Tensor, is_second: bool) -> list[torch.Tensor]:
    blocks = F.pad(moment.flatten(), (0, -moment.numel() % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    roots = (blocks.abs() / scales.clamp(min=1e-38)).sqrt()
    if is_second:  # Adam divides by it, so a positive value is never rounded down to zero.
        return [torch.maximum((roots.sqrt() * 255).round(), blocks.sign()).to(torch.uint8), scales]
    return [(roots * blocks.sign() * 127).round().to(torch.int8), scales]
