"""Tensor parallelism on Ascend's MC2 kernels, against the double of torch_npu."""

import contextlib
import io

import pytest
import torch
from test_ascend import ascend

import harness
import tiny
from doubles import npu_double
from harness import column

OPTIONS = {"steps": 2, "lr": 1e-2, "optim__eps": 1e-4}


def with_mc2(*arguments, exact=True, spoiled=False, **options):
    """(how often each kernel ran, what was printed). `exact` lets the kernels take fp32 and tiny sizes."""
    with ascend() as patch, contextlib.redirect_stderr(io.StringIO()) as said:
        patch.setattr("skylift.ops.mc2.group_backend", npu_double.backend_of)
        if exact:
            patch.setattr("skylift.ops.mc2.DTYPES", (torch.float32,))
            patch.setattr("skylift.ops.mc2.INNER_SIZES", range(1, 65535))
            patch.setattr(npu_double, "MC2_TYPES", (torch.float32,))
            patch.setattr(npu_double, "MC2_LEAST", 1)
        if spoiled and torch.distributed.get_rank() == 1:
            right = npu_double.npu_mm_reduce_scatter_base
            patch.setattr(npu_double, "npu_mm_reduce_scatter_base", lambda *args: 2 * right(*args))
        harness.train(*arguments, parallel__tp=2, parallel__async_tp=True, **OPTIONS, **options)
    return [npu_double.calls[f"npu_{x}"] for x in ("all_gather_base_mm", "mm_reduce_scatter_base")], said.getvalue()


CASES = {
    "biases": ("seed_oss", 2, {}),
    "fsdp and recompute": ("qwen3", 4, {"memory__recompute": "selective"}),
    "fused gate and up": ("glm4", 2, {}),
    "chunked MLP": ("llama", 2, {"memory__mlp_chunk": 16}),
    "adapters on attention": ("llama", 2, {"lora__rank": 2, "lora__targets": ["q_proj"]}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_fused_collectives_give_the_run_of_one_process(ranks, chats, tmp_path, case):
    name, size, options = CASES[case]
    model = tiny.save(tmp_path / "model", name, intermediate_size=64)  # which divides evenly in runs of 16
    harness.train(model, chats, tmp_path / "cpu", **OPTIONS, **options)
    (calls, said), *_ = ranks.run(size, with_mc2, model, chats, tmp_path / "npu", **options)
    harness.assert_same_run(tmp_path / "npu", tmp_path / "cpu")
    is_partial = case in ("chunked MLP", "adapters on attention")
    assert min(calls) > 8 and ("overlaps 2 of 4 modules" in said) == is_partial and "slower reference" not in said


def test_a_kernel_that_is_wrong_on_one_rank_is_used_on_none(ranks, llama, chats, tmp_path):
    harness.train(llama, chats, tmp_path / "cpu", **OPTIONS)
    results = ranks.run(2, with_mc2, llama, chats, tmp_path / "npu", spoiled=True)
    assert [calls for calls, _ in results] == [[1, 1], [1, 1]] and "MC2 matmul on cpu" in results[1][1]
    harness.assert_same_run(tmp_path / "npu", tmp_path / "cpu")


@pytest.mark.slow
def test_the_kernels_own_limits_are_kept_in_bf16(ranks, chats, tmp_path):
    model = tiny.save(tmp_path / "model", "qwen3", hidden_size=256, head_dim=128, intermediate_size=256)
    expected = harness.train(model, chats, tmp_path / "cpu", **OPTIONS)
    (calls, said), _ = ranks.run(2, with_mc2, model, chats, tmp_path / "npu", exact=False, precision="bf16")
    assert min(calls) > 8 and "overlaps 2 of 4 modules" in said  # A rank has only 128 of the MLP's columns.
    for name in ("loss", "grad_norm"):
        assert column(harness.metrics(tmp_path / "npu"), name) == pytest.approx(column(expected, name), rel=5e-2)
