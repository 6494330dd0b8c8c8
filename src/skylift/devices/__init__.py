"""The only code that names a device, apart from the fast forms in `ops`."""

from skylift.devices.base import Device
from skylift.devices.cpu import Cpu
from skylift.devices.cuda import Cuda
from skylift.devices.npu import Npu
from skylift.errors import SkyliftError

__all__ = ["Device", "select"]

_KINDS: dict[str, type[Device]] = {"npu": Npu, "cuda": Cuda, "cpu": Cpu}  # best first


def select(name: str, index: int | None = None) -> Device:
    """`index` picks one of this machine's devices. Default: the current one."""
    if name == "auto":
        return next(kind for kind in _KINDS.values() if kind.available())(index)
    if name not in _KINDS:
        raise SkyliftError(f"--device must be one of auto, {', '.join(_KINDS)}, not {name!r}.")
    if not _KINDS[name].available():
        raise SkyliftError(f"--device {name}: torch sees no such device. `skylift doctor` can tell why.")
    return _KINDS[name](index)
