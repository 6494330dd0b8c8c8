"""Whole RL runs: they learn, they resume, and every engine and launcher gives the same one."""

import datetime
import json
import os
import subprocess
import sys

import pyarrow.parquet
import pytest
import torch
import transformers

import harness
import plain
import rl_tasks
import tiny
from harness import column
from rl_tasks import SMALL, episodes, named
from skylift import RolloutQueue, SkyliftError


@pytest.fixture(scope="module")
def guesser(llama, tmp_path_factory):
    """(a model that repeats a digit and adds any of four letters, questions that each have one right letter)."""
    folder = tmp_path_factory.mktemp("guesser")
    answers = {"1111": "1c", "2222": "2a", "3333": "3d", "4444": "4b"}
    guesses = [{"prompt": x, "completion": x[0] + y} for x in answers for y in "abcd"]
    data = tiny.write_rows(folder / "guesses.jsonl", guesses)
    harness.train(llama, data, folder / "sft", steps=120, batch_size=16, lr=5e-3, optim__schedule="constant")
    rows = [{"prompt": x, "answer": answers[x]} for x in answers]
    return folder / "sft" / "model", tiny.write_rows(folder / "questions.jsonl", rows)


LEARNING = {
    "grpo": {},
    "dapo": {"method": "dapo", "rl__overlong": 0},
    "ppo": {"method": "ppo"},
    "stale": {"rl__staleness": 1},
    "process": {"rl__engine": "process", "rl__staleness": 1},
}


@pytest.mark.parametrize("kind", harness.mostly_slow(LEARNING, quick=["grpo"]))
def test_a_tiny_model_learns_from_chance(guesser, tmp_path, kind):
    options = {"method": "grpo", "rl__reward": ["exact"], "rl__max_new_tokens": 2, "rl__group_size": 16, "steps": 50}
    options |= {"batch_size": 4, "lr": 1e-3, "optim__schedule": "constant", "rl__workers": 1} | LEARNING[kind]
    rewards = column(harness.train(*guesser, tmp_path / "out", **options), "reward")
    assert sum(rewards[:3]) / 3 < 0.35 and sum(rewards[-5:]) / 5 > 0.9, rewards


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"lora__rank": 2, "rl__staleness": 1}, {"eval_every": 1, "data__validation": 3}])
def test_a_second_process_generates_what_this_one_would(llama, prompts, tmp_path, options):
    for engine in ("builtin", "process"):
        harness.train(llama, prompts, tmp_path / engine, **SMALL | options | {"steps": 3}, rl__engine=engine)
    harness.assert_same_run(tmp_path / "process", tmp_path / "builtin")
    assert not (tmp_path / "process" / ".weights").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("words", "options"), [("", {"method": "dapo"}), ("tp=2", {"rl__staleness": 1})])
def test_sharded_ranks_generate_what_one_process_would(ranks, llama, prompts, tmp_path, words, options):
    options = SMALL | options | {"steps": 3}
    harness.train(llama, prompts, tmp_path / "single", **options)
    ranks.run(2, harness.train, llama, prompts, tmp_path / "out", **options, **harness.parallel(words))
    harness.assert_same_run(tmp_path / "out", tmp_path / "single", 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"method": "ppo", "rl__kl": 0.1}, {"method": "dapo", "rl__staleness": 1}])
def test_a_resume_plays_the_prompts_that_were_in_flight(llama, prompts, tmp_path, monkeypatch, options):
    options, take = SMALL | options | {"steps": 4, "checkpoint__every": 2}, RolloutQueue.__next__
    harness.train(llama, prompts, tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RolloutQueue, "__next__", lambda queue: take(queue) if queue._run.step < 4 else 1 / 0)
        harness.train(llama, prompts, tmp_path / "out", **options)
    harness.train(llama, prompts, tmp_path / "out", **options)
    seen = [list(dict.fromkeys(column(episodes(tmp_path / "out", step), "group"))) for step in range(1, 5)]
    assert seen == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]
    if "rl__staleness" not in options:
        harness.assert_same_run(tmp_path / "out", tmp_path / "whole", 0)


def test_a_reward_model_scores_as_in_transformers(llama, prompts, tmp_path):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(8))
    harness.train(llama, pairs, tmp_path / "judge", method="reward", lr=1e-2)
    judge, options = tmp_path / "judge" / "model", SMALL | {"method": "ppo", "steps": 1}
    options |= {"rl__reward": [f"model:{judge}", "length"], "rl__reward_weights": [2, 0.5], "rl__critic": str(judge)}
    harness.train(llama, prompts, tmp_path / "out", **options)
    model, tokenizer = plain.load(judge, transformers.AutoModelForSequenceClassification), tiny.tokenizer()
    for x in episodes(tmp_path / "out", 1)[:4]:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": "kite 0"}, *x["turns"]], return_dict=False)
        score = model(input_ids=torch.tensor([ids])).logits.item()
        assert x["reward"] == pytest.approx(2 * score + 0.5 * (1 - len(x["tokens"]) / 10), abs=1e-5)


