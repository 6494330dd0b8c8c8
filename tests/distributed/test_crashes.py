"""Real processes that are killed, frozen and restarted, under each way of starting them."""

import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch

import harness
from harness import column
from skylift import ParallelConfig, SkyliftError
from skylift.distributed import env, join, launch
from skylift.errors import OutOfMemoryRestart, RankFailure

SKYLIFT = [sys.executable, "-m", "skylift"]
PIPELINE = "--parallel.pp" if harness.HAS_PIPELINES else "--parallel.cp"
OPTIONS = {"lr": 3e-3, "optim__eps": 1e-4, "optim__schedule": "constant", "shuffle": True}


@pytest.fixture
def start(llama, chats, tmp_path):
    """Start a job with OPTIONS. Whatever is left of it at the end of the test is killed."""
    started = []

    def call(*flags, program=SKYLIFT, output="out", **variables):
        options = [x for name, value in OPTIONS.items() for x in ("--" + name.replace("__", "."), value)]
        words = [*program, "train", "--model", llama, "--data", chats, "--output", tmp_path / output, *options]
        words += ["--batch-size", 4, "--precision", "fp32", *flags]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        started.append(psutil.Popen(list(map(str, words)), stderr=subprocess.PIPE, text=True, env=environment))
        return started[-1]

    yield call
    for process in started:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def steps_done(output):
    file = output / "metrics.jsonl"
    return file.read_text().count("\n") if file.exists() else 0


def workers(launcher):
    ranked = [child for child in launcher.children() if "RANK" in child.environ()]
    return sorted(ranked, key=lambda child: child.environ()["RANK"])


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def ended(process, status):
    errors = process.communicate(timeout=240)[1]
    assert process.returncode == status and "Traceback" not in errors, errors
    return errors


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_as_one_never_killed(start, ranks, llama, chats, tmp_path):
    kills = 7  # enough for each kind of moment and each victim
    output, generator, steps = tmp_path / "out", random.Random(kills), 12 * kills
    flags = "--nproc", 2, "--steps", steps, "--checkpoint.every", 1
    for number in range(kills):
        done, launcher = steps_done(output), start(*flags)
        if number % 7 == 6:  # while it starts or resumes
            time.sleep(generator.uniform(1, 9))
        else:
            until(lambda: steps_done(output) > done + 1)  # noqa: B023
            time.sleep(generator.uniform(0, 0.1))
        if number % 2 == 0 and number % 7 != 6:
            until(lambda: any(output.glob("checkpoints/.step-*.partial/*.distcp")))
        members = workers(launcher)
        (launcher if number % 3 == 0 else generator.choice(members)).kill()
        assert "damaged" not in launcher.communicate(timeout=60)[1]
        until(lambda: all(map(is_gone, members)), 10)  # noqa: B023
    assert not (output / "model").exists()
    assert "Resuming after step" in ended(start(*flags), 0)
    ranks.run(2, harness.train, llama, chats, tmp_path / "whole", steps=steps, **OPTIONS)
    for name in ("step", "loss", "grad_norm", "tokens"):
        assert column(harness.metrics(output), name) == column(harness.metrics(tmp_path / "whole"), name)
    torch.testing.assert_close(harness.weights(output), harness.weights(tmp_path / "whole"), rtol=0, atol=0)
    assert sorted(path.name for path in (output / "checkpoints").iterdir()) == [
        f"step-{step:08}" for step in (steps - 1, steps)
    ]


@pytest.mark.slow
def test_sigterm_saves_and_a_second_writer_is_refused(start, cli, llama, chats, tmp_path):
    launcher = start("--nproc", 2, PIPELINE, 2, "--steps", 100_000)
    until(lambda: steps_done(tmp_path / "out"))
    assert "another run" in cli("train", "--model", llama, "--data", chats, "--output", tmp_path / "out")[2]
    members = workers(launcher)
    for process in (*members, launcher):  # as Slurm and Kubernetes do; the launcher passes it on once more
        process.terminate()
    assert ended(launcher, 128 + signal.SIGTERM).count("stopped and saved") == 1
    assert all(map(is_gone, members))
    assert (tmp_path / "out" / "checkpoints" / f"step-{steps_done(tmp_path / 'out'):08}").is_dir()


