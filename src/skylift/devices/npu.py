"""An Ascend NPU: Atlas A2 and A3, and Ascend 950. Written from torch_npu's source and documents; never run on one."""

import importlib
import importlib.util
import os
import sys
from typing import Any, ClassVar, Literal

import torch

from skylift.devices.base import Accelerator
from skylift.devices.kinds import KINDS

TYPE = "npu"
# Defaults for environment variables, which are documented under docs/zh/api/environment_variable in Ascend/pytorch.
_ENVIRONMENT = {
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",  # micro-batches differ in length
    "CPU_AFFINITY_CONF": "1",  # each card's threads stay on their own cores
    "HCCL_CONNECT_TIMEOUT": "1800",  # ranks finish loading at different times
}


def library() -> Any:
    return importlib.import_module("torch_npu")


def is_npu(device: torch.device) -> bool:
    return device.type == TYPE


def has_mxfp8(index: int | None) -> bool:
    return library().npu.get_device_name(index).startswith("Ascend950")


class Npu(Accelerator):
    compiles = False  # The fused ops take the place of torch.compile.
    backend = KINDS["npu"].backend
    deterministic_variables: ClassVar = {"HCCL_DETERMINISTIC": "true", "CLOSE_MATMUL_K_SHIFT": "1"}

    def __init__(self, index: int | None = None) -> None:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        if os.environ.get("ASCEND_LAUNCH_BLOCKING") != "1":
            os.environ.setdefault("TASK_QUEUE_ENABLE", "2")  # a second thread prepares and launches the kernels
        self.api = library().npu
        self._bind(TYPE, index)
        self.api.set_compile_mode(jit_compile=False)  # Otherwise each new length would compile its own kernels.

    @classmethod
    def available(cls) -> bool:
        installed = "torch_npu" in sys.modules or importlib.util.find_spec("torch_npu") is not None
        return installed and library().npu.is_available()

    def _profiler(self) -> Any:
        profiler = library().profiler
        return profiler.profile(activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU])

    def prefers_bf16(self, width: int = 0) -> bool:
        return self.api.is_bf16_supported()

    def fp8(self) -> Literal["mx"] | None:
        return "mx" if has_mxfp8(self.torch_device.index) else None
