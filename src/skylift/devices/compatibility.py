"""Checks that an accelerator's driver, toolkit and torch are compatible, with a fix for each problem."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from skylift.devices.installed import System

# From COMPATIBILITY.en.md in Ascend/pytorch, August 2026: the rows whose torch Skylift supports.
# That table ends at 2.12. The two later releases are given its newest CANN.
# torch_npu: (torch, CANN, the newest Python)
ASCEND = {
    "2.12.0": ("2.12.0", "9.1.0", (3, 14)),
    "2.11.0": ("2.11.0", "9.1.0", (3, 14)),
    "2.10.0.post4": ("2.10.0", "9.1.0", (3, 13)),
    "2.9.0.post6": ("2.9.0", "9.1.0", (3, 13)),
    "2.7.1.post8": ("2.7.1", "9.1.0", (3, 13)),
    "2.13.0": ("2.13.0", "9.1.0", (3, 14)),
    "2.14.0": ("2.14.0", "9.1.0", (3, 14)),
    "2.9.0.post2": ("2.9.0", "9.0.0", (3, 13)),
    "2.8.0.post4": ("2.8.0", "9.0.0", (3, 13)),
    "2.7.1.post4": ("2.7.1", "9.0.0", (3, 13)),
    "2.9.0": ("2.9.0", "8.5.0", (3, 13)),
    "2.8.0.post2": ("2.8.0", "8.5.0", (3, 13)),
    "2.7.1.post2": ("2.7.1", "8.5.0", (3, 13)),
    "2.8.0": ("2.8.0", "8.3.RC1", (3, 13)),
    "2.7.1": ("2.7.1", "8.3.RC1", (3, 13)),
}
CPU_BUILDS = "https://download.pytorch.org/whl/cpu"  # PyPI's torch for x86 is a CUDA build
MIN_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA, from NVIDIA's release notes
_CUDA_ONLY = ("flash-attn", "xformers", "apex", "transformer-engine", "causal-conv1d", "mamba-ssm")
_CONTROL_DEVICES = ("davinci_manager", "devmm_svm", "hisi_hdc")  # the driver's device files, besides one for each card


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "fault"]
    subject: str
    text: str
    fix: str = ""


def version_tuple(version: str, count: int = 2) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:count]))


def accelerator_findings(system: System) -> list[Finding]:
    if system.npu_cards or system.npu_driver or system.npu_devices or system.canns or "torch-npu" in system.packages:
        return [*_npu_driver(system), *_cann(system), *_torch_npu(system), *_cuda_only_packages(system)]
    return list(_cuda(system)) if system.gpu_cards or system.gpu_driver else []


def _npu_driver(system: System) -> Iterator[Finding]:
    mounts = " ".join(f"--device /dev/{name}" for name in ("davinci0", *_CONTROL_DEVICES))
    if system.npu_driver:
        yield Finding("ok", "driver", f"Ascend {system.npu_driver}")
    elif system.in_container:
        fix = "Start the container with -v /usr/local/Ascend/driver:/usr/local/Ascend/driver:ro"
        yield Finding("fault", "driver", "the host's Ascend driver is not mounted in this container", fix)
    else:
        fix = "Install the driver and firmware for your CANN version, reboot, and check with npu-smi info"
        yield Finding("fault", "driver", "no Ascend driver is installed", fix)
    cards = [name for name in system.npu_devices if re.fullmatch(r"davinci\d+", name)]
    missing = ["davinci0"] * (not cards) + [name for name in _CONTROL_DEVICES[:1] if name not in system.npu_devices]
    if missing and system.in_container:
        yield Finding("fault", "devices", f"this container has no /dev/{missing[0]}", f"Start it with {mounts}")
    elif missing and system.npu_driver:
        fix = "Reboot to load the driver; see npu-smi info"
        yield Finding("fault", "devices", f"there is no /dev/{missing[0]}", fix)
    elif system.npu_forbidden:
        fix = "Add this user to the driver's group, usually with usermod -aG HwHiAiUser, and log in again"
        yield Finding("fault", "devices", f"this user may not open /dev/{system.npu_forbidden[0]}", fix)
    elif not missing:
        yield Finding("ok", "devices", f"{len(cards)} NPUs")


def _cann(system: System) -> Iterator[Finding]:
    cann, fix = next(iter(system.canns), None), "Install CANN 8.5 or later"
    if not cann:
        yield Finding("fault", "CANN", "is not installed", f"{fix}, with the ops package of your chip")
    elif version_tuple(cann.version) < (8, 3):
        yield Finding("fault", "CANN", f"{cann.version} goes only as far as torch 2.6", fix)
    elif not cann.sourced:
        yield Finding("fault", "CANN", f"{cann.version} is not set up in this shell", f"source {cann.set_env}")
    else:
        yield Finding("ok", "CANN", cann.version)


def _torch_npu(system: System) -> Iterator[Finding]:
    have, torch = system.packages.get("torch-npu", "").partition("+")[0], system.packages.get("torch", "")
    cann = system.canns[0].version if system.canns else ""
    matching = [name for name, row in ASCEND.items() if version_tuple(row[1]) == version_tuple(cann)] or list(ASCEND)
    best = next((name for name in matching if version_tuple(name) == version_tuple(torch)), matching[0])
    fix = f"pip install torch=={ASCEND[best][0]} torch-npu=={best} --extra-index-url {CPU_BUILDS}"
    if not have:
        yield Finding("fault", "torch_npu", "is not installed", fix)
    elif version_tuple(have) != version_tuple(torch):
        yield Finding("fault", "torch_npu", f"{have} is not built for torch {torch or '(none)'}", fix)
    elif have not in ASCEND or (cann and version_tuple(cann) > max(version_tuple(row[1]) for row in ASCEND.values())):
        text = f"{have} with CANN {cann or '(none)'} is not in the table that Skylift knows"
        yield Finding("warning", "torch_npu", text, "Compare with COMPATIBILITY.md in Ascend/pytorch")
    elif have not in matching:
        yield Finding("fault", "torch_npu", f"{have} is built for CANN {ASCEND[have][1]}, not {cann}", fix)
    elif system.python > ASCEND[have][2]:
        newest = ".".join(map(str, ASCEND[have][2]))
        yield Finding("fault", "torch_npu", f"{have} goes only as far as Python {newest}", f"Use Python {newest}")
    else:
        yield Finding("ok", "torch_npu", have)


def _cuda_only_packages(system: System) -> Iterator[Finding]:
    if system.torch_cuda:
        version = system.packages.get("torch", "").partition("+")[0]
        fix = f"pip install --force-reinstall --no-deps torch=={version} --index-url {CPU_BUILDS}"
        aborts = version_tuple(version) >= (2, 14)  # Both register the same option of the allocator.
        text = "is a CUDA build, and torch_npu is made for the CPU one"
        yield Finding("fault" if aborts else "warning", "torch", text, fix)
    names = [name for name in _CUDA_ONLY if name in system.packages and "ascend" not in system.packages[name]]
    if "triton" in system.packages and "triton-ascend" not in system.packages:
        names.append("triton")
    for name in names:
        text = "works only with CUDA, and is imported wherever it is found"
        yield Finding("fault", name, text, f"pip uninstall {name}")


def _cuda(system: System) -> Iterator[Finding]:
    if not system.gpu_driver:
        fix = "Start the container with --gpus all" if system.in_container else "Install NVIDIA's driver, and reboot"
        yield Finding("fault", "driver", "there is an NVIDIA GPU, but no driver", fix)
    elif not system.torch_cuda:
        yield Finding("fault", "CUDA", "this torch is built for the CPU alone", "Install a CUDA build of torch")
    elif version_tuple(system.gpu_driver)[0] < (least := MIN_DRIVER.get(version_tuple(system.torch_cuda)[0], 0)):
        text = f"NVIDIA {system.gpu_driver} is too old for this torch's CUDA {system.torch_cuda}"
        yield Finding("fault", "driver", text, f"Install driver {least} or later, or a torch built for an older CUDA")
    else:
        yield Finding("ok", "driver", f"NVIDIA {system.gpu_driver}, for CUDA {system.torch_cuda}")
