"""The optimizer's moments between steps: in bf16 or 8 bits, offloaded to host memory, or both.

In 8 bits each block of 256 values has a scale, and values are rounded on a power curve so that small ones keep their
precision. Rounding a restored moment changes nothing in either type, so a checkpoint can hold fp32 and lose nothing.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from skylift.devices import Device
from skylift.devices.host_copies import HostCopies
from skylift.ops.stochastic_rounding import to_bf16

BLOCK = 256
_MIN_QUANTISED = 4096  # A smaller tensor stays in fp32.


@dataclass(frozen=True)
class StoredMoment:
    shape: torch.Size
    values: torch.Tensor  # the moment in fp32 or bf16, or its 8-bit codes [blocks, BLOCK]
    scales: torch.Tensor | None = None  # [blocks, 1] if it is quantised

    def restore(self, device: torch.device) -> torch.Tensor:
        non_blocking = device.type != "cpu"  # The host would read a copy before it has arrived.
        values = self.values.to(device, non_blocking=non_blocking)
        if self.scales is None:
            return values.float()
        ratios = values.float() / torch.iinfo(values.dtype).max
        ratios = ratios * ratios.abs() if values.dtype == torch.int8 else ratios.square().square()
        blocks = ratios * self.scales.to(device, non_blocking=non_blocking)
        return blocks.flatten()[: self.shape.numel()].view(self.shape)


class OptimizerStateStore:
    def __init__(self, device: Device, states: str, on_host: bool) -> None:
        """`states` is as in `--optim.states`."""
        self.device, self._states = device, states
        self._copies = HostCopies(device) if on_host else None

    def store_moment(
        self, moment: torch.Tensor, is_second: bool, previous: StoredMoment | None, step: torch.Tensor | None = None
    ) -> StoredMoment:
        """`is_second` marks Adam's second moment, which is never negative. `previous` lends its pinned buffers."""
        tensors = [moment]
        if self._states == "bf16":
            tensors = [to_bf16(moment, moment.new_zeros(()) if step is None else step.to(moment.device))]
        elif self._states == "int8" and moment.numel() >= _MIN_QUANTISED:
            tensors = _quantise(moment, is_second)
        if self._copies:
            buffers: Any = (previous.values, previous.scales) if previous else map(self.device.host_like, tensors)
            tensors = [self._copies.start(buffer, x) for x, buffer in zip(tensors, buffers, strict=False)]
        return StoredMoment(moment.shape, *tensors)

    def finish(self) -> None:
        """Call it after the last moment of a step. Whatever the device does next follows the copies."""
        if self._copies:
            self._copies.finish()


def _quantise(moment: torch.Tensor, is_second: bool) -> list[torch.Tensor]:
    blocks = F.pad(moment.flatten(), (0, -moment.numel() % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    roots = (blocks.abs() / scales.clamp(min=1e-38)).sqrt()
    if is_second:  # Adam divides by it, so a positive value is never rounded down to zero.
        return [torch.maximum((roots.sqrt() * 255).round(), blocks.sign()).to(torch.uint8), scales]
    return [(roots * blocks.sign() * 127).round().to(torch.int8), scales]
