"""The optimizer's moments between steps: in 8 bits, in host memory, or both.

In 8 bits each block of 256 has a scale, and values are rounded on a power curve so that small ones keep their
precision. Rounding what was restored gives the same codes, so a checkpoint can hold plain fp32 and lose nothing.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from skylift.devices import Device

BLOCK = 256
_LEAST = 4096  # a smaller tensor stays in fp32


@dataclass(frozen=True)
class Kept:
    values: torch.Tensor
    scales: torch.Tensor | None
    shape: torch.Size

    def restored(self, device: torch.device) -> torch.Tensor:
        waits = device.type == "cpu"
        values = self.values.to(device, non_blocking=not waits)
        if self.scales is None:
            return values
        shares = values.float() / torch.iinfo(values.dtype).max
        shares = shares * shares.abs() if values.dtype == torch.int8 else shares.square().square()
        blocks = shares * self.scales.to(device, non_blocking=not waits)
        return blocks.flatten()[: self.shape.numel()].view(self.shape)


@dataclass(frozen=True)
class OptimizerStateStore:
    device: Device
    int8: bool
    on_host: bool

    def keep(self, moment: torch.Tensor, is_square: bool, before: Kept | None) -> Kept:
        """In the memory of `before`, if there is one."""
        parts = _rounded(moment, is_square) if self.int8 and moment.numel() >= _LEAST else [moment]
        if self.on_host:
            homes = [before.values, before.scales] if before else [self.device.host_like(part) for part in parts]
            parts = [
                home.copy_(x, non_blocking=True) for home, x in zip(homes, parts, strict=False) if home is not None
            ]
        return Kept(parts[0], parts[1] if len(parts) > 1 else None, moment.shape)


def _rounded(moment: torch.Tensor, is_square: bool) -> list[torch.Tensor]:
    blocks = F.pad(moment.flatten(), (0, -moment.numel() % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    roots = (blocks.abs() / scales.clamp(min=1e-38)).sqrt()
    if is_square:  # never down to zero, which would be divided by
        return [torch.maximum((roots.sqrt() * 255).round(), blocks.sign()).to(torch.uint8), scales]
    return [(roots * blocks.sign() * 127).round().to(torch.int8), scales]
