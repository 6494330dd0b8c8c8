"""torch.cuda for an H100 that is not there: tensors with no memory, and streams that only keep time."""

import importlib.metadata
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from dry_run import native
from dry_run.timeline import TIMELINE, Queue

DEVICE = torch.device("cuda", 0)
TOTAL_BYTES = int(79.2 * 2**30)
_CONTEXT_BYTES = int(0.6 * 2**30)
_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    total_memory=TOTAL_BYTES,
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
)


def empty_strided(size, stride, dtype):
    """A plain CUDA tensor, so Dynamo, FSDP and autocast treat it exactly as they would a real one."""
    span = 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    storage = torch.UntypedStorage(span * dtype.itemsize, allocator=native.library.counting_allocator())
    metadata = {"size": list(size), "stride": list(stride), "dtype": dtype, "storage_offset": 0}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(metadata, storage)


class Event:
    def __init__(self, *_, **__):
        self.time = 0.0

    def record(self, stream=None):
        self.time = (stream or TIMELINE.current).free_at

    def wait(self, stream=None):
        (stream or TIMELINE.current).wait_event(self)

    def query(self):
        return self.time <= TIMELINE.host

    def synchronize(self):
        TIMELINE.sync(self.time)


class Stream(Queue):
    device, device_index, cuda_stream = DEVICE, 0, 0

    def __init__(self, *_, **__):
        super().__init__()
        self._outer = []

    def wait_event(self, event):
        self.free_at = max(self.free_at, event.time)

    def wait_stream(self, stream):
        self.free_at = max(self.free_at, stream.free_at)

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def synchronize(self):
        TIMELINE.sync(self.free_at)

    def __enter__(self):
        self._outer.append(TIMELINE.current)
        TIMELINE.current = self
        return self

    def __exit__(self, *_):
        TIMELINE.current = self._outer.pop()


class Graph:
    def __init__(self, *_, **__):
        self.launches = []

    def replay(self):
        TIMELINE.replay(self.launches)

    def pool(self):
        return 0, 0

    def reset(self):
        self.launches = []


@contextmanager
def _capture(graph, *_, **__):
    TIMELINE.sync(TIMELINE.last_end)
    TIMELINE.captured = graph.launches
    try:
        yield
    finally:
        TIMELINE.captured = None


def _resize(storage, size):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    native.library.resize_storage(storage._cdata, size)
    return storage


def _constant(value):
    return lambda *_, **__: value


def _cudnn_version():
    (package,) = (x for x in importlib.metadata.distributions() if x.name.startswith("nvidia-cudnn-cu"))
    major, minor, patch = map(int, package.version.split(".")[:3])
    return 10000 * major + 100 * minor + patch


def install():
    if not torch.version.cuda:
        raise SystemExit("The dry run needs torch's CUDA build, and no driver. `make dry-run` installs it.")
    native.library.install_guard()
    TIMELINE.main = TIMELINE.current = Stream()
    answers = dict.fromkeys(["_lazy_init", "init", "set_device", "empty_cache", "set_rng_state", "manual_seed_all"])
    answers |= dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0)
    answers |= dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True)
    answers |= {
        "device_count": 1,
        "get_device_properties": _PROPERTIES,
        "get_device_name": _PROPERTIES.name,
        "get_device_capability": (9, 0),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "graph_pool_handle": (0, 0),
        "default_stream": TIMELINE.main,
    }
    replacements = {name: _constant(value) for name, value in answers.items()} | {
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": _capture,
        "stream": lambda stream: stream or nullcontext(),
        "current_stream": lambda *_, **__: TIMELINE.current,
        "is_current_stream_capturing": lambda: TIMELINE.captured is not None,
        "synchronize": lambda *_: TIMELINE.sync(TIMELINE.last_end),
        "mem_get_info": lambda *_: (TOTAL_BYTES - _CONTEXT_BYTES - native.live_bytes.value, TOTAL_BYTES),
        "memory_reserved": lambda *_: native.live_bytes.value,
        "memory_allocated": lambda *_: native.live_bytes.value,
        "max_memory_allocated": lambda *_: native.peak_bytes.value,
    }
    for name, value in replacements.items():
        setattr(torch.cuda, name, value)
    torch.backends.cudnn.version = _constant(_cudnn_version())
    torch.Tensor.record_stream = _constant(None)
    torch.UntypedStorage.resize_ = _resize
    torch._C._cuda_getCurrentRawStream = _constant(0)
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(..., device="cuda") would copy behind the tracer's back
    torch.autograd.set_multithreading_enabled(False)
