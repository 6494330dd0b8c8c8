"""Weights & Biases, SwanLab and MLflow: the run's id against a stand-in, and all else against the real packages."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
from test_stored_formats import EXPECTED, unpacked

import harness
import skylift

TRACKERS = Path(sys.prefix, "trackers")  # `make test-slow` installs them


@pytest.fixture
def wandb(monkeypatch):
    started, lines = [], []
    run = types.SimpleNamespace(log=lambda line, step: lines.append(line), finish=lambda: lines.append("end"))
    wandb = types.SimpleNamespace(init=lambda **given: started.append(given) or run, __spec__=ModuleSpec("wandb", None))
    vars(wandb).update(started=started, lines=lines, run=run)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    return wandb


def test_wandb_gets_every_line_and_one_run_across_a_resume(wandb, llama, chats, tmp_path):
    harness.train(llama, chats, tmp_path / "out", steps=1, wandb="kites")
    first, *rest = harness.train(llama, chats, (tmp_path / "out").rename(tmp_path / "moved"), steps=2, wandb="kites")
    assert wandb.lines == [first, "end", *rest, "end"]
    assert wandb.started[0]["id"] == wandb.started[1]["id"] and wandb.started[0]["project"] == "kites"


def test_a_deleted_folder_gives_a_new_run_even_if_tracking_begins_at_a_resume(wandb, llama, chats, tmp_path):
    for _ in range(2):
        harness.train(llama, chats, tmp_path / "out", steps=1)
        harness.train(llama, chats, tmp_path / "out", steps=2, wandb="kites")
        shutil.rmtree(tmp_path / "out")
    assert wandb.started[0]["id"] != wandb.started[1]["id"]


def test_a_run_of_the_first_release_keeps_its_id(wandb, cli, tmp_path):
    root = unpacked("fixtures.tar.xz", tmp_path / "stored")
    words = EXPECTED["stopped"]["sft"]["command"].format(root=root).split()
    for steps in (4, 5):
        assert cli(*words, "--wandb", "kites", "--steps", steps)[0] == 0
    paths = [f"{root}/runs/sft", f"{root}/models/text", [f"{root}/data/chats.jsonl"]]
    assert harness.column(wandb.started, "id") == 2 * [hashlib.sha256(json.dumps(paths).encode()).hexdigest()[:32]]


def test_a_tracker_that_fails_midway_warns_once_and_training_goes_on(wandb, llama, chats, tmp_path, capsys):
    wandb.run.log = lambda line, step: 1 / 0
    skylift.train(harness.settings(llama, chats, tmp_path / "out", steps=2), callbacks=skylift.WandbCallback("kites"))
    assert len(harness.metrics(tmp_path / "out")) == 2 and capsys.readouterr().err.count("wandb failed") == 1


@pytest.mark.parametrize("name", ["wandb", "swanlab", "mlflow"])
def test_a_missing_tracker_names_its_extra(cli, llama, chats, tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    status, _, said = cli("train", "--model", llama, "--data", chats, "--output", tmp_path / "out", f"--{name}", "x")
    assert status == 1 and f"pip install '.[{name}]'" in said


def points(lines, tracker):
    rename = {"pass@1": "pass_1"} if tracker == "mlflow" else {}
    return sorted([x["step"], rename.get(name, name), x[name]] for x in lines for name in x if name != "step")


@pytest.mark.slow
def test_the_real_trackers_store_each_run_once_and_send_no_telemetry(llama, chats, tmp_path):
    """One process for all three, since their imports take most of the time."""
    if not (TRACKERS / "wandb").is_dir():
        pytest.skip("the trackers are not installed: run `make test-slow`")
    # Nothing else is inherited: no key or address of the user's, and no sign of CI, in which MLflow silences itself.
    kept = ("PATH", "PYTHONPYCACHEPREFIX", "SKYLIFT_CACHE", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "HF_HUB_OFFLINE")
    env = {name: os.environ[name] for name in kept if name in os.environ}
    env |= {"HOME": str(tmp_path), "PYTHONPATH": f"{TRACKERS}:{Path(skylift.__file__).parents[1]}"}
    env |= {"WANDB_MODE": "offline", "SWANLAB_MODE": "offline"}
    env |= {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    script = Path(__file__).with_name("tracked_runs.py")
    words = [*harness.only_loopback(), sys.executable, script, llama, chats]
    done = subprocess.run(words, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0 and "failed, and may lack" not in done.stderr, done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    resumed, repeated = found["resumed"], found["repeated"]
    assert harness.column(resumed["lines"], "step") == [1, 2, 3] and resumed["lines"][2]["pass@1"] == 0.75
    for name in ("wandb", "swanlab", "mlflow"):
        parts, new = resumed[name], repeated[name][-1]  # Offline, W&B and SwanLab keep a file for each start.
        assert sorted(x for part in parts for x in part["points"]) == points(resumed["lines"], name), name
        assert sorted(new["points"]) == points(repeated["lines"], name) != [], name
        assert len({part["id"] for part in parts}) == 1 and new["id"] != parts[0]["id"], name
        assert new["failed"] and not any(part["failed"] for part in parts), name
        assert (new["names"], new["batch_size"]) == (["kites", "out"], 4), name
        status, said = found["refused"][name]
        assert status == 1 and f"{name} cannot start a run" in said and "Traceback" not in said, said
    assert resumed["mlflow"][0]["steps"] == ["2", "3"]
    assert not (found["wandb_reports_errors"] or repeated["wandb"][0]["surveyed"] or repeated["mlflow"][0]["telemetry"])
