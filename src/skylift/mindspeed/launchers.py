"""How many processes a script's launcher starts: torchrun, MindSpore's msrun, or accelerate with its config file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from skylift.mindspeed import configs
from skylift.mindspeed.flags import Flag, parse_flags
from skylift.mindspeed.shell import Word

COUNTS = "torchrun.nproc-per-node torchrun.local-worker-num torchrun.num-processes torchrun.config-file"


@dataclass(frozen=True)
class Launcher:
    flags: list[Flag]  # their names start with "torchrun.", whichever launcher it is
    world_size: int | None  # None if there is no launcher, or only running could tell
    machines: str  # as the script has it, which need not be a number


def read(words: list[Word], search: Sequence[Path]) -> Launcher:
    """`words` are those before the program."""
    flags = [replace(flag, values=flag.values[:1]) for flag in parse_flags(words, "torchrun.")[1]]
    given = {flag.name.removeprefix("torchrun."): flag.text for flag in flags}
    if "config-file" in given:
        given = {flag.name: flag.text for flag in configs.read(configs.find([given["config-file"]], search))} | given
    machines = given.get("nnodes") or given.get("num-machines") or "1"
    total, each = given.get("num-processes") or given.get("worker-num"), given.get("nproc-per-node") or "1"
    if total:
        local = given.get("local-worker-num", "")
        if total.isdecimal() and local.isdecimal() and int(local):
            machines = str(max(1, int(total) // int(local)))
        return Launcher(flags, (total.isdecimal() and int(total)) or None, machines)
    known = flags and each.isdecimal() and machines.isdecimal()
    return Launcher(flags, int(each) * int(machines) if known else None, machines)
