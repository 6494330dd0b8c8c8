"""This process's rank and the job's size, from the environment variables of torchrun, Slurm or ModelArts."""

import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from skylift.devices.kinds import MODELARTS_DEVICES
from skylift.errors import SkyliftError

_DEFAULT_PORT = 29500
IN_RAY_ACTOR = "SKYLIFT_OWN_DEVICE"  # set by our Ray launcher. Ray shows each actor its own device alone.


@dataclass(frozen=True)
class DistEnv:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # processes on this machine
    address: str = "127.0.0.1"  # of rank 0
    port: int = 0
    whole_machine: bool = True  # whether this is the only process of its machine, and so may launch workers
    devices: int = 1  # how many workers it then launches unless --nproc is given
    own_device: bool = False  # whether Ray shows this process its own device alone

    @property
    def device_index(self) -> int | None:
        """The device that this rank must use, or None if it does not share the visible devices with other ranks."""
        return None if self.size == 1 or self.own_device else self.local_rank

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.address).is_loopback
        except ValueError:
            return self.address == "localhost"


def current(environment: Mapping[str, str] = os.environ) -> DistEnv:
    def text(name: str) -> str:
        if not environment.get(name):
            raise SkyliftError(f"this process is one of several, but {name} is not set. Set it on every machine.")
        return environment[name]

    def number(name: str, default: int | None = None) -> int:
        if default is not None and not environment.get(name):
            return default
        if not text(name).isdecimal():
            raise SkyliftError(f"the variable {name} must be a whole number, not {text(name)!r}.")
        return int(text(name))

    if "RANK" in environment and "WORLD_SIZE" in environment:
        size, started = number("WORLD_SIZE"), "LOCAL_RANK" in environment
        address = text("MASTER_ADDR") if size > 1 else DistEnv.address
        local = number("LOCAL_RANK", 0), number("LOCAL_WORLD_SIZE", 1)
        port, own = number("MASTER_PORT", _DEFAULT_PORT), IN_RAY_ACTOR in environment
        return DistEnv(number("RANK"), size, *local, address, port, not started, own_device=own)
    if number("SLURM_STEP_NUM_TASKS", 1) > 1 and not _runs_alone(environment):  # only srun sets this
        size, nodes = number("SLURM_STEP_NUM_TASKS"), number("SLURM_STEP_NUM_NODES")
        counts = tasks_per_node(environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
        local_size = counts[number("SLURM_NODEID")] if len(counts) == nodes else -(-size // nodes)
        address = environment.get("MASTER_ADDR") or first_host(text("SLURM_STEP_NODELIST"))
        port = number("MASTER_PORT", 20000 + number("SLURM_JOB_ID", 0) % 10000)  # jobs may share a machine
        local = number("SLURM_LOCALID"), local_size
        return DistEnv(number("SLURM_PROCID"), size, *local, address, port, size == nodes)
    if "VC_WORKER_HOSTS" in environment and "MA_NUM_HOSTS" in environment:
        size, devices = number("MA_NUM_HOSTS"), max(1, number(MODELARTS_DEVICES, 1))
        address = text("VC_WORKER_HOSTS").split(",")[0] if size > 1 else DistEnv.address
        port = number("MASTER_PORT", _DEFAULT_PORT)
        return DistEnv(number("VC_TASK_INDEX"), size, address=address, port=port, devices=devices)
    return DistEnv()


def _runs_alone(environment: Mapping[str, str]) -> bool:
    """Whether this command has the variables of a step of several tasks, and yet runs only once.

    That holds in the shell of `srun -n 8 --pty bash`, and in a batch script that was submitted from there. Variables
    cannot tell these from a real task, since an `srun` in that shell passes them all on. The task's process can.
    """
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID") != "0":
        return False
    try:
        task = psutil.Process(int(environment["SLURM_TASK_PID"]))
        # Only an interactive shell gives each command a process group of its own.
        is_typed = task.terminal() is not None and os.getpgid(task.pid) != os.getpgrp()
        return is_typed or any(word.endswith("/slurm_script") for word in task.cmdline())
    except (KeyError, ValueError, OSError, psutil.Error):  # a container may hide the task's process
        return os.isatty(0)


def tasks_per_node(counts: str) -> list[int]:
    """Each node's number of tasks, from a Slurm list such as `8(x3),4`."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]


def first_host(hosts: str) -> str:
    """The first name in a Slurm list such as `node[03-05,09],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
