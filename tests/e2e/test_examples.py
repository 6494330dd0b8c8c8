"""The examples of the Python API run, and they and the recipes use public names alone."""

import ast
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest

import harness
import plain
import skylift
from harness import column
from skylift import recipes
from skylift.data.loader import ADVICE

ROOT = Path(__file__).parents[2]
EXAMPLES = [ROOT / "examples" / f"{name}.py" for name in ("custom_loss", "callback", "grpo_loop")]
RECIPES = sorted(Path(recipes.__file__).parent.glob("[a-z]*.py"))


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, model: runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](str(model))


@pytest.mark.parametrize("file", EXAMPLES + RECIPES, ids=lambda file: file.stem)
def test_only_public_names_are_used(file):
    """import-linter sees the imports. This also sees what is reached through an attribute."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_"), node.attr
            assert getattr(node.value, "id", "") != "skylift" or node.attr in skylift.__all__, node.attr
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert "skylift." not in ast.unparse(node)
    assert file in RECIPES or len(file.read_text().splitlines()) < 100


def test_the_advice_for_data_of_another_kind_names_the_recipes_that_take_it():
    for kind, advice in ADVICE.items():
        takers = {name for name, x in recipes.RECIPES.items() if x.VIEW and f'"{kind}"' in Path(x.__file__).read_text()}
        assert takers == set(advice.replace(",", "").replace(".", "").split()) & recipes.RECIPES.keys()


def test_the_custom_loss_trains_and_exports(run_example, llama):
    run_example("custom_loss", llama)
    lines = harness.metrics("out-focal")
    assert column(lines, "step") == list(range(1, 9)) and column(lines, "lr")[:2] == [1e-4, 2e-4]
    assert all(line["loss"] < line["cross_entropy"] for line in lines) and lines[-1]["loss"] < lines[0]["loss"]
    plain.load("out-focal/model")


def test_the_callback_logs_and_samples(run_example, llama, capsys):
    run_example("callback", llama)
    first, second, *_ = harness.metrics("out-callback")
    assert second["smoothed_loss"] == pytest.approx((first["loss"] + second["loss"]) / 2)
    assert "step 4: " in capsys.readouterr().out
    assert json.loads(next(Path("out-callback").glob("checkpoints/*/checkpoint.json")).read_text())["progress"]["state"]


@pytest.mark.slow
def test_the_grpo_loop_learns(run_example, smollm):
    run_example("grpo_loop", smollm)
    rewards = column(harness.metrics("out-grpo"), "reward")
    assert fmean(rewards[-4:]) > fmean(rewards[:4]) + 0.15, rewards  # The curve depends on the CPU's rounding.


@pytest.mark.slow
@pytest.mark.usefixtures("smollm")
def test_the_demo_learns_and_prints_nothing_from_other_libraries(tmp_path):
    quieting = ("HF_HUB_DISABLE_PROGRESS_BARS", "TRANSFORMERS_VERBOSITY")
    env = {name: value for name, value in os.environ.items() if name not in quieting}
    command = [sys.executable, ROOT / "examples" / "demo.py"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    before, after = done.stdout.split("After:")
    assert "Python package" in after and "Python package" not in before
    ours = r"Tokenising |.*demo\.jsonl \(|Training [\d,]+ weights|step \d+/20 |The model is in "
    ours += r"|Computing the checksum of |transformers \S+ does not split text as "
    assert not [line for line in done.stderr.splitlines() if not re.match(ours, line)]
