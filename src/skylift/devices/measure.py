"""The speed of the device at hand: its published figure if there is one, and else a measured one."""

import math
import time
from functools import cache

import torch

from skylift.devices.base import Device
from skylift.devices.catalogue import DeviceSpec, published


def peak_flops(device: Device, dtype: torch.dtype) -> tuple[float, bool]:
    """And whether that is published, and not measured."""
    if (sheet := published(device.name())) and dtype != torch.float32:
        return sheet.flops, True
    return _measured(device.torch_device, dtype), False


def of_this_machine(device: Device, processes: int) -> DeviceSpec:
    """Processes on a CPU divide its cores and its memory. The link is a guess."""
    precision = device.precision()
    flops = peak_flops(device, torch.bfloat16 if precision == "bf16" else torch.float32)[0]
    sharers, link = (processes, 1e9) if device.is_host else (1, 100e9)
    facts = flops / sharers, device.total_bytes() / sharers, link, max(device.count(), sharers)
    return DeviceSpec(device.name(), *facts, "measured here, but for its links", device.enough_tokens, precision)


@cache
def _measured(place: torch.device, dtype: torch.dtype) -> float:
    """The best of ever larger matmuls, up to the first that takes a hundredth of a second."""
    best = 0.0
    for size in (128 << doubling for doubling in range(7)):
        matrix, seconds = torch.ones(size, size, dtype=dtype, device=place), math.inf
        for _ in range(3):
            began = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds = min(seconds, time.perf_counter() - began)
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.01:
            break
    return best
