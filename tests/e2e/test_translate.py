"""`skylift translate` on LLaMA-Factory's and veRL's files, and the manual's tables of option names."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import tiny
from harness import metrics
from rl_tasks import episodes
from skylift.cli.flags import Parser
from skylift.config import yaml_file
from skylift.config.values import FIELDS, flag
from skylift.mindspeed.flags import Flags, Invocation
from skylift.mindspeed.programs import SECTIONS

GUIDE = Path(__file__).parents[2] / "docs" / "migrating.md"
FACTORY = {"model_name_or_path": "hf", "dataset": "own", "output_dir": "run"}
VERL = """python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_files=rows.jsonl \\
  actor_rollout_ref.model.path=hf actor_rollout_ref.rollout.n=2 data.train_batch_size=2 data.max_response_length=4 \\
  actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean trainer.default_local_dir=run trainer.total_epochs=1 """
REWARDS = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str) + ground_truth[1] + extra_info["bonus"] * (data_source == "sums"), "acc": 1}

async def in_a_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [compute_score(*each)["score"] for each in zip(data_sources, solution_strs, ground_truths, extra_infos)]
"""


@pytest.fixture
def translated(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def translate(name, text):
        Path(name).write_text(text)
        status, printed, errors = cli("translate", name)
        assert status == 0 and "yet to be put right" not in printed, errors + printed
        Path("job.yaml").write_text(printed)
        return yaml_file.load(Path("job.yaml"))

    return translate


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"use_rslora": True, "use_dora": True, "neftune_noise_alpha": 5, "warmup_ratio": 0.1, "max_samples": 9},
            {"lora.rslora": True, "lora.dora": True, "neftune": 5, "optim.warmup_share": 0.1, "data.max_rows": 9}
            | {"optim.warmup": None},
        ),
        (
            {"mask_history": True, "default_system": "Be brief, please.", "enable_thinking": False},
            {"data.last_turn_only": True, "data.system": "Be brief, please.", "data.thinking": False},
        ),
        (
            {"stage": "dpo", "pref_ftx": 0.2, "warmup_ratio": 0.1, "warmup_steps": 7, "overwrite_output_dir": True},
            {"dpo.sft_weight": 0.2, "optim.warmup": 7, "optim.warmup_share": None, "overwrite": True},
        ),
        (
            {"val_size": 0.1, "load_best_model_at_end": True, "early_stopping_steps": 3, "warmup_steps": 0.25},
            {"checkpoint.best": "eval_loss", "early_stop": 3, "optim.warmup_share": 0.25},
        ),
        (
            {"image_max_pixels": 4096, "video_min_pixels": 0},
            {"media.image_max_pixels": 4096, "media.image_min_pixels": 1024, "media.video_min_pixels": None},
        ),
    ],
    ids=["adapters", "chats", "dpo", "best", "pixels"],
)
def test_llama_factorys_settings(settings, expected, translated):
    options = translated("theirs.yaml", yaml.dump(FACTORY | settings))
    assert {key: options.get(key) for key in expected} == expected


def test_verls_settings(translated):
    Path("own.py").write_text(REWARDS)
    settings = """data.train_max_samples=50 +data.apply_chat_template_kwargs.enable_thinking=False \\
        actor_rollout_ref.actor.optim.lr_warmup_steps_ratio=0.2 trainer.resume_mode=disable \\
        custom_reward_function.path=own.py"""
    expected = {"data.max_rows": 50, "data.thinking": False, "optim.warmup_share": 0.2, "overwrite": True}
    assert (
        translated("run.sh", VERL + settings).items() >= (expected | {"rl.reward": ("own.py:compute_score",)}).items()
    )


@pytest.mark.parametrize("function", ["compute_score", pytest.param("in_a_batch", marks=pytest.mark.slow)])
def test_verls_reward_function_scores_the_run(function, translated, cli):
    tiny.save(Path("hf"), "llama")
    Path("own.py").write_text(REWARDS)
    row = {"data_source": "sums", "prompt": [{"role": "user", "content": "1+1"}], "extra_info": {"bonus": 100}}
    tiny.write_rows(Path("rows.jsonl"), [row | {"reward_model": {"style": "rule", "ground_truth": [0, 20]}}] * 2)
    translated("run.sh", f"{VERL} custom_reward_function.path=own.py custom_reward_function.name={function}")
    status, _, errors = cli("train", "job.yaml", "--rl.workers", 1, "--precision", "fp32")
    assert status == 0 and len(metrics("run")) == 1, errors
    played = episodes(Path("run"), 1)
    assert [x["reward"] for x in played] == [len(x["turns"][-1]["content"]) + 120 for x in played] and len(played) == 4


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", yaml.dump(FACTORY), "a config of LLaMA-Factory. Run `skylift translate a.yaml"),
        ("a.yaml", json.dumps({"actor_rollout_ref": {"model": {"path": "hf"}}}), "a config of veRL"),
        ("a.sh", VERL, "a launch script. Run `skylift translate a.sh"),
        ("a.yaml", "model: hf\nstepz: 3", "Did you mean"),
    ],
    ids=["llama-factory", "verl", "script", "ours"],
)
def test_train_suggests_translate_for_another_trainers_file(name, text, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(text)
    status, _, errors = cli("train", name)
    assert status == 1 and message in errors


def test_a_wrong_name_is_reported_before_torch_is_imported(tmp_path):
    commands = ["translate gone.yaml", "mindspeed other.py", "mindspeed pretrain_gpt.py --swigl"]
    commands += ["mindspeed compare gone.sh log", "mindspeed pretrain_sora.py --mm-model gone.json"]
    commands += ["mindspeed pretrain_gpt.py --data-path gone"]
    code = f"import sys; from skylift.cli.main import run; print([run(x.split()) for x in {commands}], sys.modules)"
    variables = os.environ | {"PYTHONPATH": str(GUIDE.parents[1] / "src")}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=variables, cwd=tmp_path)
    assert done.stdout.startswith("[1, 1, 1, 1, 1, 1]") and "'torch'" not in done.stdout
    assert "Did you mean swiglu?" in done.stderr and done.stderr.count("does not exist") == 4


def guide_columns():
    """For each heading of the guide's tables of names, the code in its cells."""
    columns, headings = {}, []
    for line in GUIDE.read_text().partition("## Option names")[2].splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        headings = cells if cells[:1] == ["Skylift"] else headings
        for heading, cell in zip(headings, cells, strict=False):
            columns.setdefault(heading, []).extend(re.findall("`(.*?)`", cell))
    return columns


def test_our_side_of_the_guides_tables_is_real():
    given = [code.split() for code in guide_columns()["Skylift"] if code.startswith("--")]
    assert len(given) > 80 and {words[0] for words in given} <= set(map(flag, FIELDS))
    parser = Parser("train", "", FIELDS)
    for words in (words for words in given if words[1:]):
        parser.read(words)


@pytest.mark.parametrize(("heading", "kind"), [("LLaMA-Factory", "llama-factory"), ("Megatron", "training")])
def test_their_side_is_known_to_the_translator(heading, kind):
    flags = Flags([], SECTIONS[kind], Invocation())
    assert [name for name in guide_columns()[heading] if not flags.row(name.lstrip("-").replace("_", "-"))] == []
