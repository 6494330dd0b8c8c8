"""An NVIDIA GPU."""

import os

import torch

from skylift.devices.base import Device


class Cuda(Device):
    compiles = True
    overcommits = False
    enough_tokens = 16384

    def __init__(self) -> None:
        # Micro-batches differ in length, which fragments an allocator with fixed segments.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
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