@pytest.mark.slow
def test_a_dead_rank_is_named_and_restarted_and_a_frozen_one_ends_the_job(start, tmp_path):
    output = tmp_path / "out"
    limits = "--parallel.timeout", 15, "--parallel.restarts", 1
    launcher = start("--nproc", 2, "--steps", 100_000, "--checkpoint.every", 2, *limits)
    until(lambda: steps_done(output) > 6)
    first = workers(launcher)
    first[1].kill()
    until(lambda: all(map(is_gone, first)), 10)
    done = steps_done(output)
    until(lambda: steps_done(output) > done + 2)
    second, began = workers(launcher), time.monotonic()
    second[1].suspend()
    errors = ended(launcher, 1)
    assert time.monotonic() - began < 15 + 5  # with room for a loaded machine
    assert "rank 1 was killed" in errors and "Resuming after step" in errors
    assert errors.splitlines()[-1].startswith("skylift: error: rank 1 stays silent")
    assert all(map(is_gone, second))


HANGS = """
import os, time
from skylift.cli.main import main
from skylift.distributed.stage import Stage

def forgets_to_return(*arguments, forward=Stage.forward, calls=[]):
    calls.append(None)
    while len(calls) == 5 and os.environ["SLURM_PROCID"] == os.environ["VICTIM"]:
        time.sleep(1)
    return forward(*arguments)

Stage.forward = forgets_to_return
main()
"""


def slurm(rank, port):
    layout = {"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 1, "STEP_NODELIST": "localhost", "PROCID": rank, "LOCALID": rank}
    return {f"SLURM_{name}": value for name, value in layout.items()} | {"MASTER_PORT": port}


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "pp"), [(1, 1), (0, 2), (1, 2)])
def test_under_slurm_a_stuck_rank_is_named_and_every_rank_ends(start, victim, pp):
    port, program = free_port(), [sys.executable, "-c", HANGS]
    flags = "--steps", 9, "--parallel.timeout", 15, PIPELINE, pp
    tasks = [start(*flags, program=program, VICTIM=victim, **slurm(rank, port)) for rank in (0, 1)]
    for task in tasks:
        assert f"rank {victim} is stuck in forgets_to_return" in ended(task, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "how"), [(1, "kill"), (0, "kill"), (0, "suspend")])
def test_without_a_launcher_the_survivor_names_the_lost_rank(start, tmp_path, victim, how):
    port = free_port()
    tasks = [start("--steps", 100_000, "--parallel.timeout", 15, **slurm(rank, port)) for rank in (0, 1)]
    until(lambda: steps_done(tmp_path / "out") > 2)
    getattr(tasks[victim], how)()
    assert f"skylift: error: rank {victim}" in ended(tasks[1 - victim], 1)


@pytest.mark.slow
def test_torchrun_restarts_a_job_that_then_resumes(start, llama, chats, tmp_path):
    # Its agent listens on every interface unless it is given a socket, so this needs a network of its own.
    alone = harness.only_loopback()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--max-restarts", 1]
    program = [*alone, *torchrun, "--master-addr", "127.0.0.1", "-m", "skylift"]
    agent = start("--steps", 60, "--checkpoint.every", 3, "--parallel.tp", 2, program=program)
    until(lambda: steps_done(tmp_path / "out") > 7)
    workers(agent)[1].kill()
    errors = agent.communicate(timeout=240)[1]
    assert agent.returncode == 0 and "Resuming after step" in errors, errors
    harness.train(llama, chats, tmp_path / "single", steps=60, **OPTIONS)
    harness.assert_same_run(tmp_path / "out", tmp_path / "single", 1e-3)


