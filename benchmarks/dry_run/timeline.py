"""When each launch would start and end on an H100, by the roofline model. Every time here is an estimate."""

import bisect
import sys
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

# Assumed rates, for each second. None has been measured.
FLOPS = {
    "bf16": 680e12,
    "fp8": 2 * 680e12,  # the published peaks of the two are in this ratio
    "fp32": 50e12,  # without tensor cores, whose published peak is 67e12
    "flash-2": 330e12,
    "cudnn": 550e12,  # FlashAttention-3 too
}
BYTES = {"memory": 2.8e12, "nvlink": 350e9, "nvlink in": 350e9, "to device": 50e9, "to host": 50e9}
LAUNCH_SECONDS = 5e-6  # of the host, outside a CUDA graph
PEAK_FLOPS = 989e12  # what MFU is a share of


@dataclass(frozen=True)
class Launch:
    name: str
    bytes: int = 0
    flops: int = 0
    unit: str = "bf16"  # a key of FLOPS
    link: str = "memory"  # a key of BYTES

    @property
    def seconds(self) -> float:
        return max(self.bytes / BYTES[self.link], self.flops / FLOPS[self.unit])


@dataclass(eq=False)
class Queue:
    """Anything that does one thing at a time: a stream or a link."""

    free_at: float = 0.0


@dataclass
class Record:
    """What happened during one step."""

    start: float
    launches: list[Launch] = field(default_factory=list)
    host_launches: int = 0  # a replayed CUDA graph is one
    syncs: Counter = field(default_factory=Counter)  # by the line that made the host wait
    computing: list[tuple[float, float]] = field(default_factory=list)  # in order, and never overlapping
    collectives: list[tuple[float, float]] = field(default_factory=list)
    seconds: float = 0.0

    def exposed(self) -> list[tuple[float, float]]:
        """For each collective, its seconds, and those of them in which no kernel runs."""
        starts = [start for start, _ in self.computing]
        totals = [0.0, *accumulate(end - start for start, end in self.computing)]

        def computed_by(time):
            index = bisect.bisect(starts, time)
            return totals[index] - (max(self.computing[index - 1][1] - time, 0.0) if index else 0.0)

        return [(end - start, end - start - computed_by(end) + computed_by(start)) for start, end in self.collectives]


class Timeline:
    def __init__(self):
        self.host, self.last_end = 0.0, 0.0
        self.main = self.current = Queue()
        self.links = {name: Queue() for name in BYTES}
        self.captured = None  # the launches of the CUDA graph that is being captured
        self.record = Record(0.0)

    def launch(self, launch, stream=None):
        """Returns when it ends."""
        if self.captured is not None:
            self.captured.append(launch)
            return self.current.free_at
        self.host += LAUNCH_SECONDS
        self.record.host_launches += 1
        return self._run(launch, stream or self.current)

    def replay(self, launches):
        self.host += LAUNCH_SECONDS
        self.record.host_launches += 1
        for launch in launches:
            self._run(launch, self.current)

    def _run(self, launch, stream):
        self.record.launches.append(launch)
        start = max(self.host, stream.free_at)
        if launch.link != "memory":
            link = self.links[launch.link]
            start = max(start, link.free_at)
            link.free_at = start + launch.seconds
            if launch.link.startswith("nvlink"):
                self.record.collectives.append((start, link.free_at))
        else:
            # Kernels share one card, so one on a side stream takes its time from the main stream as well.
            busy_from = max(self.host, self.main.free_at)
            self.main.free_at = busy_from + launch.seconds
            self.record.computing.append((busy_from, self.main.free_at))
        stream.free_at = start + launch.seconds
        self.last_end = max(self.last_end, stream.free_at, self.main.free_at)
        return stream.free_at

    def sync(self, until=None):
        """The host waits, by default for the current stream."""
        if self.captured is not None:
            raise RuntimeError("the host waited for the device during the capture of a CUDA graph")
        self.host = max(self.host, self.current.free_at if until is None else until)
        self.record.syncs[_caller()] += 1

    def restart(self):
        """Let the device finish. Returns the record so far, and begins a new one."""
        self.host = max(self.host, self.last_end)
        done, self.record = self.record, Record(self.host)
        done.seconds = self.host - done.start
        return done


def _caller():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("skylift."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}.{frame.f_code.co_name}" if frame else "outside Skylift"


TIMELINE = Timeline()
