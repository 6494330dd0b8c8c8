"""The doctor on made-up machines, and on this one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from skylift.devices import compatibility, installed
from skylift.tools.doctor.diagnosis import LEAST, diagnose

COMMON = {"pip:transformers": "5.27.1", "pip:peft": "0.22.0", "python": (3, 11)}
CANN = "usr/local/Ascend/cann/aarch64-linux/ascend_toolkit_install.info"
OLD_CANN = "usr/local/Ascend/ascend-toolkit/latest/aarch64-linux/ascend_toolkit_install.info"
DRIVER, NVIDIA = "usr/local/Ascend/driver/version.info", "proc/driver/nvidia/version"
DEVICES = {f"dev/{name}": "" for name in ("davinci0", "davinci1", "davinci_manager", "devmm_svm", "hisi_hdc")}
# A file with its text, a package with its version, or a variable with its value.
ASCEND = {
    **COMMON,
    **DEVICES,
    "sys/bus/pci/devices/0/vendor": "0x19e5\n",
    "sys/bus/pci/devices/0/class": "0x120000\n",
    DRIVER: "Version=25.5.0\n",
    CANN: "package_name=Ascend-cann-toolkit\nversion=8.5.0\n",
    "usr/local/Ascend/cann/set_env.sh": "",
    "env:ASCEND_HOME_PATH": "/usr/local/Ascend/cann",
    "pip:torch": "2.9.0+cpu",
    "pip:torch_npu": "2.9.0",
}
OLD_LAYOUT = {CANN: None, OLD_CANN: "version=8.5.0\n", "usr/local/Ascend/ascend-toolkit/set_env.sh": ""}
OLD_LAYOUT["env:ASCEND_HOME_PATH"] = "/usr/local/Ascend/ascend-toolkit/latest"
CUDA = {
    **COMMON,
    "sys/bus/pci/devices/0/vendor": "0x10de\n",
    "sys/bus/pci/devices/0/class": "0x030200\n",
    NVIDIA: "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Release Build\n",
    "pip:torch": "2.13.0",
    "site/torch/version.py": "debug = False\ncuda: Optional[str] = '13.0'\n",
}
UNSOURCED = {"env:ASCEND_HOME_PATH": None}


def versions(torch, torch_npu, cann):
    return {"pip:torch": f"{torch}+cpu", "pip:torch_npu": torch_npu, CANN: f"version={cann}\n"}


BROKEN = {
    "unsourced": (ASCEND | UNSOURCED, "CANN", "source /usr/local/Ascend/cann/set_env.sh"),
    "unsourced, old layout": (
        ASCEND | OLD_LAYOUT | UNSOURCED,
        "CANN",
        "source /usr/local/Ascend/ascend-toolkit/set_env.sh",
    ),
    "no CANN": (ASCEND | UNSOURCED | {CANN: None}, "CANN", "Install CANN 8.5"),
    "old CANN": (ASCEND | OLD_LAYOUT | {OLD_CANN: "version=8.2.RC1\n"}, "CANN", "8.2.RC1 goes only as far"),
    "bare container": (ASCEND | dict.fromkeys(DEVICES) | {".dockerenv": ""}, "devices", "--device /dev/davinci0"),
    "unmounted driver": (ASCEND | {DRIVER: None, ".dockerenv": ""}, "driver", "-v /usr/local/Ascend/driver"),
    "no driver": (ASCEND | dict.fromkeys([*DEVICES, DRIVER]), "driver", "no Ascend driver"),
    "no torch_npu": (ASCEND | {"pip:torch_npu": None}, "torch_npu", "pip install torch==2.9.0 torch-npu==2.9.0"),
    "torch was upgraded": (ASCEND | {"pip:torch": "2.13.0+cpu"}, "torch_npu", "not built for torch 2.13.0"),
    "CUDA torch": (
        ASCEND | versions("2.14.0", "2.14.0", "9.1.0") | {"site/torch/version.py": CUDA["site/torch/version.py"]},
        "torch",
        "whl/cpu",
    ),
    "torch_npu is ahead": (ASCEND | versions("2.14.0", "2.14.0", "8.5.0"), "torch_npu", "built for CANN 9.1.0"),
    "torch_npu is behind": (ASCEND | versions("2.7.1", "2.7.1", "8.5.0"), "torch_npu", "torch-npu==2.7.1.post2"),
    "old torch": (COMMON | {"pip:torch": "2.7.0"}, "torch", "'torch>=2.7.1'"),
    "CANN was upgraded": (ASCEND | {CANN: "version=9.1.0\n"}, "torch_npu", "torch==2.9.0 torch-npu==2.9.0.post6"),
    "new Python": (ASCEND | {"python": (3, 14)}, "torch_npu", "Use Python 3.13"),
    "flash-attn": (ASCEND | {"pip:flash_attn": "2.8.3"}, "flash-attn", "pip uninstall flash-attn"),
    "old transformers": (CUDA | {"pip:transformers": "4.57.1"}, "transformers", "'transformers>=5.17'"),
    "CPU torch on a GPU": (CUDA | {"site/torch/version.py": "cuda: Optional[str] = None\n"}, "CUDA", "CUDA build"),
    "old driver": (CUDA | {NVIDIA: "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat"}, "driver", "580"),
    "container without --gpus": (CUDA | {NVIDIA: None, ".dockerenv": ""}, "driver", "--gpus all"),
}


def problems(root, machine):
    environment = {}
    for key, value in machine.items():
        kind, _, name = key.rpartition(":")
        if kind == "pip" and value:
            key, value = f"site/{name}-{value}.dist-info/METADATA", f"Name: {name}\nVersion: {value}\n"
        if kind == "env" and value:
            environment[name] = value
        elif isinstance(value, str):
            (root / key).parent.mkdir(parents=True, exist_ok=True)
            (root / key).write_text(value)
    system = installed.read(root, environment, [str(root / "site")], machine["python"])
    return [finding for finding in diagnose(system) if finding.level != "ok"]


@pytest.mark.parametrize("machine", [ASCEND, ASCEND | OLD_LAYOUT, CUDA, COMMON | {"pip:torch": "2.9.1"}])
def test_a_sound_machine_has_no_problem(tmp_path, machine):
    assert problems(tmp_path, machine) == []


@pytest.mark.parametrize(
    "row", [("2.7.1", "2.7.1", "8.3.RC1"), ("2.7.1", "2.7.1.post8", "9.1.0"), ("2.14.1", "2.14.0", "9.1.0")]
)
def test_the_oldest_and_the_newest_torch_npu_are_sound(tmp_path, row):
    assert problems(tmp_path, ASCEND | versions(*row)) == []


@pytest.mark.parametrize("page", ["ascend.md", "ascend.zh.md"])
def test_the_docs_have_the_doctors_table(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    rows = re.findall(r"^\| (\d+\.\d+)\S* \| (.*) \|$", text, re.MULTILINE)
    listed = {name.strip("†"): cann for cann, names in rows for name in names.split(", ")}
    assert listed == {name: ".".join(row[1].split(".")[:2]) for name, row in compatibility.ASCEND.items()}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_machine_gets_one_diagnosis_with_its_fix(tmp_path, case):
    machine, subject, words = BROKEN[case]
    (found,) = problems(tmp_path, machine)
    assert (found.level, found.subject) == ("fault", subject) and words in f"{found.text} {found.fix}"


@pytest.mark.slow
def test_this_machines_ops_and_collectives_are_tried(cli):
    status, output, _ = cli("doctor", "--json")
    findings = {finding["subject"]: finding for finding in json.loads(output)["findings"]}
    assert status == 0, output
    ops = ["attention", "head", "RMSNorm", *["grouped matmul"] * (torch.__version__ >= (2, 9))]
    assert all("x the speed" in findings[name]["text"] for name in ops)
    assert "2 gloo ranks" in findings["collectives"]["text"]


@pytest.mark.parametrize(
    ("code", "words"),
    [("raise ImportError('libhccl.so: cannot open')", "libhccl.so"), ("import os; os.abort()", "signal 6")],
)
def test_it_works_when_torch_does_not(llama, chats, tmp_path, code, words):
    (tmp_path / "torch.py").write_text(code)
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])

    def run(*arguments):
        command = [sys.executable, "-m", "skylift", *arguments]
        return subprocess.run(
            command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True, cwd=tmp_path
        )

    result = run("doctor")
    assert result.returncode == 1 and words in result.stdout and "Traceback" not in result.stderr
    if "raise" in code:
        for nproc in "12":
            result = run("train", "--model", llama, "--data", chats, "--output", "o", "--nproc", nproc)
            assert "`skylift doctor` can tell why" in result.stderr


def test_the_least_versions_are_those_that_an_install_asks_for():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert all(f'"{name}>={least}"' in project for name, least in LEAST.items())