@pytest.mark.slow
def test_modelarts_machines_start_their_own_ranks_and_need_no_shared_storage(start, llama, chats, tmp_path):
    hosts = {"VC_WORKER_HOSTS": "localhost,localhost", "MA_NUM_HOSTS": 2, "MA_NUM_GPUS": 2}
    for steps, layout in ((3, ["--parallel.tp", 2]), (6, [PIPELINE, 2])):
        hosts["MASTER_PORT"] = free_port()
        machines = [start("--steps", steps, *layout, output=f"disk{n}", VC_TASK_INDEX=n, **hosts) for n in (0, 1)]
        assert "4 ranks" in "".join([ended(machine, 0) for machine in machines])
    harness.train(llama, chats, tmp_path / "single", steps=6, **OPTIONS)
    harness.assert_same_run(tmp_path / "disk0", tmp_path / "single")


@pytest.mark.slow
def test_an_impossible_layout_is_refused_once_and_before_any_weight_is_read(start, llama, tmp_path):
    broken = tmp_path / "model"
    broken.mkdir()
    for file in llama.iterdir():
        (broken / file.name).write_bytes(b"not weights" if file.suffix == ".safetensors" else file.read_bytes())
    errors = ended(start("--model", broken, "--nproc", 2, "--parallel.tp", 3), 1)
    assert errors.count("skylift: error: ") == 1 and not (tmp_path / "out").exists()
    assert "--parallel.tp 3 does not divide the 2 processes" in errors and "--nproc 3; --parallel.tp 2" in errors


SCRIPT = """
import sys
from skylift import console
from skylift.distributed import env, join

here = env.current()
for _ in range(2):
    with join.process_group(here, "gloo", 60) as world:
        assert join.current_world(here, "gloo", 60) is world and world.all_gather_object(here.rank) == [0, 1]
world = join.current_world(here, "gloo", 60)
with join.process_group(here, "gloo", 60) as inner:
    inner.all_gather_object()
assert join.current_world(here, "gloo", 60) is world and world.all_gather_object(here.rank) == [0, 1]
console.say("said once")
sys.exit(3 * here.rank)
"""


def test_a_script_joins_again_and_again_and_leaves_in_silence(start):
    port = free_port()
    tasks = [start(program=[sys.executable, "-c", SCRIPT], **slurm(rank, port)) for rank in (0, 1)]
    assert [ended(tasks[0], 0), ended(tasks[1], 3)] == ["said once\n", ""]


def launched(body, **options):
    """Call `body(world)` on two new ranks, under the watchdog."""
    parallel = ParallelConfig(**options)

    def function():
        with join.process_group(env.current(), "gloo", parallel.timeout) as world:
            body(world)

    launch.run(function, env.DistEnv(), 2, parallel, "cpu")


@pytest.mark.slow
def test_a_closure_runs_from_any_thread_on_loopback_and_restarts_after_an_oom(tmp_path, monkeypatch, capfd):
    (tmp_path / "users_module.py").write_text("def double(x): return 2 * x")
    monkeypatch.syspath_prepend(tmp_path)
    from users_module import double

    def body(world):
        (tmp_path / f"rank{world.rank}").write_text(str(double(world.rank + 1)))
        assert launch.processes(env.current(), 2, ParallelConfig(restarts=1)) == 0
        sockets = [x for process in (psutil.Process(), psutil.Process().parent()) for x in process.net_connections()]
        assert {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        first = not (tmp_path / "tried").exists()
        world.barrier()
        (tmp_path / "tried").touch()
        if first:
            raise OutOfMemoryRestart("out of memory.")

    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launched, body).result()
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["2", "4"]
    assert capfd.readouterr().err == "warning: out of memory. Restarting.\n"
    launched(body)
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]


