"""The interface that the trainer uses for every kind of device."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from skylift.errors import SkyliftError
from skylift.torch_compat import memory_history


class Device(ABC):
    torch_device: torch.device
    api: Any  # torch.cuda or its equivalent, for streams and events
    compiles: bool  # whether torch.compile on the blocks repays its start-up time
    overcommits: bool  # whether an allocation beyond the free memory succeeds, and gets the process killed later
    saturation_tokens: int  # the micro-batch size beyond which throughput no longer grows
    backend: str  # the torch.distributed backend
    is_host = False  # whether its memory is the host's, and so is shared with the other ranks of the machine
    deterministic_variables: ClassVar[dict[str, str]] = {}  # environment variables that --deterministic sets

    @classmethod
    @abstractmethod
    def available(cls) -> bool: ...

    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def prefers_bf16(self, width: int = 0) -> bool: ...

    def precision(self, asked: str = "auto", width: int = 0) -> str:
        """Resolve `--precision auto` for this device. `width` is the hidden size of a language model."""
        if asked != "auto":
            return asked
        return "bf16" if self.prefers_bf16(width) else "fp32"

    @abstractmethod
    def fp8(self) -> Literal["scaled", "emulated", "mx"] | None:
        """Which kind of fp8 matmul it has."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def total_bytes(self) -> int: ...

    @abstractmethod
    def random_state(self) -> torch.Tensor: ...

    @abstractmethod
    def set_random_state(self, state: torch.Tensor) -> None: ...

    @abstractmethod
    def peak_bytes(self) -> int:
        """The peak memory use of this process."""

    @abstractmethod
    def profiling(self, trace: Path) -> AbstractContextManager[dict[str, Any]]:
        """Profile the context. On exit, write a Chrome trace to `trace`, and fill the dict with a memory snapshot."""

    def count(self) -> int:
        return 1

    def ranks_sharing_memory(self, local_ranks: int) -> int:
        """How many of this machine's ranks draw on this device's memory."""
        return local_ranks if self.is_host else 1

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a host tensor to the device, asynchronously."""
        return tensor

    def host_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Uninitialised pinned host memory, which the device can copy to and from while it computes."""
        return torch.empty_like(tensor, device="cpu", pin_memory=not tensor.is_cpu)

    def enter_thread(self) -> None:  # noqa: B027
        """Make this the current device of a new thread."""

    def release_cache(self) -> None:  # noqa: B027
        """Release the caching allocator's unused memory."""

    @staticmethod
    def is_out_of_memory(error: BaseException) -> bool:
        error = error.__cause__ or error  # A pipeline stage wraps the exceptions of its module.
        words = ("can't allocate memory", "cannot allocate memory", "std::bad_alloc", "npu out of memory")
        return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(w in str(error).lower() for w in words)

    @contextmanager
    def explaining_out_of_memory(self, advice: str) -> Iterator[None]:
        """Turn an out-of-memory (OOM) error into a message for the user that ends with `advice`."""
        try:
            yield
        except (MemoryError, OSError, RuntimeError) as error:
            if not self.is_out_of_memory(error):
                raise
            raise SkyliftError(f"out of memory on {self.name()}. {advice}") from None


class Accelerator(Device):
    """What torch.cuda and torch.npu have in common."""

    overcommits = False
    saturation_tokens = 16384

    def _bind(self, kind: str, index: int | None) -> None:
        if index is not None:
            count, is_slurm_task = self.count(), os.environ.get("SLURM_LOCALID") == str(index)
            if is_slurm_task and count == 1:  # Slurm shows the task its own device alone, by a variable or by a cgroup
                index = 0
            if index >= count:
                fix = "Ask Slurm for one device for each task" if is_slurm_task else "Lower --nproc"
                raise SkyliftError(f"this machine has {count} devices, and each process needs one. {fix}.")
            self.api.set_device(index)
        self.torch_device = torch.device(kind, self.api.current_device())

    def name(self) -> str:
        return self.api.get_device_name(self.torch_device.index)

    def count(self) -> int:
        return self.api.device_count()

    def free_bytes(self) -> int:
        return self.api.mem_get_info()[0] + self.api.memory_reserved() - self.api.memory_allocated()

    def total_bytes(self) -> int:
        return self.api.mem_get_info()[1]

    def peak_bytes(self) -> int:
        return self.api.max_memory_allocated()

    def _profiler(self) -> Any:
        return torch.profiler.profile()

    @contextmanager
    def profiling(self, trace: Path) -> Iterator[dict[str, Any]]:
        snapshot: dict[str, Any] = {}
        with memory_history(self.api, snapshot):
            with self._profiler() as profiler:
                yield snapshot
            profiler.export_chrome_trace(str(trace))

    def random_state(self) -> torch.Tensor:
        return self.api.get_rng_state()

    def set_random_state(self, state: torch.Tensor) -> None:
        self.api.set_rng_state(state)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        pinned = torch.empty_like(tensor, pin_memory=self.torch_device.type != "cpu").copy_(tensor)
        return pinned.to(self.torch_device, non_blocking=True)

    def enter_thread(self) -> None:
        self.api.set_device(self.torch_device.index)

    def release_cache(self) -> None:
        self.api.empty_cache()
