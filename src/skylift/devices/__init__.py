"""CPUs, GPUs and NPUs behind one interface. No other code names a device, apart from the kernels in `ops`.

Importing this package loads no torch, so the doctor and the launcher can use `kinds`, `catalogue`, `installed` and
`compatibility`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from skylift.devices.kinds import candidate_kinds
from skylift.errors import SkyliftError

if TYPE_CHECKING:
    from skylift.devices.base import Device

__all__ = ["Device", "select"]


def __getattr__(name: str) -> Any:
    if name != "Device":
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.base").Device


def select(name: str, index: int | None = None) -> "Device":
    """The device for `--device name`. `index` picks one of this machine's devices; the default is the current one."""
    from skylift.devices import cpu, cuda, npu

    classes: dict[str, Any] = {"npu": npu.Npu, "cuda": cuda.Cuda, "cpu": cpu.Cpu}
    for kind in map(classes.__getitem__, candidate_kinds(name)):
        if kind.available():
            return kind(index)
    raise SkyliftError(f"--device {name}: torch sees no such device. `skylift doctor` can tell why.")
