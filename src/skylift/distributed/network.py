"""Which machine each rank is on, and which of its network interfaces reaches the others.

Left alone, gloo binds to the address that the host name resolves to. On Debian and Ubuntu that is 127.0.1.1, which no
other machine can reach. NCCL and HCCL choose without the host name, and often a faster network, so they keep their own
choice unless the whole job is on loopback.
"""

import ipaddress
import json
import os
import socket
import sys
from typing import Any

import psutil

from skylift.devices.kinds import BACKENDS, HOST_BACKEND, interface_variable
from skylift.distributed.env import DistEnv


def configure(store: Any, env: DistEnv) -> list[str]:
    """Set this rank's interface unless the user has. Returns each rank's host name, or none if there is one machine."""
    with socket.create_connection((env.address, env.port), store.timeout.total_seconds()) as probe:
        address = probe.getsockname()[0]
    names, addresses = zip(*_all_gather(store, env, [socket.gethostname(), address]), strict=True)
    remote = [other for other in addresses if not _is_loopback(other)]
    if remote and _is_loopback(address):  # the master's machine knows itself by loopback, so it goes by the way back
        address = _source_address(remote[0], env.port)
    if sys.platform == "linux" and (interface := _interface_with(address)):
        for backend in BACKENDS if env.on_loopback and not remote else [HOST_BACKEND]:
            os.environ.setdefault(interface_variable(backend), interface)
    return list(names) if len(set(names)) > 1 else []


def advice() -> str:
    """What to do when the ranks have met at the master, and yet cannot connect to each other."""
    variable = interface_variable(HOST_BACKEND)
    return (
        f"Ranks connect to each other on ports of their own choosing, here with {variable}="
        f"{os.environ.get(variable, '')}. Set it on each machine to an interface that the others can reach, and let "
        "the firewall pass all ports between them."
    )


def _all_gather(store: Any, env: DistEnv, value: Any) -> list[Any]:
    """Rank 0 gathers, so that the store's requests grow with the number of ranks and not with its square."""
    store.set(f"machine/{env.rank}", json.dumps(value))
    if env.rank == 0:
        values = store.multi_get([f"machine/{rank}" for rank in range(env.size)])
        store.set("machines", json.dumps(list(map(json.loads, values))))
    return json.loads(store.get("machines"))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _source_address(target: str, port: int) -> str:
    """Connecting a UDP socket looks up the route, and sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in target else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((target, port))
        return probe.getsockname()[0]


def _interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