def test_a_family_that_carries_state_trains_on_its_own_samples(family, prompts, tmp_path):
    lines = harness.train(family("qwen3_5"), prompts, tmp_path / "out", **SMALL)
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0.01 for line in lines)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs --rl.reward"),
        (["--rl.reward", "maths"], "FILE.py:FUNCTION, not 'maths'"),
        (["--rl.reward", f"{rl_tasks.__file__}:absent"], "has no function absent"),
        (["--rl.reward", named(rl_tasks.broken)], "could not be scored. The first: broken: ValueError: the judge is"),
        (["--rl.reward", "exact", "--rl.gamma", 0.5], "--rl.gamma has no effect here"),
        (["--rl.reward", "exact", "--rl.replay-routing", "true"], "needs a mixture of experts"),
        (["--rl.replay", "nowhere"], "there is no"),
    ],
)
def test_a_mistake_gets_a_message(cli, llama, prompts, tmp_path, flags, message):
    command = "train", "--method", "grpo", "--model", llama, "--data", prompts, "--output", tmp_path / "out"
    status, _, errors = cli(*command, "--rl.max-new-tokens", 2, "--batch-size", 1, *flags)
    assert status == 1 and message in errors


def test_inspect_shows_the_prompts_of_an_rl_method(cli, llama, chats):
    status, output, _ = cli("inspect", "--model", llama, "--data", chats, "--method", "grpo", "--json")
    assert status == 0 and "as prompts" in output


def test_a_rewards_columns_may_hold_what_json_cannot(llama, tmp_path):
    rows = [{"prompt": "sky", "day": datetime.date(2026, 1, 2), "blob": b"\xff"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "judge.py").write_text("def judge(day):\n    return [int(x[-1]) for x in day]")
    options = SMALL | {"rl__reward": [f"{tmp_path / 'judge.py'}:judge"], "steps": 1}
    assert harness.train(llama, tmp_path / "rows.parquet", tmp_path / "out", **options)[0]["reward"] == 2


def test_a_damaged_rollout_is_named_by_its_line(llama, prompts, tmp_path):
    harness.train(llama, prompts, tmp_path / "played", **SMALL)
    file = tmp_path / "played" / "rollouts" / "step-00000001.jsonl"
    lines = file.read_text().split("\n")
    for bad in (lines[2][:40], json.dumps(json.loads(lines[2]) | {"prompt": [9999]}), "[]"):
        file.write_text("\n".join([*lines[:2], bad, *lines[3:]]))
        with pytest.raises(SkyliftError, match=r"step-00000001\.jsonl, line 3 is damaged"):
            harness.train(llama, prompts, tmp_path / "out", **SMALL, rl__replay=str(tmp_path / "played"))


ON_RAY = """
import os, sys, ray
from skylift.cli.main import run
here = os.getcwd()
os.chdir(os.environ["HOME"])  # a cluster is started in another folder than a job's
cluster = ray.init(num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, _node_ip_address="127.0.0.1",
                   object_store_memory=100_000_000)
os.chdir(here)
try:
    status = run(["train", *sys.argv[1:], "--nproc", "2", "--parallel.ray", cluster.address_info["address"]])
finally:
    ray.shutdown()
sys.exit(status)
"""


@pytest.mark.slow
def test_two_ray_workers_give_the_numbers_of_torchrun(llama, prompts, tmp_path):
    pytest.importorskip("ray")
    alone, home = harness.only_loopback(), tmp_path / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the cloud's metadata service where it is
    variables = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    variables["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"
    harness.train(llama, prompts, tmp_path / "single", **SMALL)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "-m", "skylift"]
    for name, program in (("ray", ["-c", ON_RAY]), ("torchrun", [*torchrun, "train"])):
        flags = ["single/config.yaml", "--output", name, "--data", prompts.name]
        command, environment = [*alone, sys.executable, *program, *flags], os.environ | variables
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0 and "2 ranks" in done.stderr + done.stdout, done.stderr
    harness.assert_same_run(tmp_path / "ray", tmp_path / "torchrun", 0)
    harness.assert_same_run(tmp_path / "ray", tmp_path / "single", 1e-3)


def test_a_failing_reward_names_its_line_and_its_row_and_a_flat_one_is_reported(llama, prompts, tmp_path, capsys):
    code = tmp_path / "judge.py"
    code.write_text("def judge(row):\n    assert row[0] != 4\n    return [-1.7e308 if x == 7 else 1 for x in row]\n")
    options = SMALL | {"rl__reward": [f"{code}:judge"], "steps": 3, "rl__max_new_tokens": 2}
    lines, errors = harness.train(llama, prompts, tmp_path / "out", **options), capsys.readouterr().err
    assert [(line["failed_rewards"], line["reward"]) for line in lines] == [(0, 1), (4, 1), (4, 1)]
    assert f"at {code}, line 2 (for {prompts.name}, line 5," in errors and f"{prompts.name}, line 8," in errors
    assert "no group has had an advantage for 3 steps: every sample earned 1" in errors


def test_a_critic_does_without_the_options_for_parts_that_it_lacks(family, llama, prompts, tmp_path, capsys):
    options = {"method": "ppo", "steps": 1, "rl__critic": llama, "moe__aux_weight": 0.1, "checkpoint__export_every": 2}
    options |= {"lora__rank": 2, "lora__full": ["lm_head"], "lora__targets": ["q_proj", "gate_up_proj"]}
    (line,) = harness.train(family("qwen3_moe"), prompts, tmp_path / "out", **SMALL | options)
    assert line["aux_loss"] > 0 and line["value_loss"] > 0
    assert any("lm_head" in name for name in harness.weights(tmp_path / "out"))
    assert capsys.readouterr().err.count("--checkpoint.export-every has no effect") == 1
