"""The drivers, toolkits and packages on this machine, read from files so that a broken torch does not matter."""

import importlib.metadata
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_HUAWEI, _NVIDIA = "0x19e5", "0x10de"  # PCI vendors
_ACCELERATOR, _DISPLAY = "0x12", "0x03"  # PCI classes


@dataclass(frozen=True)
class Cann:
    version: str
    set_env: str  # the script that makes it usable
    sourced: bool  # whether that script has been sourced in this shell


@dataclass(frozen=True)
class System:
    python: tuple[int, int]
    packages: dict[str, str]  # versions, by normalised name
    torch_cuda: str | None  # the CUDA version that torch was built for
    in_container: bool
    npu_cards: int
    npu_driver: str | None
    npu_devices: list[str]  # in /dev
    npu_forbidden: list[str]  # the devices that this user may not open
    canns: list[Cann]
    gpu_cards: int
    gpu_driver: str | None


def read(root: Path, environment: Mapping[str, str], paths: list[str], python: tuple[int, int]) -> System:
    """`root` is / except in tests, and `paths` are where Python looks for packages."""
    packages = {}
    for package in reversed(list(importlib.metadata.distributions(path=paths))):
        packages[re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower()] = package.version
    builds = (_grep(Path(path, "torch", "version.py"), r"(?m)^cuda\b.*= '([\d.]+)'") for path in paths)
    devices = sorted([*root.glob("dev/davinci*"), *root.glob("dev/devmm_svm"), *root.glob("dev/hisi_hdc")])
    return System(
        python=python,
        packages=packages,
        torch_cuda=next(filter(None, builds), None),
        in_container=any((root / name).exists() for name in (".dockerenv", "run/.containerenv"))
        or "KUBERNETES_SERVICE_HOST" in environment,
        npu_cards=_count_cards(root, _HUAWEI, _ACCELERATOR),
        npu_driver=_grep(root / "usr/local/Ascend/driver/version.info", r"(?mi)^version=(\S+)"),
        npu_devices=[device.name for device in devices],
        npu_forbidden=[device.name for device in devices if not os.access(device, os.R_OK | os.W_OK)],
        canns=_canns(root, environment),
        gpu_cards=_count_cards(root, _NVIDIA, _DISPLAY),
        gpu_driver=_grep(root / "proc/driver/nvidia/version", r"Kernel Module.*?\s(\d+\.[\d.]+)"),
    )


def _grep(file: Path, pattern: str) -> str | None:
    try:
        match = re.search(pattern, file.read_text(errors="replace"))
    except OSError:
        return None
    return match[1] if match else None


def _count_cards(root: Path, vendor: str, kind: str) -> int:
    cards = root.glob("sys/bus/pci/devices/*")
    return sum(_grep(x / "vendor", r"(\w+)") == vendor and _grep(x / "class", r"(\w{4})") == kind for x in cards)


def _canns(root: Path, environment: Mapping[str, str]) -> list[Cann]:
    """From 8.5 on CANN installs to Ascend/cann; before that, to Ascend/ascend-toolkit/latest."""

    def rooted(path: str) -> Path:
        return root / path.lstrip("/")

    active = rooted(environment["ASCEND_HOME_PATH"]) if environment.get("ASCEND_HOME_PATH") else None
    homes = [active] if active else []
    for base in (rooted("/usr/local/Ascend"), rooted(environment.get("HOME", "/root")) / "Ascend"):
        homes += [base / "cann", base / "ascend-toolkit" / "latest", *sorted(base.glob("cann-*"))]
    found: dict[Path, Cann] = {}
    for home in homes:
        records = [*home.glob("*-linux/ascend_*_install.info"), *home.glob("ascend_*_install.info")]
        if version := next(filter(None, (_grep(file, r"(?mi)^version=(\S+)") for file in sorted(records))), None):
            script = (home if (home / "set_env.sh").exists() else home.parent) / "set_env.sh"
            found.setdefault(home.resolve(), Cann(version, f"/{script.relative_to(root)}", home == active))
    return list(found.values())
