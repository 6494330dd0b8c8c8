"""Profiling a step: a trace for Perfetto, a memory snapshot, and a table of the top costs."""

import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from skylift.console import say
from skylift.devices import Device
from skylift.devices.kinds import COLLECTIVE_WORDS, is_kernel
from skylift.distributed.world import World
from skylift.files import write_text

_COLLECTIVE = re.compile("|".join(COLLECTIVE_WORDS), re.IGNORECASE)
_TOP = 15
_ALL_KEPT = 8  # with more ranks than this, only the first and the slowest keep their files


@contextmanager
def profiled(folder: Path, device: Device, world: World) -> Iterator[None]:
    """The slowest rank is the one that waits least for the others."""
    folder.mkdir(parents=True, exist_ok=True)
    trace, memory = (folder / f"rank-{world.rank}.{name}.json" for name in ("trace", "memory"))
    with device.profiling(trace) as snapshot:
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
    with world.long_task():
        events = json.loads(trace.read_bytes())
        costs = own_times(events["traceEvents"] if isinstance(events, dict) else events, device.is_host)
        write_text(memory, json.dumps(snapshot, default=str))
    waiting = min(seconds, sum(cost for name, cost in costs.items() if _COLLECTIVE.search(name)))
    busy = world.all_gather_object(seconds - waiting)
    slowest = busy.index(max(busy))
    if world.size > _ALL_KEPT and world.rank not in (0, slowest):
        trace.unlink()
        memory.unlink()
    if world.rank == 0:
        lines = [f"{seconds:.3f} s in all, of which {waiting:.3f} s in collectives, on rank 0. Its top costs:"]
        lines += [f"{cost:9.3f} s {cost / seconds:4.0%}  {name[:100]}" for name, cost in costs.most_common(_TOP)]
        if world.size > 1:
            lines.append(f"The slowest rank is {slowest}, busy for {max(busy):.3f} s. The mean is {fmean(busy):.3f} s.")
        write_text(folder / "summary.txt", "\n".join(lines) + "\n")
        say("\n".join([*lines, f"The traces are in {folder}. Perfetto opens them."]))


def own_times(events: list[dict[str, Any]], on_host: bool) -> Counter[str]:
    """Seconds by name, without those of nested events: of a device's kernels where the trace marks any."""
    spans = [x for x in events if x.get("ph") == "X" and x.get("cat") not in ("Trace", "overhead")]
    kernels = [x for x in spans if is_kernel(x)]
    threads: dict[Any, list[tuple[float, float, str]]] = defaultdict(list)
    for event in spans if on_host else kernels or spans:
        threads[event.get("pid"), event.get("tid")].append((float(event["ts"]), -float(event["dur"]), event["name"]))
    costs: Any = Counter()
    for thread in threads.values():
        around: list[tuple[float, str]] = []
        for start, minus, name in sorted(thread):
            while around and around[-1][0] <= start:
                around.pop()
            costs[name] -= minus / 1e6
            if around:
                costs[around[-1][1]] += minus / 1e6
            around.append((start - minus, name))
    return costs
