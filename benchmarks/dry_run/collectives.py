"""Collectives on torch's fake process group. They move nothing, and take the time that a ring over NVLink would."""

import weakref

import torch.distributed as dist
from torch._C._distributed_c10d import Work, _resolve_process_group
from torch.testing._internal.distributed import fake_pg

from dry_run import values
from dry_run.costs import size_of, tensors_in
from dry_run.timeline import TIMELINE, Launch, Queue

_IN_FLIGHT = weakref.WeakKeyDictionary()  # from the result of a functional collective to when it is ready
_WORKS = []  # torch's C++ does not keep a Python subclass alive


def join(rank, size):
    dist.init_process_group("fake", store=fake_pg.FakeStore(), rank=rank, world_size=size)


class _Work(Work):
    def __init__(self, end):
        super().__init__()
        self._end = end
        _WORKS.append(self)

    def wait(self, timeout=None):
        _wait_until(self._end)
        return True


def _wait_until(time):
    TIMELINE.current.free_at = max(TIMELINE.current.free_at, time)


def _start(name, ranks, tensors):
    """Begin a collective on a stream of its own, and return when it ends. `tensors` has its inputs and outputs."""
    size = max(map(size_of, tensors))
    if name not in ("send", "recv_"):
        size = size * (ranks - 1) // ranks * (2 if "allreduce" in name.replace("_", "") else 1)
    # NVLink carries both directions at once, so a message that arrives does not hold up those that leave.
    launch = Launch(name, size, link="nvlink in" if name == "recv_" else "nvlink")
    return TIMELINE.launch(launch, Queue(TIMELINE.current.free_at)) if size else 0.0


def run_c10d(op, arguments):
    """The ops behind torch.distributed's own functions, which work in place and return a `Work`."""
    tensors = [value for value in arguments.values() if tensors_in(value)]
    for tensor in tensors_in(tensors[:1]):
        values.forget(tensor)
    end = _start(op.overloadpacket.__name__, dist.ProcessGroup.unbox(arguments["process_group"]).size(), tensors)
    if not arguments.get("async_op", True):
        _wait_until(end)
    work = _Work(end).boxed()
    return (tensors[0], work) if len(op._schema.returns) == 2 else work


def _ranks(arguments):
    group = arguments["group_name"]
    return (_resolve_process_group(group) if isinstance(group, str) else group).size()


def wait_tensor(tensor):
    _wait_until(_IN_FLIGHT.pop(tensor.untyped_storage(), 0.0))
    return tensor


def start_functional(op, arguments, result):
    end = _start(op.overloadpacket.__name__, _ranks(arguments), [result, *arguments.values()])
    _IN_FLIGHT.update({x.untyped_storage(): end for x in tensors_in(result)})


def run_fused(op, arguments, result):
    """Async tensor parallel: a matmul in one piece for each rank, with each piece's transfer beside the next piece."""
    name, ranks, left = op.overloadpacket.__name__, _ranks(arguments), arguments["A"]
    gathers, rights = "all_gather" in name, arguments.get("Bs") or [arguments["B"]]
    rows = left.numel() // left.shape[-1] // (1 if gathers else ranks)
    inner, columns = left.shape[-1], sum(x.shape[-1] for x in rights)
    moved = left.itemsize * (rows * (inner + columns) + inner * columns)
    piece = Launch("mm", moved, 2 * rows * inner * columns, "fp8" if left.itemsize == 1 else "bf16")
    transfer = Launch(name, size_of(left if gathers else result), link="nvlink")
    ends = []
    for index in range(ranks):
        if gathers and index == 0:
            ends = [TIMELINE.launch(transfer, Queue(TIMELINE.current.free_at)) for _ in range(ranks - 1)]
        elif gathers:
            _wait_until(ends[index - 1])
        TIMELINE.launch(piece)
        if not gathers and index < ranks - 1:
            ends.append(TIMELINE.launch(transfer, Queue(TIMELINE.current.free_at)))
    if not gathers:
        _wait_until(ends[-1])
        TIMELINE.launch(Launch("sum", (ranks + 1) * size_of(result)))


def is_fused(op):
    return op.namespace == "symm_mem" and op.overloadpacket.__name__.startswith("fused_")
