"""What the engine needs to know of a device."""

from abc import ABC, abstractmethod

import torch


class Device(ABC):
    torch_device: torch.device
    compiles: bool  # whether compiling the blocks repays its start-up time
    overcommits: bool  # whether too large an allocation succeeds, and the process is killed later
    enough_tokens: int  # a larger micro-batch than this is no faster
    backend: str  # of torch.distributed
    is_host = False  # whether its memory is the host's, and so is shared with the other ranks of the machine

    @abstractmethod
    def __init__(self, index: int | None = None) -> None: ...

    @staticmethod
    @abstractmethod
    def available() -> bool: ...

    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def prefers_bf16(self) -> bool: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def random_state(self) -> torch.Tensor: ...

    @abstractmethod
    def set_random_state(self, state: torch.Tensor) -> None: ...

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a host tensor here without waiting for the device."""
        return tensor

    @staticmethod
    def is_out_of_memory(error: BaseException) -> bool:
        words = ("can't allocate memory", "cannot allocate memory", "std::bad_alloc")
        return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(w in str(error).lower() for w in words)
