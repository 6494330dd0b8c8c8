"""The peak speed of the local device, from its data spec if we have one, and otherwise measured."""

import math
import time
from functools import cache

import torch

from skylift.devices import cpu_matmuls
from skylift.devices.base import Device
from skylift.devices.catalogue import DeviceSpec, published_spec


def peak_flops(device: Device, dtype: torch.dtype) -> tuple[float, bool]:
    """The peak FLOP/s, and whether that comes from a data spec."""
    if (spec := published_spec(device.name())) and dtype != torch.float32:
        return spec.flops, True
    flops = _measured_flops(device.torch_device, dtype)
    if device.is_host and dtype == torch.float32 and cpu_matmuls.prefers_onednn():
        flops *= cpu_matmuls.rates().onednn / cpu_matmuls.rates().blas
    return flops, False


def local_device_spec(device: Device, processes: int, width: int = 0) -> DeviceSpec:
    """The spec of one of `processes` local ranks. On a CPU they share the cores and memory. Bandwidth is a guess."""
    precision = device.precision(width=width)
    flops = peak_flops(device, torch.bfloat16 if precision == "bf16" else torch.float32)[0]
    ranks, link = (processes, 1e9) if device.is_host else (1, 100e9)
    limits = flops / ranks, device.total_bytes() / ranks, link, max(device.count(), ranks)
    traits = device.saturation_tokens, precision, device.compiles, device.is_host
    return DeviceSpec(device.name(), *limits, "measured here, but for its links", *traits)


@cache
def _measured_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s among square matmuls of doubling size, up to the first that takes 10 ms."""
    best = 0.0
    for size in (128 << doubling for doubling in range(7)):
        matrix, seconds = torch.ones(size, size, dtype=dtype, device=device), math.inf
        for _ in range(3):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds = min(seconds, time.perf_counter() - start)
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.01:
            break
    return best
