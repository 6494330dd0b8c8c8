"""The kinds of device, and what they are called by the programs around torch."""

from dataclasses import dataclass
from typing import Any

from skylift.errors import SkyliftError


@dataclass(frozen=True)
class Kind:
    backend: str  # the torch.distributed backend
    resource: str  # its name in a Ray cluster
    ray_option: str | None = None  # None for a custom resource

    def ray_request(self, count: int) -> dict[str, Any]:
        return {self.ray_option: count} if self.ray_option else {"resources": {self.resource: count}}


# In the order in which `--device auto` tries them.
KINDS = {"npu": Kind("hccl", "NPU"), "cuda": Kind("nccl", "GPU", "num_gpus"), "cpu": Kind("gloo", "CPU", "num_cpus")}
BACKENDS = [kind.backend for kind in KINDS.values()]
HOST_NAME, HOST_BACKEND = "the CPU", KINDS["cpu"].backend
COLLECTIVE_WORDS = [*BACKENDS, "hcom", "c10d"]  # parts of the names of collectives in a profile
MODELARTS_DEVICES = "MA_NUM_GPUS"  # the number of devices on a machine, for NPUs too
FP8_DEVICES = "an Ada or Hopper GPU or later, or an Ascend 950"


def candidate_kinds(name: str) -> list[str]:
    """The kinds that `--device name` allows, in order of preference."""
    if name not in ("auto", *KINDS):
        raise SkyliftError(f"--device must be one of auto, {', '.join(KINDS)}, not {name!r}.")
    return list(KINDS) if name == "auto" else [name]


def interface_variable(backend: str) -> str:
    """The environment variable that names the network interface for a torch.distributed backend."""
    return f"{backend.upper()}_SOCKET_IFNAME"


def is_kernel(event: dict[str, Any]) -> bool:
    """Whether this event of a profiler's trace ran on an accelerator."""
    return event.get("cat") in ("kernel", "gpu_memcpy") or "Task Type" in event.get("args", ())
