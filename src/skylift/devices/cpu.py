"""The CPU.

glibc gives every large block back to the kernel when it is freed, so each step would fault all its activations in
again, page by page. Keeping freed memory in the heap removes that cost.
"""

import ctypes
import json
import mmap
import os
import platform
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal

import psutil
import torch

from skylift.devices import cpu_matmuls
from skylift.devices.base import Device
from skylift.devices.kinds import HOST_NAME, KINDS

_BF16_WIDTH = 512
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
# For cgroup v2 and v1: the file with the limit, the file of statistics, and the statistic for memory in use.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


class Cpu(Device):
    torch_device = torch.device("cpu")
    api = torch.cpu
    compiles = False
    overcommits = True
    saturation_tokens = 1024
    backend = KINDS["cpu"].backend
    is_host = True

    def __init__(self, index: int | None = None) -> None:
        keep_freed_memory()

    @classmethod
    def available(cls) -> bool:
        return True

    def name(self) -> str:
        return f"{HOST_NAME} ({torch.get_num_threads()} threads)"

    def prefers_bf16(self, width: int = 0) -> bool:
        """AMX is several times as fast as fp32. AVX512-BF16 is at best twice, and only for a wide model."""
        return cpu_matmuls.has_amx() or (width >= _BF16_WIDTH and cpu_matmuls.prefers_bf16())

    def fp8(self) -> Literal["emulated"]:
        return "emulated"

    def total_bytes(self) -> int:
        return min([psutil.virtual_memory().total, *(limit for limit, _ in _container_memory())])

    def free_bytes(self) -> int:
        free = [psutil.virtual_memory().available, *(limit - used for limit, used in _container_memory())]
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit != resource.RLIM_INFINITY:
            free.append(limit - psutil.Process().memory_info().vms)
        return max(0, min(free))

    @staticmethod
    def peak_bytes() -> int:
        status = Path("/proc/self/status")  # getrusage would count the parent process's peak too.
        if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
            return 1024 * int(found[1])
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    @contextmanager
    def profiling(self, trace: Path) -> Iterator[dict[str, Any]]:
        snapshot: dict[str, Any] = {}
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
            yield snapshot
        profiler.export_chrome_trace(str(trace))
        events = [x for x in json.loads(trace.read_bytes())["traceEvents"] if x.get("name") == "[memory]"]
        timeline = [(x["ts"], x["args"]["Total Allocated"]) for x in events]
        snapshot |= {"peak_resident_bytes": self.peak_bytes(), "microseconds_and_bytes_allocated_in_the_step": timeline}

    def random_state(self) -> torch.Tensor:
        return torch.get_rng_state()

    def set_random_state(self, state: torch.Tensor) -> None:
        torch.set_rng_state(state)


@cache
def keep_freed_memory() -> None:
    """Tune glibc's allocator, unless the user has done so through its environment variables."""
    tuned_by_user = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or tuned_by_user:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        _prefer_huge_pages(libc, psutil.virtual_memory().available // 2)


def _prefer_huge_pages(libc: ctypes.CDLL, size: int) -> None:
    """Grow the heap now, in address space only, and ask for huge pages, which take one page fault for 512."""
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        aligned = ctypes.c_void_p(start + -start % mmap.PAGESIZE)
        libc.madvise(aligned, ctypes.c_size_t(size - mmap.PAGESIZE), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def _container_memory(root: Path = Path("/sys/fs/cgroup")) -> list[tuple[int, int]]:
    """[(limit, used)] in bytes if the container has a memory limit, and else []. The page cache is not counted."""
    for limit_name, stat_name, used_name in _CGROUP_FILES:
        try:
            stats = dict(line.split() for line in (root / stat_name).read_text().splitlines())
            return [(int((root / limit_name).read_text()), int(stats[used_name]))]
        except (OSError, KeyError, ValueError):  # another cgroup version, or the limit is "max"
            continue
    return []
