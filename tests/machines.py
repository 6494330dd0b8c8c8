"""Machines of a test's own: each has a network, a host name, a disk and processes, in Linux namespaces.

They are joined by a switch and have no route out. Their /etc/hosts is Debian's, where a machine's own name is
127.0.1.1. The namespaces have no names, and end with their first process, which ends when the test's process does.
"""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from subprocess import PIPE

import psutil
import pytest

from ranks import PRELOAD

PATIENCE = 240  # seconds; only a failing test waits this long
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


def require(*programs):
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("only root on Linux can make machines out of namespaces")
    if missing := [name for name in ("ip", "unshare", "nsenter", *programs) if not shutil.which(name, path=PATH)]:
        pytest.skip(f"{missing[0]} is not installed: run scripts/install-test-programs.sh")
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("no namespace can be made here")


def until(condition, explain=str):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return result


def _environment():
    """Nothing in it may choose an interface for Skylift, or lead Slurm's commands to a real cluster."""
    kept = {k: x for k, x in os.environ.items() if not k.endswith("_SOCKET_IFNAME") and not k.startswith("SLURM")}
    return kept | {"PATH": PATH}


class Namespaces:
    def __init__(self):
        # The first process reaps orphans, as init would, until its input closes.
        command = [*_UNSHARE, "sh", "-c", "echo; cat; true"]
        self._unshare = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        assert self._unshare.stdout.readline(), self._unshare.communicate()[1]
        (self._first,) = psutil.Process(self._unshare.pid).children()
        self.pid, self.variables = self._first.pid, {}

    def shell(self, script):
        """Run a script to its end, and return what it printed."""
        command = ["nsenter", "--target", str(self.pid), "--net", "--uts", "--mount", "--pid", "bash", "-ec", script]
        options = {"env": _environment() | self.variables, "stdin": subprocess.DEVNULL, "timeout": PATIENCE}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def daemon(self, script, log):
        self.shell(f"setsid -f sh -c '{script}' </dev/null >>{log} 2>&1")

    def close(self):
        with suppress(psutil.NoSuchProcess):
            self._first.kill()  # and with it, the kernel kills every process in the namespace
        self._unshare.communicate()


class Machine(Namespaces):
    """`disk` is where the test finds the files that the machine itself has under `network.mount`."""

    def __init__(self, network, number):
        super().__init__()
        self.name, self.disk = f"node{number}", network.folder / f"disk{number}"
        self._network, self._number, self._port = network, number, f"port{number}-{self.pid}"
        self.variables = {"SKYLIFT_CACHE": str(network.mount / "cache")}

    def boot(self, count):
        network, link = self._network, f"eth{self._number}"  # so that no one name is right on every machine
        self.disk.mkdir(exist_ok=True)
        others = "".join(f"192.0.2.{n + 1} node{n}\n" for n in range(count) if n != self._number)
        (self.disk / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n{others}")
        (self.disk / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        cable = ["ip", "link", "add", "name", self._port, "netns", network.switch.pid, "type", "veth"]
        cable += ["peer", "name", link, "netns", self.pid]
        # Only the network is entered, because process ids have another meaning inside.
        inside = ["nsenter", "--target", network.switch.pid, "--net"]
        subprocess.run(list(map(str, inside + cable)), env=_environment(), check=True)
        self.shell(f"""
            hostname {self.name}
            mount --bind {self.disk}/hosts /etc/hosts
            mount --bind {self.disk}/nsswitch.conf /etc/nsswitch.conf
            mount --bind {self.disk} {network.mount}
            ip link set lo up
            ip link add name docker0 index 2000 type bridge  # an interface that leads nowhere
            ip address add 198.51.100.1/24 dev docker0
            ip link set docker0 up
            ip address add 192.0.2.{self._number + 1}/24 dev {link}
            ip link set {link} up
        """)
        self.plug_in()

    def plug_in(self):
        self._network.switch.shell(f"ip link set {self._port} master switch up")

    def cut_off(self):
        """Packets vanish, and no connection is closed."""
        self._network.switch.shell(f"ip link set {self._port} nomaster")

    def lose_power(self):
        self.cut_off()
        self.close()

    def slow_down(self, milliseconds, megabits):
        """Limit the rate towards this machine, and delay each direction. Not every kernel has netem, so VDE delays."""
        switch, hub, log = self._network.switch, self._network.folder / "hub", self._network.folder / "vde.log"
        switch.shell(f"""
            ip link add name detour up type bridge
            for tap in near far; do ip tuntap add $tap mode tap; ip link set $tap up; done
            ip link set {self._port} master detour
            ip link set near master detour
            ip link set far master switch
            tc qdisc add dev {self._port} root tbf rate {megabits}mbit burst 32k latency 1s
            vde_switch --daemon --hub --tap near --sock {hub} </dev/null >{log} 2>&1
        """)
        until((hub / "ctl").exists, log.read_text)
        switch.daemon(f"sleep infinity | wirefilter -v {hub}:tap://far -d {milliseconds}", log)

    def skylift(self, *arguments, **variables):
        """Start the `skylift` command in `network.mount`. It is forked from a process that has done the imports."""
        variables = _environment() | self.variables | {name: str(value) for name, value in variables.items()}
        log = self._network.folder / f"{self.name}-{time.monotonic_ns()}.log"
        log.touch()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOAD)
        job = self.pid, self._network.mount, list(map(str, arguments)), variables, log
        (process := context.Process(target=_run_inside, args=job)).start()
        return Command(process, log)


class Command:
    def __init__(self, process, log):
        self.process, self.output = process, log.read_text

    def ended(self, status):
        self.process.join(PATIENCE)
        assert self.process.exitcode == status and "Traceback" not in self.output(), self.output()
        return self.output()


def _run_inside(pid, folder, arguments, variables, log):
    from skylift.cli.main import run

    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    for namespace in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts", "pid", "mnt")]:
        assert ctypes.CDLL(None).setns(namespace, 0) == 0
    if child := os.fork():  # only a child is in the machine's process namespace
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.exit(run(arguments))


class Network:
    def __init__(self, folder, count):
        self.folder, self.mount, self._count = folder, folder / "disk", count
        self.mount.mkdir()
        self.switch = Namespaces()
        self.started = [self.switch]

    def boot(self, number):
        """A machine, with the disk that it had before, if any."""
        self.started.append(machine := Machine(self, number))
        machine.boot(self._count)
        return machine


@contextmanager
def network(folder, count=2):
    require()
    made = Network(folder, count)
    try:
        made.switch.shell("ip link add name switch up type bridge")
        yield made
    finally:
        for namespaces in made.started:
            with suppress(ValueError):  # it has been closed before
                namespaces.close()
