"""An NVIDIA GPU."""

import os

import torch

from skylift.devices.base import Device
from skylift.errors import SkyliftError


class Cuda(Device):
    compiles = True
    overcommits = False
    enough_tokens = 16384
    backend = "nccl"

    def __init__(self, index: int | None = None) -> None:
        # Micro-batches differ in length, which fragments an allocator with fixed segments.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        if index is not None:
            if index >= (count := torch.cuda.device_count()):
                raise SkyliftError(f"this machine has {count} GPUs, and each process needs one. Use --nproc {count}.")
            torch.cuda.set_device(index)
        self.torch_device = torch.device("cuda", torch.cuda.current_device())

    @staticmethod
    def available() -> bool:
        return torch.cuda.is_available()

    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch_device)

    def prefers_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached

    def random_state(self) -> torch.Tensor:
        return torch.cuda.get_rng_state()

    def set_random_state(self, state: torch.Tensor) -> None:
        torch.cuda.set_rng_state(state)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory().to(self.torch_device, non_blocking=True)
