"""The Ascend path through the real torch_npu wheel, with no CANN and no NPU. See doubles/npu_wheel.py."""

import multiprocessing
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from test_ascend import USED, ascend, assert_a_step_equals_plain_transformers, on_ascend, sparse_step
from test_mc2 import OPTIONS, with_mc2

import harness
import plain
import tiny
from doubles import npu_double
from skylift.ops import attention_npu, kernels
from skylift.tools.doctor import trials

wheel = sys.modules.get("doubles.npu_wheel")
pytestmark = pytest.mark.skipif(not wheel, reason="`make test-npu-wheel` runs these, with torch_npu installed")
BACKWARD = {"fusion_attention_grad", "rms_norm_backward", "swiglu_backward", "rotary_mul_backward"}


@pytest.fixture
def npu(capsys):
    with ascend() as patch:
        yield patch
    assert "slower reference" not in capsys.readouterr().err


@pytest.fixture(scope="module")
def wheel_ranks(ranks):
    multiprocessing.set_forkserver_preload([wheel.__name__, "skylift.run", "skylift.dispatch", __name__])
    return ranks


def test_every_fast_op_passes_its_own_check(npu):
    npu.setattr(npu_double, "chip", "Ascend950DT")
    npu.setattr(kernels.Kernel, "speed_up", lambda *_: 1.0)
    faults = {x.subject: x.text for x in trials.ops("npu") if x.level != "ok"}
    lacking = {"Ascend attention with sinks", "Ascend MXFP8 matmul"} if wheel.IS_OLDEST else ()
    assert set(faults) == set(lacking), faults


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "glm4", "deepseek_v3", "gemma3", "qwen3_5"])
def test_a_step_with_shared_prefixes_equals_plain_transformers(npu, family, name):
    used = assert_a_step_equals_plain_transformers(family(name))
    assert used - BACKWARD == USED[name] and "rms_norm_backward" in used


def test_a_packed_step_equals_plain_transformers(npu, llama):
    used = assert_a_step_equals_plain_transformers(llama, share_prefixes=False)
    assert used == USED["llama"] | BACKWARD


def test_sparse_attention_is_fused_where_the_wheel_has_its_kernels(npu, tmp_path):
    fused = {"lightning_indexer", "sparse_flash_attention", "sparse_flash_attention_grad"}
    assert fused & sparse_step(tmp_path) == (set() if wheel.IS_OLDEST else fused)


def test_a_misspelt_argument_is_refused(llama, capsys):
    """The op is then missing from the step and a warning is printed, and either fails the tests above."""
    with ascend() as patch:
        right = attention_npu._causal_options
        patch.setattr(attention_npu, "_causal_options", lambda device: right(device) | {"pre_tokens": 2**31 - 1})
        assert "fusion_attention" not in assert_a_step_equals_plain_transformers(llama)
    said = capsys.readouterr().err
    assert "Unknown keyword argument 'pre_tokens' for operator 'npu::npu_fusion_attention'" in said


def test_a_run_from_pickled_weights_saves_resumes_and_exports(family, chats, tmp_path, capsys):
    """torch_npu replaces `torch.load` and `torch.save`."""
    model = tiny.save(tmp_path / "model", "qwen3_moe")
    torch.save(load_file(weights := Path(model, "model.safetensors")), Path(model, "pytorch_model.bin"))
    weights.unlink()
    options = {"lr": 1e-2, "optim__eps": 1e-4, "optim__schedule": "constant", "memory__recompute": "full"}
    harness.train(family("qwen3_moe"), chats, tmp_path / "cpu", steps=3, **options)
    for steps in (2, 3):
        calls, faulty = on_ascend(model, chats, tmp_path / "npu", steps=steps, allow_pickle=True, **options)
        assert calls["npu_grouped_matmul"] and not faulty
    assert "Resuming after step 2" in capsys.readouterr().err
    harness.assert_same_run(tmp_path / "npu", tmp_path / "cpu", 3e-4)
    plain.load(tmp_path / "npu" / "model")


@pytest.mark.parametrize(("name", "words"), [("llama", "cp=2 cp_mode=ring"), ("qwen3_moe", "ep=2")])
def test_a_sharded_run_equals_one_process(wheel_ranks, family, chats, tmp_path, name, words):
    """torch_npu replaces parts of FSDP, `batch_isend_irecv`, and the `gather_object` that a save uses."""
    harness.train(family(name), chats, tmp_path / "cpu", **OPTIONS)
    options = OPTIONS | harness.parallel(words)
    for calls, faulty in wheel_ranks.run(2, on_ascend, family(name), chats, tmp_path / "npu", **options):
        assert calls["npu_rms_norm_backward"] and not faulty
    harness.assert_same_run(tmp_path / "npu", tmp_path / "cpu")


def test_mc2_gives_the_run_of_one_process(wheel_ranks, chats, tmp_path):
    model = tiny.save(tmp_path / "model", "qwen3", intermediate_size=64)
    harness.train(model, chats, tmp_path / "cpu", **OPTIONS)
    (calls, said), _ = wheel_ranks.run(2, with_mc2, model, chats, tmp_path / "npu")
    assert min(calls) > 8 and "slower reference" not in said
    harness.assert_same_run(tmp_path / "npu", tmp_path / "cpu")
    assert hasattr(wheel.torch_npu._C._distributed_c10d.ProcessGroupHCCL, "get_hccl_comm_name")
