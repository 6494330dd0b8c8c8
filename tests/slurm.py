"""A real Slurm cluster on two machines of a test's own. Its daemons live and end in their namespaces."""

import os
import secrets
from contextlib import contextmanager

import machines

CONFIG = """
ClusterName=test
SlurmctldHost=node0(192.0.2.1)
SlurmUser=root
AuthInfo=socket={disk}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={disk}/spool
SlurmctldPidFile={disk}/slurmctld.pid
SlurmdPidFile={disk}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
ReturnToService=2
GresTypes=gpu
NodeName=node[0-1] NodeAddr=192.0.2.[1-2] CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


@contextmanager
def cluster(folder):
    """Yield the two machines. Each has eight CPUs and two cards, as far as Slurm knows."""
    machines.require("munged", "slurmctld", "slurmd", "sbatch", "script")
    with machines.network(folder) as network:
        nodes, log = [network.boot(0), network.boot(1)], folder / "slurm.log"
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, disk=network.mount))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/card[0-1]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").write_text(secrets.token_hex(32))
        (folder / "key").chmod(0o600)
        for number in range(2):
            (folder / f"card{number}").symlink_to(os.devnull)
        files = f"--key-file {folder}/key --pid-file {network.mount}/pid --seed-file {network.mount}/seed"
        for node in nodes:
            (node.disk / "spool").mkdir()
            node.variables["SLURM_CONF"] = str(folder / "slurm.conf")
            node.shell("mount -t tmpfs none /sys/fs/cgroup")  # so that Slurm cannot touch the real ones
            node.daemon(f"munged --foreground --force --socket {network.mount}/munge {files}", log)
            machines.until((node.disk / "munge").exists, log.read_text)
        nodes[0].daemon("slurmctld -D", log)
        for node in nodes:
            node.daemon("slurmd -D", log)
        machines.until(lambda: nodes[0].shell("sinfo -hN -o %T || true").split() == ["idle"] * 2, log.read_text)
        yield nodes
