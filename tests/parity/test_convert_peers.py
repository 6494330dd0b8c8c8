"""The Megatron layout, held against code that is not ours.

megatron-core loads what we write and computes transformers' logits, and we read what it and its optimizers save.
MindSpeed-LLM's converters run if MINDSPEED_LLM names a checkout of it.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from test_convert import assert_same_bits, model_folder, rank_files, tensors

import tiny
from skylift.cli.main import run

pytestmark = pytest.mark.slow
BIASED = {"attention_bias": True}
# Each takes four ranks. name: (family, changes to its config, the job)
JOBS = {
    "llama": ("llama", {}, {"tp": 2, "pp": 2, "vpp": 2}),
    "qwen2": ("qwen2", {}, {"tp": 2, "pp": 2}),
    "glm": ("glm", {}, {"tp": 2, "pp": 2}),
    "seed_oss": ("seed_oss", {}, {"tp": 2}),
    "qwen3_moe": ("qwen3_moe", {}, {"tp": 2, "ep": 2}),
    "glm4_moe": ("glm4_moe", {**BIASED, "use_qk_norm": True}, {"tp": 2, "ep": 4, "etp": 1}),
    "deepseek_v3": ("deepseek_v3", {}, {"tp": 2, "ep": 2}),
    "flat": ("qwen2", {}, {"pp": 2, "optimizer": "distributed", "dtype": "bfloat16", "bucket": 1000}),
    "flat experts": ("glm4_moe", {}, {"tp": 2, "ep": 2, "etp": 1, "optimizer": "distributed", "dtype": "bfloat16"}),
    "flat chunks": ("qwen3", {}, {"pp": 2, "vpp": 2, "optimizer": "distributed"}),
    "numbered": ("qwen3_moe", {}, {"pp": 2, "ep": 2, "optimizer": "plain", "dtype": "bfloat16"}),
    "numbered fp32": ("llama", {}, {"tp": 2, "optimizer": "plain"}),
}
# Those that are also saved as torch_dist, each with the form of any optimizer's state.
TORCH_DIST = dict.fromkeys(["llama", "qwen2", "qwen3_moe", "glm4_moe", "deepseek_v3", "numbered"], True)
TORCH_DIST |= {"flat chunks": "dp_reshardable", "flat experts": "fully_reshardable"}


def convert(model, output, *flags):
    assert run(["convert", "--model", str(model), "--output", str(output), *map(str, flags)]) == 0
    return output


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    if not importlib.util.find_spec("megatron"):
        pytest.skip("megatron-core is not installed")
    home, jobs = tmp_path_factory.mktemp("megatron"), {}
    for name, (family, changes, job) in JOBS.items():
        make = model_folder if job.get("dtype") and family != "glm4_moe" else tiny.save
        model = make(home / name / "model", family, num_hidden_layers=4, **changes)
        jobs[name] = {
            **job,
            "model": str(model),
            "save": str(home / name / "theirs"),
            "torch_dist": TORCH_DIST.get(name),
        }
        if family != "deepseek_v3":  # MindSpeed's latent attention, which we write, has other modules
            flags = [x for axis in ("tp", "pp", "vpp", "ep", "etp") if axis in job for x in (f"--{axis}", job[axis])]
            jobs[name]["load"] = str(convert(model, home / name / "ours", *flags))
    command = [sys.executable, Path(__file__).with_name("megatron_job.py"), json.dumps([*jobs.values()]), home / "meet"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1", "PYTHONWARNINGS": "ignore"}
    subprocess.run(command, env=variables, check=True, timeout=900)
    return jobs


@pytest.mark.parametrize("name", [name for name in JOBS if "optimizer" not in JOBS[name][2]])
def test_megatron_core_computes_what_transformers_does(jobs, tmp_path, name):
    job = jobs[name]
    back = convert(job["save"], tmp_path / "back", "--config", job["model"])
    if "load" in job:
        assert_same_bits(back, Path(job["model"]))
    expected = transformers.AutoModelForCausalLM.from_pretrained(back)(torch.arange(3, 27)[None]).logits
    torch.testing.assert_close(torch.load(Path(job["save"], "logits-0.pt")), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in JOBS if "optimizer" in JOBS[name][2]])
def test_the_state_of_megatron_cores_optimizers_is_that_of_torchs(jobs, tmp_path, name):
    job = jobs[name]
    resume = convert(job["save"], tmp_path / "back", "--config", job["model"]) / "resume"
    dtype = getattr(torch, job.get("dtype", "float32"))
    weights = {key: x.to(dtype).float() for key, x in tensors(Path(job["model"])).items() if "e_score" not in key}
    optimizer = torch.optim.AdamW(weights.values(), lr=0.01, weight_decay=0.0)
    for weight in weights.values():
        weight.grad = weight.clone()
    optimizer.step()
    optimizer.step()
    torch.testing.assert_close({key: x for key, x in tensors(resume).items() if "e_score" not in key}, weights)
    for slot in ("exp_avg", "exp_avg_sq"):
        expected = {key: optimizer.state[x][slot] for key, x in weights.items()}
        torch.testing.assert_close(tensors(resume / slot), expected, rtol=1e-5, atol=0)
    record = json.loads((resume / "resume.json").read_text())
    assert (record["step"], record["samples"], record["adam"]["steps"]) == (2, 2, 2)


@pytest.mark.parametrize("name", TORCH_DIST)
def test_torch_dist_holds_the_same_as_the_files_of_the_ranks(jobs, tmp_path, capsys, name):
    job = jobs[name]
    by_rank = convert(job["save"], tmp_path / "ranks", "--config", job["model"])
    whole = convert(Path(job["save"], "dist"), tmp_path / "dist", "--config", job["model"])
    assert_same_bits(whole, by_rank)
    if TORCH_DIST[name] == "dp_reshardable":
        assert "Adam's state does not, and starts from zero" in capsys.readouterr().err
    elif "optimizer" in job:
        for folder in ("resume", "resume/exp_avg", "resume/exp_avg_sq"):
            torch.testing.assert_close(tensors(whole / folder), tensors(by_rank / folder), rtol=0, atol=0)


def test_torch_dist_without_one_of_its_files_is_refused(jobs, cli, tmp_path):
    folder = shutil.copytree(Path(jobs["qwen2"]["save"], "dist"), tmp_path / "dist")
    (lost := max(folder.glob("*.distcp"), key=lambda file: file.stat().st_size)).unlink()
    status, _, errors = cli(
        "convert", "--model", folder, "--output", tmp_path / "out", "--config", jobs["qwen2"]["model"]
    )
    assert status == 1 and lost.name in errors and not (tmp_path / "out").exists()


# Its package patches Megatron for Ascend when it is imported, and its converters need none of that.
RUN_MINDSPEED = """
import json, runpy, sys, types
root, calls = sys.argv[1], json.loads(sys.argv[2])
for name in ("mindspeed_llm", "mindspeed_llm.tasks", "mindspeed_llm.training", "mindspeed_llm.training.utils"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [f"{root}/{name.replace('.', '/')}"]
sys.modules["mindspeed_llm.training.utils"].auto_coverage = lambda function: function
for name, kind in {"mamba2": "Mamba", "longcat": "LongCat", "deepseek4": "DeepSeek4"}.items():
    unused = types.SimpleNamespace(**{f"{kind}Converter": None})
    sys.modules[f"mindspeed_llm.tasks.checkpoint.convert_ckpt_{name}"] = unused
# Its entry for GLM-4 has the tensors' names, but lacks settings and is not among the parser's choices.
from mindspeed_llm.tasks.checkpoint.model_builder import Model
table = Model.read_model_cfg()
table["gemma2"] = table["qwen25"] | {"model_hf_key_mapping": table["glm4"]["model_hf_key_mapping"]}
table["gemma2"]["config_set_value"] = table["qwen25"]["config_set_value"] | {"post_norm": True, "fc_type": "gate_up"}
Model.read_model_cfg = staticmethod(lambda: table)
main = runpy.run_path(f"{root}/convert_ckpt_v2.py")["main"]
for sys.argv[1:] in calls:
    main()
"""
THEIRS = {
    "--tp": "--target-tensor-parallel-size",
    "--pp": "--target-pipeline-parallel-size",
    "--ep": "--target-expert-parallel-size",
    "--etp": "--expert-tensor-parallel-size",
    "--grouped-gemm": "--moe-grouped-gemm",
    "--tp-extend-ep": "--moe-tp-extend-ep",
    "--mtp-layers": "--mtp-num-layers",
}
# name: (family, changes, its name for it, flags that both have, our other flags, its other flags)
CASES = {
    "llama": ("llama", {}, "llama2", "--tp 2 --pp 2", "--pp-layers 1 3", "--num-layer-list 1,3"),
    "qwen2.5": ("qwen2", {}, "qwen25", "--tp 2 --pp 2", "", ""),
    "qwen3": ("qwen3", {}, "qwen3", "--tp 2 --pp 2", "--vpp 2", "--num-layers-per-virtual-pipeline-stage 1"),
    "qwen3-moe": ("qwen3_moe", {}, "qwen3-moe", "--tp 2 --pp 2 --ep 2", "--noop-layers 1 5", "--noop-layers 1,5"),
    "engine": (
        "qwen3_moe",
        {},
        "qwen3-moe",
        "--tp 2 --ep 2 --grouped-gemm",
        "--transformer-engine",
        "--transformer-impl transformer_engine",
    ),
    "glm-4": ("glm4", {}, "gemma2", "--tp 2 --pp 2", "", ""),
    "glm-4.5": ("glm4_moe", BIASED, "glm45-air", "--tp 2 --pp 2 --ep 2 --grouped-gemm --mtp-layers 1", "", ""),
    "glm-5": (
        "glm5",
        {"first_k_dense_replace": 3},
        "glm5",
        "--tp 2 --pp 2 --ep 4 --etp 1 --grouped-gemm --mla-mm-split --mtp-layers 1",
        "",
        "",
    ),
    "seed-oss": ("seed_oss", {}, "seed-oss", "--tp 2 --pp 4", "", ""),
    "deepseek-v3": (
        "deepseek_v3",
        {},
        "deepseek3",
        "--tp 2 --pp 2 --ep 2 --grouped-gemm --tp-extend-ep --mtp-layers 1",
        "--dualpipev",
        "--schedules-method dualpipev",
    ),
}


@pytest.fixture(scope="module")
def mindspeed(tmp_path_factory):
    if not (root := os.environ.get("MINDSPEED_LLM")):
        pytest.skip("MINDSPEED_LLM does not name a checkout of MindSpeed-LLM")
    home, calls = tmp_path_factory.mktemp("mindspeed"), []
    for name, (family, changes, kind, both, ours, theirs) in CASES.items():
        model = model_folder(home / name / "model", family, **changes)
        config = json.loads((model / "config.json").read_text())
        config |= {"num_experts": config["num_local_experts"]} if "num_local_experts" in config else {}  # as published
        (model / "config.json").write_text(json.dumps(config))
        convert(model, home / name / "ours", *both.split(), *ours.split())
        flags = ["--model-type-hf", kind, *(THEIRS.get(word, word) for word in both.split()), *theirs.split()]
        calls.append([*flags, "--load-dir", model, "--save-dir", home / name / "theirs"])
        back = ["--load-model-type", "mg", "--save-model-type", "hf"]
        if name != "engine":  # it writes Transformer Engine's grouped experts, and cannot read them
            calls.append([*flags, *back, "--load-dir", home / name / "ours", "--save-dir", home / name / "back"])
    result = subprocess.run(
        [sys.executable, "-B", "-c", RUN_MINDSPEED, root, json.dumps(calls, default=str)],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-1200:]
    return home


@pytest.mark.parametrize("name", CASES)
def test_mindspeeds_converter_agrees_in_both_directions(mindspeed, tmp_path, name):
    def models(folder):
        saved = {file.parent.name: torch.load(file, weights_only=False) for file in rank_files(folder)}
        return {
            (rank, key): dict(x) for rank, own in saved.items() for key, x in own.items() if key.startswith("model")
        }

    home = mindspeed / name
    torch.testing.assert_close(models(home / "ours"), models(home / "theirs"), rtol=0, atol=0)
    assert_same_bits(convert(home / "theirs", tmp_path / "back"), home / "model")
    if name == "engine":
        return
    original, back = tensors(home / "model"), tensors(home / "back")
    assert all("shared_head.head" in key for key in original.keys() - back.keys())  # it leaves out this copy
    torch.testing.assert_close(back, {key: original[key] for key in back}, rtol=0, atol=0)
