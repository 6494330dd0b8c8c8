"""Jobs across machines that have their own network, host name and disk, and the faults that only those can have."""

import shutil
import time

import pytest

import harness
import machines
import tiny
from machines import until

pytestmark = pytest.mark.slow

STEPS, TIMEOUT = 6, 20
OPTIONS = {"lr": 3e-3, "optim__eps": 1e-4, "optim__schedule": "constant", "steps": STEPS}
FAULTS = """
import os, pathlib, sys, time

def hold():
    pathlib.Path("held").touch()
    while not pathlib.Path("released").exists():
        time.sleep(0.05)

def hold_in_save(event, arguments):
    if event == "open" and "step-00000004" in str(arguments[0]) and ".distcp" in str(arguments[0]):
        hold()

def callback(run, metrics):
    if run.step == 3 and os.environ.get("HOLD") == "step":
        run._writer.wait()
        hold()
    if run.step == 3 and os.environ.get("HOLD") == "save":
        sys.addaudithook(hold_in_save)
"""


@pytest.fixture(scope="module")
def single(llama, tmp_path_factory):
    """The run of one process, in a folder with its data."""
    machines.require()
    folder = tmp_path_factory.mktemp("single")
    harness.train(llama, tiny.write_rows(folder / "chats.jsonl", tiny.chat_rows(24)), folder / "out", **OPTIONS)
    return folder / "out"


@pytest.fixture
def network(tmp_path):
    with machines.network(tmp_path) as made:
        yield made


@pytest.fixture
def nodes(network, llama, single):
    booted = [network.boot(0), network.boot(1)]
    for node in booted:
        shutil.copytree(llama, node.disk / "model")
        shutil.copy(single.parent / "chats.jsonl", node.disk)
        (node.disk / "faults.py").write_text(FAULTS)
    return booted


def train(node, among, *flags, **variables):
    """Start one machine's part of a job, with the variables that any scheduler sets. The first machine is master."""
    options = [x for name, value in OPTIONS.items() for x in ("--" + name.replace("__", "."), value)]
    options += ["--model", "model", "--data", "chats.jsonl", "--output", "out", "--callbacks", "faults.py:callback"]
    options += ["--batch-size", 4, "--precision", "fp32", "--shuffle", "false", "--checkpoint.every", 2]
    place = {"RANK": among.index(node), "WORLD_SIZE": len(among), "MASTER_ADDR": among[0].name}
    return node.skylift("train", *options, *flags, **place, **variables)


def finish(nodes, *flags):
    return "".join(command.ended(0) for command in [train(node, nodes, *flags) for node in nodes])


def wait_until_held(node, commands):
    until(lambda: (node.disk / "held").exists() or not all(command.process.is_alive() for command in commands))
    assert (node.disk / "held").exists(), [command.output() for command in commands]


def last_lines(commands):
    """Called right after a fault. The collectives' own timeout would take twice as long as is allowed here."""
    began = time.monotonic()
    lines = [command.ended(1).splitlines()[-1] for command in commands]
    assert time.monotonic() - began < TIMEOUT + 10  # with room for a loaded machine
    return lines


def test_a_job_whose_master_comes_last_over_a_slow_link_gives_the_losses_of_one_process(nodes, single):
    machines.require("tc", "vde_switch", "wirefilter")
    master, other = nodes
    other.slow_down(milliseconds=10, megabits=20)
    early = train(other, nodes)
    refusals = "awk '/^Tcp: [0-9]/ {print $15}' /proc/net/snmp"  # the count of resets that the machine has sent
    until(lambda: int(master.shell(refusals)) or not early.process.is_alive(), early.output)
    assert "2 ranks" in train(master, nodes).ended(0)
    early.ended(0)
    harness.assert_same_run(master.disk / "out", single)
    for rank, node in enumerate(nodes):
        assert {file.name[:3] for file in node.disk.glob("out/checkpoints/*/*.distcp")} == {f"__{rank}"}


def test_a_partition_is_named_on_both_sides_and_the_job_resumes_under_another_master(nodes, single):
    master, other = nodes
    commands = [train(node, nodes, "--nproc", 2, "--parallel.timeout", TIMEOUT, HOLD="step") for node in nodes]
    for node in nodes:
        wait_until_held(node, commands)
    other.cut_off()
    for node in nodes:
        (node.disk / "released").touch()
    here, there = last_lines(commands)
    assert here.startswith("skylift: error: rank 2 (node1) stays silent, and so do 1 more")
    assert there.startswith("skylift: error: rank 0 (node0), or the machine that it runs on, no longer answers")
    other.plug_in()
    assert "Resuming after step 2" in finish([other, master])
    harness.assert_same_run(other.disk / "out", single)


def test_a_machine_killed_in_a_save_is_named_and_the_job_resumes_with_it_and_without(network, nodes, single):
    master, victim = nodes
    flags = "--parallel.timeout", TIMEOUT
    commands = [train(master, nodes, *flags), train(victim, nodes, *flags, HOLD="save")]
    wait_until_held(victim, commands)
    victim.lose_power()
    assert last_lines(commands[:1])[0].startswith("skylift: error: rank 1 (node1) stays silent")
    assert all((node.disk / "out/checkpoints/.step-00000004.partial").is_dir() for node in nodes)

    assert "copy their checkpoints" in train(master, [master]).ended(1)
    shutil.copytree(master.disk / "out", master.disk / "alone")
    shutil.copytree(victim.disk / "out/checkpoints", master.disk / "alone/checkpoints", dirs_exist_ok=True)
    assert "Resuming after step 2" in finish([master], "--output", "alone")
    harness.assert_same_run(master.disk / "alone", single)

    assert "Resuming after step 2" in finish([master, network.boot(1)])
    harness.assert_same_run(master.disk / "out", single)


def test_an_interface_that_the_user_chose_is_kept_and_blamed_when_it_leads_nowhere(nodes):
    commands = [train(node, nodes, "--parallel.timeout", TIMEOUT, GLOO_SOCKET_IFNAME="docker0") for node in nodes]
    for command in commands:
        line = command.ended(1).splitlines()[-1]
        assert "cannot connect to the other ranks" in line and "GLOO_SOCKET_IFNAME=docker0" in line
        assert "(node" in line and "--parallel.timeout" not in line
