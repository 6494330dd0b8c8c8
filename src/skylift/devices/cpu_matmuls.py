"""Which of torch's matmul back ends is fastest on this CPU: its BLAS or oneDNN, in fp32 or bf16.

MKL, the BLAS of torch's x86 builds, leaves AVX-512 unused on AMD's CPUs, where oneDNN can be twice as fast. The back
ends are timed once and the result is kept in the cache, so that every run on a machine rounds in the same way.
"""

import json
import math
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from skylift.files import cache_root, fingerprint
from skylift.torch_compat import onednn_linear

VERSION = 1  # of the file of rates
_ONEDNN_GAIN, _BF16_GAIN = 1.08, 1.4  # Less than this may be noise, or is not worth bf16's casts and rounding.
_ROWS, _INPUTS, _OUTPUTS, _ROUNDS = 600, 576, 1536, 9


class Rates(NamedTuple):
    """In FLOP/s, and 0 for a back end that this CPU lacks."""

    blas: float
    onednn: float
    bf16: float


@cache
def _cpu_info() -> dict[str, str]:
    """Linux's description of the first core. It is empty on other systems."""
    file = Path("/proc/cpuinfo")
    lines = file.read_text().partition("\n\n")[0].splitlines() if file.exists() else []
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def has_amx() -> bool:
    return "amx_bf16" in _cpu_info().get("flags", "")


def has_bf16() -> bool:
    """Whether it has instructions for bf16 matmuls. Other CPUs emulate them."""
    return torch.backends.mkldnn.is_available() and (has_amx() or "avx512_bf16" in _cpu_info().get("flags", ""))


def prefers_onednn() -> bool:
    return rates().onednn > _ONEDNN_GAIN * rates().blas


def prefers_bf16() -> bool:
    return has_bf16() and rates().bf16 > _BF16_GAIN * max(rates().blas, rates().onednn)


@cache
def rates() -> Rates:
    """One process measures, and the others on the machine wait for its result."""
    cpu = [platform.machine(), torch.__version__, *map(_cpu_info().get, ("model name", "cpu family", "model", "flags"))]
    file = cache_root(None) / f"matmuls-v{VERSION}" / f"{fingerprint(cpu)}.json"
    with ExitStack() as stack:
        with suppress(OSError, TypeError, ValueError):  # There is none yet, or the cache cannot be used.
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))
            return Rates(**{name: float(rate) for name, rate in dict(json.loads(file.read_bytes())).items()})
        with ThreadPoolExecutor(1) as thread:  # A new thread is free of the caller's autocast.
            measured = thread.submit(_measure).result()
        with suppress(OSError):
            file.write_text(json.dumps(measured._asdict()))
        return measured


def _measure() -> Rates:
    """The back ends take turns, so that a busy moment slows them all. Each counts at its best."""
    x, weight = torch.ones(_ROWS, _INPUTS, device="cpu"), torch.ones(_OUTPUTS, _INPUTS, device="cpu")
    half_x, half_weight = x.bfloat16(), weight.bfloat16()
    calls: dict[str, Callable[[], Any]] = {"blas": lambda: x @ weight.T}
    if torch.backends.mkldnn.is_available():
        calls["onednn"] = lambda: onednn_linear(x, weight, None)
    if has_bf16():
        calls["bf16"] = lambda: half_x @ half_weight.T
    seconds = dict.fromkeys(Rates._fields, math.inf)
    for name, call in list(calls.items()) * _ROUNDS:
        start = time.perf_counter()
        with suppress(RuntimeError, AttributeError):  # Not every build of oneDNN has this op.
            call()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    return Rates(*(2 * _ROWS * _INPUTS * _OUTPUTS / each for each in seconds.values()))
