"""Every recipe is valid as it stands, and trains a tiny model of its family."""

import math
import re
from pathlib import Path

import pytest

import harness
import quantisers
import rl_tasks
import skylift
import tiny
import tiny_media
from skylift.cli.flags import Parser
from skylift.config import ParallelConfig, yaml_file
from skylift.config.changed import DEFAULTS
from skylift.config.values import FIELDS, flatten, updated
from skylift.dispatch import checked

FOLDER = Path(__file__).parents[2] / "examples" / "recipes"
RECIPES = sorted(path.stem for path in FOLDER.glob("*.yaml"))
# From a part of the model's name to the tiny one that stands for it. The first that fits counts.
SEEING = {"Qwen2.5-VL": "qwen2_5_vl", "Qwen3.5": "qwen3_5", "InternVL3": "internvl"}
READING = {"GLM-4.5": "glm4_moe", "GLM-5": "glm5", "GLM-": "glm4", "DeepSeek-V3": "deepseek_v3", "Seed-OSS": "seed_oss"}
READING |= {"B-A": "qwen3_moe", "Qwen3": "qwen3", "Qwen2.5": "qwen2"}
AXES = ("tp", "pp", "cp", "ep")


def read(name):
    words = [str(FOLDER / f"{name}.yaml"), "--data", "unused", "--output", "unused"]
    return checked(Parser("train", "", FIELDS).read(words)[0])


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_found_by_its_name_and_holds_only_what_differs(name):
    config, path = read(name), FOLDER / f"{name}.yaml"
    job, size, length = re.fullmatch(r"([a-z]+)-.+?-(\d+b)(?:-a\d+b)?-(\d+)k", name).groups()
    assert (config.method, config.max_length) == (job, 1024 * int(length))
    assert size in config.model.lower() or not re.search(r"\dB", config.model)
    assert [key for key in yaml_file.load(path) if flatten(config)[key] == DEFAULTS[key]] == []
    devices, sizes = int(re.search(r"For (\d+) devices", path.read_text())[1]), config.parallel
    assert devices % (sizes.tp * sizes.pp * sizes.cp) == devices // sizes.pp % sizes.ep == 0


def shrunk(name, family, folder):
    """One step, on one process. Only what has to do with size changes, and RL generates for itself."""
    config, folder = read(name), folder / "inputs"
    folder.mkdir()
    changes = {"steps": 1, "batch_size": 2, "max_length": 96, "precision": "fp32", "parallel": ParallelConfig()}
    if "Qwen3.5-35B" in config.model:
        changes |= {"model": tiny.save(folder / "model", "qwen3_5_moe")}
    elif config.quant.base == "packed":
        changes |= {"model": tiny.save(folder / "model", "deepseek_v3", moe_intermediate_size=32)}
        quantisers.by_compressed_tensors(changes["model"], only="mlp.experts")
    elif kind := next((x for word, x in SEEING.items() if word in config.model), None):
        changes |= {"model": tiny_media.save(folder / "model", kind), "data.files": tiny_media.write_chats(folder)[0]}
        if config.method == "sft":
            return updated(config, changes | {"output": folder.parent / "one"})
    rows = {"pretrain": [{"text": "the sky lifts a red kite " * 9}], "dpo": tiny.pair_rows(2)}
    data = tiny.write_rows(folder / "rows.jsonl", rows.get(config.method) or tiny.chat_rows(2))
    if config.method in ("grpo", "dapo", "ppo"):
        data = rl_tasks.write_prompts(data)
        # A random model solves no problem, so another reward has to tell its samples apart.
        changes |= {"rl.reward": [*config.rl.reward, rl_tasks.named(rl_tasks.varied)], "rl.workers": 1}
        changes |= {"rl.max_new_tokens": 4, "rl.overlong": config.rl.overlong and 1}
        changes |= {"rl.engine": "builtin", "rl.server": None, "rl.tp": 1}
    if "model" not in changes:
        changes["model"] = family(next(x for word, x in READING.items() if word in config.model))
    return updated(config, changes | {"data.files": data, "output": folder.parent / "one"})


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_takes_a_step(name, family, tmp_path):
    config = shrunk(name, family, tmp_path)
    skylift.train(config)
    (line,) = harness.metrics(config.output)
    assert math.isfinite(line["loss"])
    assert 0 < line["grad_norm"] < math.inf
    assert ("mtp_loss" in line, "indexer_loss" in line) == (config.mtp.layers > 0, config.indexer_weight > 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RECIPES if read(name).parallel != ParallelConfig()])
def test_a_recipe_takes_that_step_on_its_own_axes(name, family, ranks, tmp_path):
    config, sizes = shrunk(name, family, tmp_path), {axis: min(2, getattr(read(name).parallel, axis)) for axis in AXES}
    skylift.train(config)
    divided = updated(config, {"output": tmp_path / "many", "parallel": ParallelConfig(**sizes)})
    ranks.run(sizes["pp"] * max(sizes["tp"] * sizes["cp"], sizes["ep"]), skylift.train, divided)
    harness.assert_same_run(divided.output, config.output)