@pytest.mark.slow
def test_ranks_that_all_run_out_of_memory_do_not_wait_for_a_collective_in_flight(tmp_path):
    def body(world):
        first = not (tmp_path / "tried").exists()
        world.barrier()
        (tmp_path / "tried").touch()
        if first:
            if world.rank:  # Each waits for the other, as ranks do that have failed in different layers.
                torch.distributed.all_reduce(torch.ones(1), async_op=True)
            else:
                torch.distributed.all_reduce(torch.ones(1), group=world.host, async_op=True)
            # NCCL's clean shutdown would wait for those collectives. gloo's does not, so only the call can be seen.
            torch.distributed.destroy_process_group = lambda *_: (tmp_path / "waited").touch()
            raise OutOfMemoryRestart("out of memory.")
        (tmp_path / f"again{world.rank}").touch()

    launched(body)
    assert (tmp_path / "again1").exists() and not (tmp_path / "waited").exists()


def test_what_cannot_be_pickled_gets_a_message():
    lock = threading.Lock()
    with pytest.raises(SkyliftError, match=r"cannot be pickled.*lock"):
        launched(lambda _: lock.acquire())


@pytest.mark.parametrize("culprits", harness.mostly_slow([(1,), (0, 1)], quick=[(1,)]))
def test_an_exception_in_users_code_shows_its_traceback_once(capfd, culprits):
    def users_loss(world):
        if world.rank in culprits:
            raise RuntimeError("no connection to my gloo or nccl server")  # its words must not matter
        world.all_gather_object()

    with pytest.raises(RankFailure, match="failed with RuntimeError: no connection"):
        launched(users_loss)
    errors = capfd.readouterr().err
    assert errors.count("Traceback") == 1 and "in users_loss" in errors


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_the_stuck_rank_is_the_one_that_has_not_joined_the_collective(victim):
    def body(world):
        world.all_gather_object()
        if world.rank == victim:
            world.heartbeat()  # so it seems to be ahead, and waits in library code as the other does
            threading.Event().wait()
        torch.distributed.all_reduce(torch.ones(1))

    with pytest.raises(RankFailure, match=f"rank {victim} is stuck in wait"):
        launched(body, timeout=12)


@pytest.mark.slow
def test_a_long_task_that_waits_for_a_transfer_does_not_hide_a_stall():
    def body(world):
        if world.rank:
            threading.Event().wait()
        with world.long_task():  # as when a resume fetches a checkpoint's file
            world.receive((1,), torch.int64, 1)

    with pytest.raises(RankFailure, match="rank 1 is stuck in wait"):
        launched(body, timeout=12)


def outlasts_the_timeout():
    torch.distributed.barrier()
    world = join.current_world(env.current(), "gloo", 1)  # so collectives time out after 2 seconds
    with world.propagate_errors():
        time.sleep(5 * world.rank)
    if torch.__version__ >= (2, 9):  # torch 2.7's gloo ignores one call's own timeout, so a barrier must follow.
        with world.long_task():  # leaves a keep-alive behind, which no barrier takes for longer than the timeout
            time.sleep(0.4 * world.rank)
        time.sleep(2.5 - 0.4 * world.rank)
    assert world.all_gather_object(world.rank) == [0, 1]
    time.sleep(4 * world.rank)
    with pytest.raises(RuntimeError):
        world.all_gather_object()


@pytest.mark.slow
def test_collectives_time_out_except_on_a_rank_that_is_in_a_long_task(ranks):
    ranks.run(2, outlasts_the_timeout)


SLOW_SAVE = """
import pathlib, sys, time
from skylift import ParallelConfig
from skylift.distributed import env, launch, signals

folder = pathlib.Path(sys.argv[sys.argv.index("--output") + 1]).parent

def function():
    with signals.catch_stop_signals(True) as caught:
        (folder / f"ready{env.current().rank}").touch()
        while not caught:
            time.sleep(0.1)
        time.sleep(35)
        (folder / f"saved{env.current().rank}").touch()

launch.run(function, env.DistEnv(), 2, ParallelConfig(), "cpu")
"""


@pytest.mark.slow
def test_a_save_after_sigterm_may_take_longer_than_the_elastic_agent_allows(start, tmp_path):
    launcher = start(program=[sys.executable, "-c", SLOW_SAVE])
    until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    launcher.terminate()
    assert ended(launcher, 0) == "" and len(list(tmp_path.glob("saved*"))) == 2
