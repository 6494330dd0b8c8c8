"""Data-sheet specifications of devices, for estimates. None has been checked on the device itself."""

from dataclasses import dataclass

_SHEETS = "Arthur Chiao, GPU Performance (Data Sheets) Quick Reference (2023)"
_VERL = "verl/utils/flops_counter.py in volcengine/verl"
_ROADMAP = "Huawei's roadmap of September 2025, as besthub.dev reports it"


@dataclass(frozen=True)
class DeviceSpec:
    name: str
    flops: float  # peak dense FLOP/s in bf16 or fp16
    memory: float  # bytes
    link: float  # bytes a second that it can send within its machine, which is half of the bidirectional bandwidth
    per_machine: int
    source: str
    saturation_tokens: int = 16384
    precision: str = "bf16"
    compiles: bool = False  # as on `Device`
    is_host: bool = False


DEVICE_SPECS = {
    "a100": DeviceSpec("A100 SXM", 312e12, 80 * 2**30, 300e9, 8, _SHEETS, compiles=True),
    "h100": DeviceSpec("H100 SXM", 989e12, 80 * 2**30, 450e9, 8, _SHEETS, compiles=True),
    "h200": DeviceSpec("H200 SXM", 989e12, 141e9, 450e9, 8, f"{_VERL}; nominal memory; links assumed", compiles=True),
    "atlas-a2": DeviceSpec("Ascend 910B", 320e12, 64 * 2**30, 196e9, 8, _SHEETS),
    # A 910C is two dies, and torch sees each as a device.
    "atlas-a3": DeviceSpec("half an Ascend 910C", 400e12, 64 * 2**30, 196e9, 16, f"{_ROADMAP}; the 910B's memory"),
    "ascend-950": DeviceSpec("Ascend 950DT", 500e12, 144e9, 1000e9, 8, f"{_ROADMAP}; bf16 and links assumed"),
}
# Keyed by a part of the name that the driver reports. Other H100 models are slower than the SXM, so they do not match.
_NAMES = {"A100": "a100", "H100 80GB HBM3": "h100", "H200": "h200", "Ascend910B": "atlas-a2", "Ascend910_9": "atlas-a3"}


def published_spec(name: str) -> DeviceSpec | None:
    return next((DEVICE_SPECS[key] for word, key in _NAMES.items() if word in name), None)
