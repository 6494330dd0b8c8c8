"""An NVIDIA GPU."""

import os
from typing import ClassVar, Literal

import torch

from skylift.devices.base import Accelerator
from skylift.devices.kinds import KINDS


class Cuda(Accelerator):
    api = torch.cuda
    compiles = True
    backend = KINDS["cuda"].backend
    deterministic_variables: ClassVar = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}

    def __init__(self, index: int | None = None) -> None:
        # Micro-batches differ in length, which fragments an allocator with fixed segments.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        self._bind("cuda", index)

    @classmethod
    def available(cls) -> bool:
        return torch.cuda.is_available()

    def prefers_bf16(self, width: int = 0) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def fp8(self) -> Literal["scaled"] | None:
        return "scaled" if torch.cuda.get_device_capability(self.torch_device) >= (8, 9) else None
