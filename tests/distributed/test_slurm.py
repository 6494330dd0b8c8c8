"""Under a real Slurm: what its tasks take themselves for, and a job that meets its time limit."""

import re
import signal
import sys

import pytest

import harness
import slurm
from machines import until
from skylift.distributed import env, signals

PLACE = """
import pathlib, sys
from skylift.distributed import env

here = env.current()
pathlib.Path(f"{sys.argv[1]}.{here.rank}").write_text(f"{here.size} {here.local_size} {here.whole_machine}")
"""
# There is no card here, so a stand-in for the driver shows a process those that the variable lists.
CARD = """
import os, types
from skylift.devices.cuda import Cuda
from skylift.distributed import env
from skylift.errors import SkyliftError

cards, chosen, here = os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(","), [], env.current()
Cuda.api = types.SimpleNamespace(device_count=cards.__len__, set_device=chosen.append, current_device=chosen.pop)
print("task", here.rank, "card", cards[Cuda(here.device_index).torch_device.index], flush=True)
try:
    Cuda(2)  # as the third process of --nproc would
except SkyliftError as error:
    print(error, flush=True)
"""
PROLOG = """#!/bin/sh
echo export ASCEND_RT_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES
echo unset CUDA_VISIBLE_DEVICES
"""
WAITS = """
import os, pathlib, time

def callback(run, metrics):
    if run.step == 3 and "SLURM_RESTART_COUNT" not in os.environ and run.trainer.rank == 1:
        pathlib.Path("held").touch()
        while not run._signals:
            time.sleep(0.05)
"""
JOB = """#!/bin/bash
#SBATCH --nodes 2 --ntasks-per-node 1 --time 60 --signal USR1@1800 --requeue --open-mode append --output job.log
srun {python} -m skylift train {single}/config.yaml --output {output} --callbacks waits.py:callback
status=$?
if [ $status = 138 ]; then scontrol requeue $SLURM_JOB_ID; fi
exit $status
"""


@pytest.fixture
def nodes(tmp_path):
    with slurm.cluster(tmp_path) as made:
        yield made


@pytest.mark.slow
def test_a_shell_from_srun_is_one_process_and_tasks_are_ranks_wherever_they_are_started(nodes, tmp_path):
    (tmp_path / "place.py").write_text(PLACE)
    place = f"{sys.executable} place.py"
    typed = [f"{place} typed", f"srun --overlap -n 2 timeout 200 {place} nested"]
    typed += [f"sbatch --wait -n 1 --wrap '{place} submitted'", "exit\n"]
    (tmp_path / "keys").write_text("; ".join(typed))
    nodes[0].shell(f"""
        cd {tmp_path}
        HISTFILE=/dev/null script -qec "srun -n 8 --pty bash --norc" /dev/null <keys
        script -qec "srun -n 2 --pty sh -c '{place} terminal; true'" /dev/null
        srun -N 2 -n 3 --distribution cyclic {place} uneven
    """)
    expected = {"typed": ["1 1 True"], "submitted": ["1 1 True"], "nested": ["2 2 False"] * 2}
    expected |= {"terminal": ["2 2 False"] * 2, "uneven": ["3 2 False", "3 1 False", "3 2 False"]}
    assert {name: [file.read_text() for file in sorted(tmp_path.glob(f"{name}.*"))] for name in expected} == expected


@pytest.mark.slow
def test_each_task_takes_a_card_of_its_own_whether_it_sees_one_or_all(nodes, tmp_path):
    (tmp_path / "card.py").write_text(CARD)
    (tmp_path / "prolog").write_text(PROLOG)  # Slurm knows no NPUs, so sites list them in such a script
    (tmp_path / "prolog").chmod(0o755)
    srun = f"srun -N 1 -n 2 --task-prolog {tmp_path}/prolog"
    for request in ("--gpus-per-task 1", "--gpus-per-node 2"):
        said = nodes[0].shell(f"{srun} {request} {sys.executable} {tmp_path}/card.py")
        assert sorted(re.findall(r"task \d card \d", said)) == ["task 0 card 0", "task 1 card 1"]
        assert said.count("Lower --nproc") == 2


@pytest.mark.slow
def test_a_batch_job_saves_before_its_time_limit_and_goes_on_when_requeued(nodes, llama, chats, tmp_path):
    single, output, log = tmp_path / "single", tmp_path / "disk" / "out", tmp_path / "job.log"
    harness.train(llama, chats, single, steps=6, lr=3e-3, optim__eps=1e-4)
    (tmp_path / "waits.py").write_text(WAITS)
    (tmp_path / "job.sh").write_text(JOB.format(python=sys.executable, single=single, output=output))
    log.touch()
    job = nodes[0].shell(f"cd {tmp_path}; sbatch --parsable job.sh").strip()

    def state():
        return re.search(r"JobState=(\w+)", nodes[0].shell(f"scontrol show job {job}"))[1]

    def wait_for(condition):
        until(lambda: condition() or state() == "FAILED", log.read_text)
        assert condition(), log.read_text()

    wait_for((tmp_path / "held").exists)
    nodes[0].shell(f"scontrol update JobId={job} TimeLimit=20")  # so the limit is now near enough for the warning
    wait_for(lambda: state() == "PENDING")
    assert "stopped and saved after step 3" in log.read_text()
    # Slurm holds a requeued job for two minutes, and refuses to start one in the second in which it has ended it.
    nodes[0].shell(f"scontrol update JobId={job} TimeLimit=60 StartTime=now+3")
    wait_for(lambda: state() == "COMPLETED")
    assert "Resuming after step 3" in log.read_text() and "Traceback" not in log.read_text()
    harness.assert_same_run(nodes[0].disk / "out", single)
    assert list(nodes[1].disk.glob("out/checkpoints/step-00000006/__1_*"))


def test_slurms_counts_of_tasks_are_expanded():
    assert env.tasks_per_node("16(x3),4,1(x2)") == [16, 16, 16, 4, 1, 1]


def test_a_program_keeps_its_own_handler_for_sigusr1():
    with signals.catch_stop_signals(True) as caught:
        assert signal.getsignal(signal.SIGUSR1) != signal.SIG_DFL  # or the next line would end the tests
        signal.raise_signal(signal.SIGUSR1)
    own = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: own.append(number))
    try:
        with signals.catch_stop_signals(True) as later:
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (caught, later, own) == ([signal.SIGUSR1], [], [signal.SIGUSR1])
